from pathlib import Path

import pytest

from cupresso.errors import CupressoError
from cupresso.formats.datasets.lists import read_image_list, read_listed, read_paths

pytestmark = pytest.mark.usefixtures("folder")


def listed(content):
    Path("list").write_bytes(content)
    return [(image.name, image.label, image.line) for image in read_image_list("list")]


def test_lists_are_read_as_people_save_them():
    text = "\ufeffmy cat 2.jpg 7\r\n\r\n  café.png\t-1 \r\nb.png   3.0"
    assert listed(text.encode()) == [("my cat 2.jpg", 7, 1), ("café.png", -1, 3), ("b.png", 3, 4)]


def test_a_list_with_no_labels_gets_zeros_and_a_warning(messages):
    assert listed(b"12.png\nmy cat.png\n") == [("12.png", 0, 1), ("my cat.png", 0, 2)]
    assert "every image has label 0" in messages()[0]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b"a.png 1\nb.png\n", 'list:2: .*found "b.png"'),
        (b"file label\na.png 1\n", "list:1: "),
        (b"a.png 0.75\n", "whole number"),
        (b"a.png 9999999999\n", "whole number"),
        (b" \n", "empty"),
        ("a.png 1".encode("utf-16"), "UTF-16"),
    ],
)
def test_a_bad_list_is_refused(content, expected):
    with pytest.raises(CupressoError, match=expected):
        listed(content)


def test_a_line_is_one_path_or_several():
    for name in ("a", "b", "a b c"):
        Path(name).touch()
    Path("list").write_text("a b\na b c\nno such\n")
    assert read_paths("list", "paths") == [(1, "a"), (1, "b"), (2, "a b c"), (3, "no such")]


def test_a_root_without_its_slash_is_pointed_out():
    Path("root").mkdir()
    Path("root/a").write_text("content")
    assert read_listed("root/", "a") == b"content"
    with pytest.raises(CupressoError, match="with a slash"):
        read_listed("root", "a")


def test_a_list_that_windows_cannot_decode_is_a_clear_error(monkeypatch):
    monkeypatch.setattr("os.fsdecode", lambda name: name.decode("utf-8", "surrogatepass"))
    with pytest.raises(CupressoError, match=r"list: .*Save it as UTF-8"):
        listed("épagneul.png 1".encode("cp1252"))

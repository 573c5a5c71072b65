"""convert_annoset, get_image_size and create_label_map."""

import json
from pathlib import Path

import cv2
import lmdb
import numpy as np
import pytest
from google.protobuf import text_format
from PIL import Image

from cupresso.formats.databases.annotated_datum import decode_annotated
from cupresso.formats.images import Channels
from cupresso.protos import caffe_pb2 as pb
from cupresso.tools import convert_annoset, create_label_map, get_image_size

from support.commands import run_main
from support.pictures import noise, save_bgr, with_opencv

IMAGE = noise(3, 20, 40)
LABEL_MAP = """item { name: "cat" label: 1 } item { name: "dog" label: 2 }
    item { name: "17" label: 1 } item { name: "18" label: 2 }"""
# Label, number within the class, corners, difficult.
EXPECTED = [[2, 0, 0.125, 0.25, 0.5, 1, 0], [2, 1, 0, 0, 1, 0.5, 0], [1, 0, 0.25, 0.5, 0.25, 1, 0]]
OBJECTS = [(2, 5, 5, 20, 20), (1, 10, 10, 10, 20), (2, 0, 0, 40, 10)]
# Recorded from the convert_annoset of weiliu89/caffe, commit 4817bf8.
FORKS_RECORD = bytes.fromhex(
    "0a1b080310011802220600010203040528ffffffffffffffffff01380010001a3a0802121a080012160d000000"
    "0015000000001d0000003f250000803f3000121a080112160d0000000015000000001d0000803f250000803f30"
    "001a1e0801121a080012160d0000003f15000000001d0000803f250000803f3000"
)


@pytest.fixture(autouse=True)
def image(folder):
    save_bgr("a.png", IMAGE)
    Path("map.prototxt").write_text(LABEL_MAP)


def voc_object(name, *corners, more=""):
    tags = zip(("xmin", "ymin", "xmax", "ymax"), corners, strict=False)
    box = "".join(f"<{tag}>{value}</{tag}>" for tag, value in tags)
    return f"<object><name>{name}</name><bndbox>{box}</bndbox>{more}</object>"


def voc(*objects, height=20, width=40):
    size = f"<size><width>{width}</width><height>{height}</height></size>"
    return f"<annotation>{size}{''.join(objects)}</annotation>"


def coco(*objects):
    return json.dumps({"image": {"height": 20, "width": 40}, "annotation": objects})


FILES = {
    "xml": voc(*(voc_object(["cat", "dog"][n - 1], *corners) for n, *corners in OBJECTS)),
    "json": coco(
        *({"category_id": 16 + n, "bbox": [a, b, c - a, d - b]} for n, a, b, c, d in OBJECTS)
    ),
    "txt": "".join(" ".join(map(str, row)) + "\n" for row in OBJECTS),
}


def convert(content, kind="xml", *flags, line=None):
    Path(f"a.{kind}").write_bytes(content if isinstance(content, bytes) else content.encode())
    Path("list.txt").write_text(line or f"a.png a.{kind}\n")
    detection = "--anno_type=detection", f"--label_type={kind}", "--label_map_file=map.prototxt"
    return run_main(convert_annoset.main, *detection, *flags, "./", "list.txt", "db")


def records():
    with lmdb.open("db", readonly=True, lock=False) as database, database.begin() as reader:
        return dict(reader.cursor())


def stored():
    (record,) = records().values()
    return decode_annotated(record, Channels.STORED)


@pytest.mark.parametrize("kind", FILES)
@pytest.mark.parametrize("start", ["", "\ufeff\r\n"])
def test_each_format_gives_the_same_objects_grouped_by_class(kind, start):
    assert convert(start + FILES[kind].replace("\n", "\r\n\r\n"), kind) == 0
    assert list(records()) == [b"00000000_a.png"]
    assert stored().objects.tolist() == EXPECTED
    np.testing.assert_array_equal(stored().pixels, IMAGE)


def test_a_record_has_the_bytes_that_the_fork_writes():
    save_bgr("a.png", np.arange(6, dtype=np.uint8).reshape(3, 1, 2))
    assert convert("2 0 0 1 1\n1 1 0 2 1\n2 0 0 2 1\n", "txt") == 0
    assert records() == {b"00000000_a.png": FORKS_RECORD}
    rows = [[2, 0, 0, 0, 0.5, 1, 0], [2, 1, 0, 0, 1, 1, 0], [1, 0, 0.5, 0, 1, 1, 0]]
    assert decode_annotated(FORKS_RECORD, Channels.STORED).objects.tolist() == rows


def test_what_pascal_voc_and_labelling_tools_write_converts():
    part = voc_object("head", 1, 1, 2, 2).replace("object", "part")
    person = voc_object(" cat\n", 2.5, 0, 41, 20, more=f"{part}<difficult>1</difficult>")
    text = voc(person, "<path>D:\\图片</path>", height=0, width=0)
    assert convert(text.encode("gbk")) == 0
    np.testing.assert_allclose(stored().objects, [[1, 0, 0.0625, 0, 1.025, 1, 1]])


def test_what_coco_holds_converts():
    crowd = {"category_id": 17, "bbox": [39.5, 0, 1.5, 20], "iscrowd": 1, "segmentation": {}}
    assert convert(coco(crowd, {"category_id": 17.0, "bbox": [40, 5, 0, 0]}), "json") == 0
    assert stored().objects[:, -1].tolist() == [1, 0]


@pytest.mark.parametrize(
    ("content", "kind", "line"),
    [(voc(), "xml", None), (coco(), "json", None), ("", "txt", None), ("", "xml", "a.png 0")],
)
def test_an_image_may_have_no_objects(content, kind, line):
    assert convert(content, kind, line=line) == 0
    assert stored().has_type and not len(stored().objects)


@pytest.mark.parametrize(
    ("content", "kind", "fact"),
    [
        ("<annotation><object>", "xml", "a.xml: this is not valid XML"),
        ("<html/>", "xml", "a.xml: expected <annotation>"),
        (
            voc(voc_object("cot", 1, 1, 2, 2)),
            "xml",
            'a.xml, object 1: the label map has no class named "cot"',
        ),
        (voc(voc_object("cat", 1, 1, 2)), "xml", "a.xml, object 1: <ymax> is missing"),
        (voc(voc_object("cat", 1, "x", 2, 2)), "xml", "a.xml, object 1: <ymin> must be a number"),
        (voc(voc_object("cat", 9, 1, 2, 2)), "xml", "(9, 1) to (2, 2) ends before it starts"),
        (voc(voc_object("cat", 41, 1, 50, 2)), "xml", "(41, 1) to (50, 2) is outside its image"),
        (voc(voc_object("cat", 30, 1, 90, 2)), "xml", "a.xml, object 1: most of the box"),
        ("{", "json", "a.json: this is not valid JSON"),
        ('{"annotations": []}', "json", "a file for each image"),
        (coco({"category_id": 17, "bbox": [1, 2]}), "json", 'a.json, object 1: "bbox" must list'),
        ("1 0 0 5 5\n3 0 0 5 5", "txt", "a.txt:2: the label map has no class with the label 3"),
        ("1 0 0 5", "txt", 'a.txt:1: expected "label xmin ymin xmax ymax"'),
        ("1 0.5 0.5 0.6 0.7", "txt", "a.txt:1: these are fractions"),
    ],
)
def test_a_broken_annotation_is_named_and_no_database_is_left(content, kind, fact, capsys):
    assert convert(content, kind) == 1
    error = capsys.readouterr().err
    assert "list.txt:1: " in error and fact in error
    assert not Path("db").exists()


def test_a_missing_annotation_file_is_an_error_unless_it_may_be_skipped(capsys):
    lines = "a.png b.xml\na.png a.xml\n"
    assert convert(voc(), line=lines) == 1
    assert "b.xml: no such file" in capsys.readouterr().err
    assert convert(voc(), "xml", "--skip_unreadable", line=lines) == 0
    assert list(records()) == [b"00000001_a.png"]


@pytest.mark.parametrize(
    ("flags", "size", "zoom"),
    [
        ("--resize_height=7 --resize_width=9", (9, 7), 0),
        ("--min_dim=33 --encode_type=png", None, 1.65),
        ("--min_dim=10", None, 1),
        ("--min_dim=33 --max_dim=50", None, 1.25),
        ("--max_dim=27 --encoded=True", None, 0.675),
    ],
)
def test_resizing_agrees_with_opencv_and_leaves_the_boxes(flags, size, zoom):
    assert convert(FILES["xml"], "xml", *flags.split()) == 0
    zoom = float(np.float32(zoom))
    expected = with_opencv(cv2.resize, IMAGE, size, fx=zoom, fy=zoom)
    np.testing.assert_array_equal(stored().pixels, expected)
    assert stored().objects.tolist() == EXPECTED


@pytest.mark.parametrize(("height", "width", "turns"), [(40, 20, -1), (20, 40, 0)])
def test_a_turned_photograph_is_stored_as_its_annotation_saw_it(height, width, turns):
    exif = Image.Exif()
    exif[0x0112] = 6
    save_bgr("a.png", IMAGE, exif=exif)
    assert convert(voc(height=height, width=width), "xml", "--encoded") == 0
    np.testing.assert_array_equal(stored().pixels, np.rot90(IMAGE, turns, (1, 2)))


def test_check_label_refuses_a_name_that_is_given_twice(capsys):
    Path("map.prototxt").write_text(f'{LABEL_MAP}\nitem {{ name: "dog" label: 5 }}')
    assert convert(FILES["xml"], "xml", "--check_label") == 1
    assert 'map.prototxt:3: an earlier item has the name "dog"' in capsys.readouterr().err
    assert convert(FILES["xml"]) == 0
    assert stored().objects[0, 0] == 5


def test_classification_is_the_default_and_refuses_a_list_of_annotations(capsys):
    Path("list.txt").write_text("a.png a.xml\n")
    assert run_main(convert_annoset.main, "./", "list.txt", "db") == 1
    assert "--anno_type=detection" in capsys.readouterr().err
    Path("list.txt").write_text("a.png 4\n")
    assert run_main(convert_annoset.main, "--gray", "./", "list.txt", "db") == 0
    assert (stored().label, stored().has_type, stored().pixels.shape) == (4, False, (1, 20, 40))


def test_get_image_size_writes_names_or_their_numbers(capsys):
    save_bgr("my b.JPG", noise(3, 5, 6))
    Path("list.txt").write_text("a.png a.xml\nmy b.JPG my b.xml\n")
    Path("ids.txt").write_text("my b 8\na 9\n")
    assert run_main(get_image_size.main, ".", "list.txt", "sizes.txt") == 0
    assert Path("sizes.txt").read_text() == "a 20 40\nmy b 5 6\n"
    assert (
        run_main(get_image_size.main, "--name_id_file=ids.txt", "./", "list.txt", "sizes.txt") == 0
    )
    assert Path("sizes.txt").read_text() == "9 20 40\n8 5 6\n"
    assert run_main(get_image_size.main, ".", "list.txt", "map.prototxt") == 1
    assert Path("map.prototxt").read_text() == LABEL_MAP
    assert run_main(get_image_size.main, "nowhere", "list.txt", "sizes.txt") == 1
    assert "list.txt:1: nowhere/a.png: no such file" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "flags", "expected"),
    [
        ("cat\n\ndog\n", [], [("cat", 0, "cat"), ("dog", 1, "dog")]),
        (
            "cat\n",
            ["--include_background"],
            [("none_of_the_above", 0, "background"), ("cat", 1, "cat")],
        ),
        ("cat \t4\r\n", [], [("cat", 4, "cat")]),
        ('"a","1","b, c",\n,,,\n', ["--delimiter=,"], [("a", 1, "b, c")]),
        ("10,9,traffic light\n", ["--delimiter=,;"], [("10", 9, "traffic light")]),
    ],
)
def test_create_label_map(text, flags, expected):
    Path("classes.txt").write_text(text)
    assert run_main(create_label_map.main, *flags, "classes.txt", "map.prototxt") == 0
    items = text_format.Parse(Path("map.prototxt").read_text(), pb.LabelMap()).item
    assert [(item.name, item.label, item.display_name) for item in items] == expected


@pytest.mark.parametrize("text", ["cat\ntraffic light\n", "cat 1\ndog two\n", "cat\ndog,2\n"])
def test_create_label_map_names_a_line_that_it_cannot_read(text, capsys):
    Path("classes.txt").write_text(text)
    assert run_main(create_label_map.main, "classes.txt", "new.prototxt") == 1
    assert "classes.txt:2: " in capsys.readouterr().err

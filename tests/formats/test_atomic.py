import errno
import os

import pytest

from cupresso.errors import CupressoError
from cupresso.formats.atomic import atomic_path, write_file


def test_the_name_changes_only_at_the_end_and_has_ordinary_permissions(tmp_path):
    path = tmp_path / ("long" * 60)
    path.write_bytes(b"old")
    mode = path.stat().st_mode
    with atomic_path(path) as temporary:
        temporary.write_bytes(b"new")
        assert path.read_bytes() == b"old"
    assert (path.read_bytes(), path.stat().st_mode) == (b"new", mode)
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("failure", "seen"),
    [
        (OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)), CupressoError),
        (KeyboardInterrupt(), KeyboardInterrupt),
    ],
)
def test_a_failure_keeps_the_old_file_and_leaves_nothing_else(tmp_path, failure, seen):
    path = tmp_path / "file"
    path.write_bytes(b"old")
    with pytest.raises(seen), atomic_path(path) as temporary:
        temporary.write_bytes(b"half")
        raise failure
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]


def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(CupressoError, match=r"gone/file: cannot be written: there is no folder"):
        write_file(tmp_path / "gone/file", b"")

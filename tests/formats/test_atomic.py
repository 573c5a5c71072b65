import errno
import os
import stat

import pytest

from cupresso.errors import CupressoError
from cupresso.formats.atomic import atomic_path, write_file

from support.platforms import IS_WINDOWS, posix_only


def test_the_name_changes_only_at_the_end_and_has_ordinary_permissions(tmp_path):
    path = tmp_path / ("long" * (20 if IS_WINDOWS else 60))  # Windows limits the whole path.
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
    with pytest.raises(CupressoError, match=r"gone.file: cannot be written: there is no folder"):
        write_file(tmp_path / "gone/file", b"")


@pytest.mark.parametrize("exists", [True, False])
@posix_only("symbolic links for every user")
def test_a_link_stays_and_its_target_is_written(tmp_path, exists):
    (tmp_path / "far").mkdir()
    link, target = tmp_path / "link", tmp_path / "far/real"
    if exists:
        target.write_bytes(b"old")
    link.symlink_to("far/real")
    write_file(link, b"new")
    assert (link.is_symlink(), target.read_bytes()) == (True, b"new")


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o444])
@posix_only("file modes")
def test_a_file_keeps_its_mode_and_is_never_more_open_meanwhile(tmp_path, mode):
    path = tmp_path / "file"
    path.touch()
    path.chmod(mode)
    with atomic_path(path) as temporary:
        temporary.write_bytes(b"new")
        assert not temporary.stat().st_mode & 0o077 & ~mode
    assert (stat.S_IMODE(path.stat().st_mode), path.read_bytes()) == (mode, b"new")

"""Recognises a checkout that `caffe adopt` has prepared, and the fork that it is of."""

import re
from functools import cache
from pathlib import Path

from ..files import StrPath
from .dialects import DIALECTS

ADOPTED = Path("build", "tools", "caffe")
"""The file that shows that a checkout is adopted, if it is one of ours."""

SIGNATURE = "# Written by `caffe adopt`, and removed by `caffe adopt --undo`."
"""The second line of each file that adoption adds."""


def is_added(path: Path) -> bool:
    """Return whether `caffe adopt` wrote this file."""
    try:
        with open(path, "rb") as file:
            return SIGNATURE.encode() in file.read(256)
    except OSError:
        return False


def adopted_checkout(path: StrPath) -> Path | None:
    """Return the nearest adopted checkout among the folders above `path`."""
    folders = Path(path).absolute().parents
    if ".." in Path(path).parts:
        folders = Path(path).resolve().parents
    return next((folder for folder in folders if is_added(folder / ADOPTED)), None)


@cache
def dialects_of(root: Path) -> frozenset[str]:
    """Empty for Caffe itself, and for a fork that no row of `DIALECTS` describes."""

    def holds(paths: str, pattern: str) -> bool:
        files = (path for path in root.glob(paths) if path.is_file())
        return any(re.search(pattern, path.read_text(errors="replace")) for path in files)

    return frozenset(
        name
        for name, signs in DIALECTS.items()
        if signs and all(holds(paths, pattern) for paths, pattern in signs.items())
    )

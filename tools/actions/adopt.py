"""caffe adopt: makes an unbuilt checkout of Caffe, or of a fork, run on Cupresso."""

import textwrap
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from ...errors import CupressoError
from ...protos.checkout import dialects_of
from ..adoption.build_files import add_build_files, remove_build_files, require_checkout
from ..adoption.comparison import compare
from ..flags import flag, parse_flags

_USAGE = """caffe adopt [--undo] DIR

Makes an unbuilt checkout of Caffe, or of a fork, work as if it had been built: its build/tools
and its `import caffe` run Cupresso. It changes none of the checkout's files, and lists what the
checkout has that Cupresso lacks.
"""


@dataclass(frozen=True)
class _Flags:
    undo: bool = flag(False, "Remove the files that adoption added.")


def main(argv: list[str]) -> None:
    flags, paths = parse_flags(_Flags, argv, _USAGE)
    if len(paths) != 1 or not paths[0]:
        raise CupressoError("Give one folder: a checkout of Caffe or of a fork.")
    root = Path(paths[0])
    if not flags.undo:
        _adopt(root)
    elif count := remove_build_files(root):
        print(f"Removed {count} files from {root.resolve()}.")
    else:
        raise CupressoError(f"{root} has not been adopted, so there is nothing to undo.")


def _adopt(root: Path) -> None:
    require_checkout(root)
    found = compare(root)
    programs = add_build_files(root)
    print(f"Adopted {root.resolve()}. The flag --undo reverses that.")
    _print_list("Programs under build/", dict.fromkeys(path.stem for path in programs))
    _print_list("Dialect", sorted(dialects_of(root.resolve())))
    _print_list("Layer types that Cupresso lacks", found.layer_types)
    _print_list("Fields and values that it lacks", found.fields)
    _print_list("Defaults that differ, unless the dialect sets them", found.defaults)
    _print_list("Programs that it lacks", found.tools)
    if not found.layer_types and not found.fields:
        print("Cupresso has all of the checkout's layer types and fields.")


def _print_list(title: str, items: Iterable[str]) -> None:
    if text := ", ".join(items):
        print(textwrap.fill(f"{title}: {text}", 100, subsequent_indent="    "))

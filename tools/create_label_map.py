"""create_label_map: a list of class names to the LabelMap that convert_annoset takes."""

from dataclasses import dataclass

from google.protobuf import text_format

from ..errors import CupressoError
from ..formats.atomic import write_file
from ..formats.datasets.label_map import read_class_list
from ..formats.outputs import has_in_head, refuse_foreign_file
from .entry import run_tool
from .flags import flag, parse_flags, refuse_overwriting

_USAGE = "Usage: create_label_map [FLAGS] CLASS_LIST OUTPUT_FILE"


@dataclass(frozen=True)
class _Flags:
    include_background: bool = flag(False, "Add none_of_the_above as class 0.")
    delimiter: str = flag(" ", "Any of these characters separates the fields of a line.")


def main() -> int:
    return run_tool(_run)


def _run(argv: list[str]) -> None:
    flags, paths = parse_flags(_Flags, argv, _USAGE)
    if len(paths) != 2:
        raise CupressoError(f"Expected 2 arguments, got {len(paths)}. {_USAGE}")
    source, target = paths
    refuse_overwriting(target, [source])
    refuse_foreign_file(target, "a label map", has_in_head(b"item", b"label:"))
    label_map = read_class_list(source, flags.delimiter, flags.include_background)
    write_file(target, text_format.MessageToString(label_map, as_utf8=True).encode())

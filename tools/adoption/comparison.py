"""Compares a checkout's sources with Cupresso, to list what we lack."""

import math
import re
from dataclasses import dataclass, field
from pathlib import Path

from google.protobuf.descriptor import Descriptor, FieldDescriptor

from ...errors import CupressoError
from ...files import read_file
from ...layers.core.registry import layer_types
from ...protos import caffe_pb2 as pb
from ...protos.limits import MAX_BYTES
from ...protos.prototxt import decode_text
from ...protos.translation import is_ignored, our_spelling, translated_types
from .build_files import SCHEMA, program_sources, tool_main
from .schema_text import Schema, parse_schema

# Before 2015 the macros took an enum's value first. Those types are found in the schema instead.
_REGISTRATION = re.compile(
    r"^[ \t]*REGISTER_LAYER_(?:CLASS\(\s*(\w+)\s*\)|CREATOR\(\s*(\w*[a-z]\w*)\s*,)", re.MULTILINE
)


@dataclass
class Differences:
    layer_types: list[str] = field(default_factory=list)
    fields: list[str] = field(default_factory=list)  # and values of enums
    defaults: list[str] = field(default_factory=list)
    tools: list[str] = field(default_factory=list)


def compare(root: Path) -> Differences:
    found = Differences()
    found.layer_types = sorted(_registered_types(root) - {*layer_types(), *translated_types()})
    found.tools = [path.stem for path in program_sources(root) if not tool_main(path.stem)]
    theirs = parse_schema(decode_text(read_file(root / SCHEMA, MAX_BYTES)))
    if "NetParameter" not in theirs.messages:
        raise CupressoError(f"{root / SCHEMA} is not Caffe's schema: it has no NetParameter.")
    comparison = _SchemaComparison(theirs, found)
    for message in (pb.NetParameter, pb.SolverParameter):
        ours = message.DESCRIPTOR
        comparison.visit(ours.name, ours, "solver" if message is pb.SolverParameter else "net")
    return found


def _registered_types(root: Path) -> set[str]:
    sources = [path for suffix in ("cpp", "cu") for path in root.glob(f"src/**/*.{suffix}")]
    return {
        plain or with_creator
        for path in sources
        if path.is_file() and "test" not in path.relative_to(root).parts
        for plain, with_creator in _REGISTRATION.findall(path.read_text(errors="replace"))
    }


class _SchemaComparison:
    """Follows the names of fields, as a prototxt does, since forks rename their messages."""

    def __init__(self, theirs: Schema, found: Differences) -> None:
        self._theirs, self._found = theirs, found
        self._seen: set[tuple[str, str]] = set()

    def visit(self, message: str, ours: Descriptor, block: str) -> None:
        if (message, ours.full_name) in self._seen:
            return
        self._seen.add((message, ours.full_name))
        # The fields of today's layers come first, so that messages are listed under their names.
        for field_of_theirs in sorted(
            self._theirs.messages.get(message, []), key=lambda each: each.name == "layers"
        ):
            table_block = {"layers": "layer", "net": "", "solver": ""}.get(block, block)
            if is_ignored(table_block, field_of_theirs.name):
                continue
            path = f"{block}.{field_of_theirs.name}"
            name = our_spelling(table_block, field_of_theirs.name)
            our_field = ours.fields_by_name.get(name)
            type_name = self._theirs.resolve(field_of_theirs.type_name, message)
            if our_field is None:
                self._found.fields.append(path)
            elif our_field.message_type is not None:
                self.visit(type_name, our_field.message_type, name)
            else:
                self._compare_values(path, type_name, field_of_theirs.default, our_field)

    def _compare_values(
        self, path: str, type_name: str, default: str | None, ours: FieldDescriptor
    ) -> None:
        our_default = ours.default_value
        if ours.enum_type is not None:
            values = self._theirs.enums.get(type_name, [])
            known = ours.enum_type.values_by_name
            self._found.fields += [f"{path}: {value}" for value in values if value not in known]
            if isinstance(our_default, int):
                our_default = ours.enum_type.values_by_number[our_default].name
        if default is not None and ours.has_default_value and not _is_same(default, our_default):
            shown = f"{our_default:g}" if isinstance(our_default, float) else our_default
            shown = str(shown).lower() if isinstance(shown, bool) else shown
            self._found.defaults.append(f"{path} ({default} there, {shown} here)")


def _is_same(text: str, value: object) -> bool:
    if isinstance(value, bool):
        return text == str(value).lower()
    if isinstance(value, str):
        return text.strip("\"'") == value
    try:
        return isinstance(value, int | float) and math.isclose(float(text), value, rel_tol=1e-6)
    except ValueError:
        return False

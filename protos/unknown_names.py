"""Lists all the types and fields of a prototxt that we lack, where a parser stops at the first."""

from collections.abc import Container, Iterator

from google.protobuf.descriptor import Descriptor

from .diagnosis import shown
from .outline import Entry, layer_type, line_at, outline

_MOST_LISTED = 50

REGISTER_HINT = (
    " A Python class can stand in for a fork's layer: see caffe.register_layer and --layers."
)


def list_unknown(text: str, schema: Descriptor, known_types: Container[str] | None) -> str:
    """Sentences to add to the parser's error. Nothing, if that error has said it all."""
    root = outline(text)
    fields: dict[str, int] = {}
    for name, entry in _unknown_fields(root, "", schema):
        fields.setdefault(name, entry.start)
    kinds = [layer_type(entry) for entry in root.children if entry.name == "layer"]
    types = [] if known_types is None else [x for x in kinds if x and x not in known_types]
    if not fields or (len(fields) == 1 and not types):
        return ""
    listed = [
        f"{shown(name)} (line {line_at(text, start)})"
        for name, start in list(fields.items())[:_MOST_LISTED]
    ]
    summary = f" All unknown fields and values: {', '.join(listed)}"
    summary += " and more." if len(fields) > _MOST_LISTED else "."
    if types:
        names = ", ".join(map(shown, dict.fromkeys(types)))
        summary += f" Unknown layer types: {names}.{REGISTER_HINT}"
    return summary


def _unknown_fields(block: Entry, path: str, schema: Descriptor) -> Iterator[tuple[str, Entry]]:
    for entry in block.children:
        field = schema.fields_by_name.get(entry.name)
        if field is None:
            yield path + entry.name, entry
        elif field.message_type is not None:
            inner = "" if entry.name in ("layer", "layers") else f"{path}{entry.name}."
            yield from _unknown_fields(entry, inner, field.message_type)
        elif (
            field.enum_type is not None
            and entry.value.isidentifier()
            and entry.value not in field.enum_type.values_by_name
        ):
            yield f"{path}{entry.name}: {entry.value}", entry

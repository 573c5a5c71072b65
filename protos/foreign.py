"""Layers of types that are not built in, whose fields the schema cannot know."""

import ast
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from google.protobuf import text_encoding, text_format
from google.protobuf.message import Message

from ..errors import CupressoError
from . import caffe_pb2 as pb
from .outline import Entry, layer_type, line_at, outline

_SCHEMA: Any = pb.LayerParameter.DESCRIPTOR
_COMMON = {name for name in _SCHEMA.fields_by_name if not name.endswith("_param")}


user_classes: dict[str, type] = {}
"""The class that a user has registered for a type. Such layers are read as they were written."""


def set_aside_foreign_fields(text: str, is_foreign: Callable[[str], bool]) -> str:
    """Quote foreign layers' settings in `unknown_fields`, keeping every line in place.

    All their blocks of settings go, since a fork may have changed even those that Caffe has.
    """
    root, pieces, done = outline(text), [], 0
    nets = [root, *(entry for entry in root.children if entry.name.endswith("net_param"))]
    layers = [entry for net in nets for entry in net.children if layer_type(entry)]
    for layer in sorted(layers, key=lambda entry: entry.start):
        if layer.end is None or not is_foreign(layer_type(layer)):
            continue
        settings = ""
        for entry, stop in layer.spans(len(text)):
            if entry.name == "unknown_fields":  # NetSpec has written some already.
                settings += f"{_scalar(entry.value)}\n"
            elif entry.name not in _COMMON:
                settings += f"{text[entry.start : stop]}\n"
            else:
                continue
            pieces += [text[done : entry.start], "\n" * text.count("\n", entry.start, stop)]
            done = stop
        if settings:
            pieces += [text[done : layer.end - 1], " ", as_text("unknown_fields", settings)]
            done = layer.end - 1
    return "".join([*pieces, text[done:]])


def fields_of(spec: pb.LayerParameter) -> dict[str, Any]:
    """Return the layer's own settings as a dict, in which repeated fields are lists."""
    settings = pb.LayerParameter()
    settings.CopyFrom(spec)
    for field in _COMMON:
        settings.ClearField(field)
    return _as_dictionary(outline(text_format.MessageToString(settings) + spec.unknown_fields))


def refuse_old_types(text: str, name: str, summary: str) -> None:
    """In the old syntax a type is a value of an enum, so the parser would stop at the first."""
    kinds = [layer.find("type") for layer in outline(text).children if layer.name == "layers"]
    known = pb.V1LayerParameter.LayerType.keys()
    unknown = [
        x for x in kinds if x and re.fullmatch(r"[A-Z][A-Z_0-9]*", x.value) and x.value not in known
    ]
    if unknown:
        names = ", ".join(dict.fromkeys(kind.value for kind in unknown))
        raise CupressoError(
            f"{name}:{line_at(text, unknown[0].start)}: unknown layer type(s) {names}. To register "
            f'a class for a fork\'s layer, first rewrite the net\'s "layers" as "layer".{summary}'
        )


def as_text(name: str, value: Any) -> str:
    """Format a field in the text format. This is the reverse of `fields_of`."""
    if not (isinstance(name, str) and name.isascii() and name.isidentifier()):
        raise ValueError(f"{name!r} cannot be the name of a field.")
    if hasattr(value, "tolist"):  # NumPy's arrays and scalars
        value = value.tolist()
    if isinstance(value, list | tuple):
        return " ".join(as_text(name, entry) for entry in value)
    if isinstance(value, Message):
        return f"{name} {{ {text_format.MessageToString(value, as_one_line=True)} }}"
    if isinstance(value, Mapping):
        return f"{name} {{ {' '.join(as_text(*item) for item in value.items())} }}"
    if isinstance(value, str):
        return f'{name}: "{text_encoding.CEscape(value.encode(errors="replace"), as_utf8=False)}"'
    if isinstance(value, bool | int | float):
        return f"{name}: {str(value).lower()}"
    raise TypeError(f"{name} takes numbers, strings, lists and dicts, but got {value!r}.")


def _as_dictionary(block: Entry) -> dict[str, Any]:
    found: dict[str, list[Any]] = {}
    for entry in block.children:
        values = found.setdefault(entry.name, [])
        if not entry.empty_list:
            values.append(_as_dictionary(entry) if entry.block else _scalar(entry.value))
    return {name: values[0] if len(values) == 1 else values for name, values in found.items()}


def _scalar(token: str) -> Any:
    """Convert a token to a Python value. An enum's value stays its name."""
    if token.lower() in ("true", "false"):
        return token.lower() == "true"
    if token.startswith(("'", '"')):
        with suppress(ValueError):
            return text_encoding.CUnescape(token[1:-1]).decode()
    for convert in (int, float, lambda text: float(text.removesuffix("f")), ast.literal_eval):
        try:
            return convert(token)
        except (ValueError, SyntaxError):
            pass
    return token

"""Applies the tables of `dialects`, so that a fork's prototxt reads as one of ours."""

import logging
import re
from collections.abc import Container, Iterable, Iterator
from pathlib import Path

from google.protobuf.descriptor import Descriptor

from ..errors import CupressoError
from ..spelling import did_you_mean
from . import caffe_pb2 as pb
from .checkout import dialects_of
from .dialects import DIALECTS, FIELD_SPELLINGS, IGNORED_SETTINGS, MEANINGS, TYPE_SPELLINGS
from .layer_in_net import LayerInNet
from .outline import Entry, layer_type, line_at, outline
from .place import SourceLocation

log = logging.getLogger(__name__)

_CAFFES_ENGINES = ("DEFAULT", "CAFFE", "CUDNN", "0", "1", "2")
_DEVICE_LIST = re.compile(r"device_id[\s:]*\[")

_chosen: frozenset[str] = frozenset()
_checkout: Path | None = None


def set_dialect(*names: str) -> None:
    """Read nets with the meanings of these forks, unless a net names its own dialect.

    Args:
        *names: Dialects, such as "ssd" or "segnet". With none, the default is restored.

    Raises:
        CupressoError: A name is not a known dialect.
    """
    global _chosen
    _chosen = _checked(names, "")


def use_checkout(root: Path) -> None:
    """This process runs through the `caffe` package or a tool of that adopted checkout."""
    global _checkout
    _checkout = root


def default_dialects(checkout: Path | None = None) -> frozenset[str]:
    """Return the dialects of a net that names none, and whose file lies in `checkout`."""
    root = _checkout or checkout
    return _chosen or (dialects_of(root) if root else frozenset())


def translate_layers(
    net: pb.NetParameter, place: SourceLocation, own_types: Container[str], checkout: Path | None
) -> None:
    """Give each layer, except the user's own, a type and fields that mean one thing only."""
    if net.dialect:
        dialects = _checked(net.dialect, f"{place.child('dialect')}: ")
    else:
        dialects = default_dialects(checkout)
    for index, layer in enumerate(net.layer):
        if layer.type in own_types:
            continue
        if settle := MEANINGS.get(layer.type):
            settle(LayerInNet(net, index, place.child("layer", index), dialects))
        if layer.type in TYPE_SPELLINGS:
            layer.type = TYPE_SPELLINGS[layer.type]


def translated_types() -> set[str]:
    return {*TYPE_SPELLINGS, *MEANINGS}


def our_spelling(block: str, field: str) -> str:
    return FIELD_SPELLINGS.get(f"{block}.{field}", field)


def is_ignored(block: str, field: str) -> bool:
    return field in IGNORED_SETTINGS or f"{block}.{field}" in IGNORED_SETTINGS


def translate_fields(text: str, name: str, schema: Descriptor, own_types: Container[str]) -> str:
    """Respell forks' fields and drop the ignored ones, keeping every line in place."""
    names = {path.rpartition(".")[2] for path in (*FIELD_SPELLINGS, *IGNORED_SETTINGS)}
    if names.isdisjoint(re.findall(r"\w+", text)):
        return text
    pieces, done, ignored = [], 0, list[Entry]()
    for entry, stop, spelling in _edits(outline(text), "", schema, text, own_types):
        if not spelling:
            ignored.append(entry)
        pieces += [text[done : entry.start], spelling or "\n" * text.count("\n", entry.start, stop)]
        done = stop
    if ignored:
        log.warning(
            "%s:%d: ignoring %s, since Cupresso chooses kernels, precision and devices itself.",
            name,
            line_at(text, ignored[0].start),
            ", ".join(dict.fromkeys(entry.name for entry in ignored)),
        )
    return "".join([*pieces, text[done:]])


def _edits(
    block: Entry, block_name: str, schema: Descriptor, text: str, own_types: Container[str]
) -> Iterator[tuple[Entry, int, str]]:
    """Yield each entry to change, the end of the text to replace, and its new name or ""."""
    for entry, stop in block.spans(len(text)):
        if layer_type(entry) in own_types:
            continue
        name = our_spelling(block_name, entry.name)
        field = schema.fields_by_name.get(name)
        is_caffes = field is not None and _has_caffes_value(entry, block, text)
        if not is_caffes and is_ignored(block_name, entry.name):
            yield entry, stop, ""
            continue
        # The later elements of a list are entries too, but start at their values.
        if name != entry.name and text.startswith(entry.name, entry.start):
            yield entry, entry.start + len(entry.name), name
        if field is not None and field.message_type is not None:
            inner_name = "layer" if name == "layers" else name
            yield from _edits(entry, inner_name, field.message_type, text, own_types)


def _has_caffes_value(entry: Entry, block: Entry, text: str) -> bool:
    """Return whether Caffe itself reads this setting, to which forks give further values."""
    if entry.name == "device_id":  # TSN's solvers list a GPU for each process.
        is_single = sum(other.name == entry.name for other in block.children) == 1
        return is_single and not _DEVICE_LIST.match(text, entry.start)
    return entry.name == "engine" and entry.value in _CAFFES_ENGINES


def _checked(names: Iterable[str], place: str) -> frozenset[str]:
    chosen = frozenset(name.strip().lower() for name in names)
    for name in sorted(chosen - DIALECTS.keys()):
        hint = did_you_mean(name, DIALECTS) or f" Use one of {', '.join(sorted(DIALECTS))}."
        raise CupressoError(f'{place}unknown dialect "{name}".{hint}')
    return chosen

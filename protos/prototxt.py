"""Read nets and solvers from protobuf's text format, as Caffe's C++ parser does.

Old files are upgraded to the current syntax.
"""

import os
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar, cast

from google.protobuf import text_format
from google.protobuf.descriptor import Descriptor
from google.protobuf.message import Message

from ..errors import CupressoError
from ..files import StrPath, read_file
from . import caffe_pb2 as pb
from .checkout import adopted_checkout
from .diagnosis import Diagnosis, likely_schema
from .foreign import refuse_old_types, set_aside_foreign_fields, user_classes
from .leniency import skip_unknown_fields
from .limits import MAX_BYTES, check_limits
from .outline import COMMENT, STRING, outline
from .place import SourceLocation
from .pooling_lists import respell_pooling_lists
from .translation import translate_fields, translate_layers, translated_types
from .unknown_names import list_unknown
from .upgrades import inline_nets, upgrade_net, upgrade_solver

MessageT = TypeVar("MessageT", bound=Message)

# The only constructs on which protobuf's Python and C++ parsers differ, and comments to skip.
_DIALECT = re.compile(
    rf"{COMMENT}|(?P<string>{STRING})|-(?P<gap>(?:\s|{COMMENT})++)|(?P<open>[\"'].*)"
)
_ESCAPE = re.compile(
    r"""\\(?:[abfnrtv\\?'"]|[0-3][0-7]{2}|[0-7]{1,2}(?![0-7])|x[0-9a-fA-F]"""
    r"|u[0-9a-fA-F]{4}|U00(?:0[0-9a-fA-F]|10)[0-9a-fA-F]{4})"
)
_PATH_FIELD = re.compile(
    r"\b(?:source|mean_?file|root_folder|file_name|net|train_net|test_net|snapshot_prefix|weights)"
    r"\s*:\s*\[?\s*\Z"
)
_BINARY = re.compile(r"[\x00-\x08]")
_NOT_UTF8 = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class Parsed(Generic[MessageT]):
    """A message, and the place from which the lines of its fields can be found."""

    message: MessageT
    place: SourceLocation


def read_net(
    path: StrPath, known_types: Collection[str] | None = None, own_types: Collection[str] = ()
) -> Parsed[pb.NetParameter]:
    net = parse_net(_read_text(path), str(path), known_types, own_types, adopted_checkout(path))
    for layer in net.message.layer:
        if layer.hdf5_data_param.paths_from_file and layer.hdf5_data_param.source:
            layer.hdf5_data_param.source = _beside(path, layer.hdf5_data_param.source)
    return net


def read_net_as_written(path: StrPath) -> Parsed[pb.NetParameter]:
    """In today's syntax, but with its fork's own names, so that the fork can still read it."""
    net = read_message(path, pb.NetParameter())
    upgrade_net(net.message, net.place)
    return net


def read_solver(path: StrPath) -> Parsed[pb.SolverParameter]:
    solver = parse_solver(_read_text(path), str(path), adopted_checkout(path))
    if solver.message.paths_from_file and solver.message.net:
        solver.message.net = _beside(path, solver.message.net)
    return solver


def parse_net(
    text: str,
    name: str = "<net>",
    known_types: Collection[str] | None = None,
    own_types: Collection[str] = (),
    checkout: Path | None = None,
    warn: Callable[[str], None] | None = None,
) -> Parsed[pb.NetParameter]:
    """Layers of `own_types`, and of those in `user_classes`, stay as they were written.

    They may have any fields, which go to `unknown_fields`. With `known_types`, so may the layers
    of all other types. `checkout` is the adopted one in which the file lies. With `warn`, any
    other unknown field goes there too, and draws a warning and not an error.
    """
    own = {*own_types, *user_classes}
    net = _parse_any_fork(text, name, pb.NetParameter(), known_types, own, warn)
    upgrade_net(net.message, net.place)
    translate_layers(net.message, net.place, own, checkout)
    return net


def parse_solver(
    text: str, name: str = "<solver>", checkout: Path | None = None
) -> Parsed[pb.SolverParameter]:
    solver = _parse_any_fork(text, name, pb.SolverParameter(), None, user_classes)
    upgrade_solver(solver.message, solver.place)
    for net, place in inline_nets(solver.message, solver.place):
        translate_layers(net, place, user_classes, checkout)
    return solver


def read_message(path: StrPath, message: MessageT) -> Parsed[MessageT]:
    """A file that is neither a net nor a solver, such as a label map, read into `message`."""
    return _parse(_normalised(_read_text(path), str(path)), str(path), message)


def is_solver(path: StrPath) -> bool:
    """Return whether more of the file's fields are a solver's than a net's."""
    root = outline(_normalised(_read_text(path), str(path)))
    return likely_schema(root) is pb.SolverParameter


def decode_text(content: bytes) -> str:
    # Comments may be in any encoding, so bytes that are not UTF-8 matter only inside a string.
    return content.decode("utf-8-sig", "surrogateescape")


def _beside(prototxt: StrPath, name: str) -> str:
    """Resolve `name` against the prototxt's folder, and return an absolute path."""
    path = os.path.join(os.path.dirname(os.path.realpath(prototxt)), name)
    if _NOT_UTF8.search(path):
        raise CupressoError(f"{prototxt}: paths_from_file needs a folder whose name is UTF-8.")
    return path


def _read_text(path: StrPath) -> str:
    text = decode_text(read_file(path, MAX_BYTES))
    if not text.strip():
        raise CupressoError(f"{path}: expected a prototxt, but the file is empty.")
    return text


def _normalised(text: str, name: str) -> str:
    if _BINARY.search(text):
        raise CupressoError(
            f"{name}: expected a prototxt, but this is a binary or UTF-16 file. "
            "Check the order of the arguments, or save the text as UTF-8."
        )
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    check_limits(text, name)
    return _DIALECT.sub(lambda match: _translate(match, name), text)


def _parse_any_fork(
    text: str,
    name: str,
    message: MessageT,
    known: Collection[str] | None,
    own: Collection[str],
    warn: Callable[[str], None] | None = None,
) -> Parsed[MessageT]:
    """Reads forks' spellings, and sets aside the fields of layers that are not built in."""
    schema = cast(Descriptor, message.DESCRIPTOR)
    text = translate_fields(_normalised(text, name), name, schema, own)
    text = respell_pooling_lists(text, own)
    with suppress(CupressoError):
        return _parse(text, name, message)
    known = None if known is None else {*known, *translated_types(), *own}
    text = set_aside_foreign_fields(
        text, lambda kind: kind in own or (known is not None and kind not in known)
    )
    if warn:
        text = skip_unknown_fields(text, name, schema, warn)
    try:
        return _parse(text, name, type(message)())
    except CupressoError as error:
        summary = list_unknown(text, schema, known)
        if known is not None:
            refuse_old_types(text, name, summary)
        raise CupressoError(f"{error}{summary}") from None


def _parse(text: str, name: str, message: MessageT) -> Parsed[MessageT]:
    try:
        text_format.Parse(text, message)
    except text_format.ParseError as refusal:
        diagnosis = Diagnosis(name, text, _offset(text, refusal))
        raise diagnosis.explain(refusal, cast(Descriptor, message.DESCRIPTOR)) from None
    place = SourceLocation.of_text(name, text)
    if missing := cast(Any, message).FindInitializationErrors():  # The stubs lack this method.
        raise _incomplete(missing[0], place)
    return Parsed(message, place)


def _translate(match: re.Match[str], name: str) -> str:
    """Respell one token of the C++ dialect for the Python parser, keeping all lines in place."""
    if match["gap"]:
        return match["gap"] + "-"
    literal = match["string"] or match["open"]
    if not literal:
        return match[0]
    before = match.string[max(0, match.start() - 64) : match.start()]
    if fact := _string_problem(literal, is_path=bool(_PATH_FIELD.search(before))):
        raise Diagnosis(name, match.string, match.start()).error(fact)
    return _ESCAPE.sub(lambda escape: "?" if escape[0] == r"\?" else escape[0], literal)


def _string_problem(literal: str, is_path: bool) -> str | None:
    if _NOT_UTF8.search(literal):
        return "a string is not UTF-8. Save the file as UTF-8."
    if "\\" not in literal:
        return None
    # "data\train" is legal, but no one means a tab. "data\" swallows its own closing quote.
    garbled = is_path and any(escape[1] in 'abfnrtv0"' for escape in _ESCAPE.findall(literal))
    if garbled or "\\" in _ESCAPE.sub("", literal):
        return (
            f"a backslash starts an escape sequence in {literal[:200]}. "
            "Write paths with forward slashes, or double each backslash."
        )
    return None


def _offset(text: str, refusal: text_format.ParseError) -> int:
    line, column = refusal.GetLine() or 1, refusal.GetColumn() or 1
    return sum(len(earlier) + 1 for earlier in text.split("\n", line - 1)[:-1]) + column - 1


def _incomplete(path: str, place: SourceLocation) -> CupressoError:
    """Return the error for a missing required field, such as `layer[3].clip_param.min`."""
    *steps, (field, _) = re.findall(r"(\w+)(?:\[(\d+)\])?", path)
    for step, index in steps:
        place = place.child(step, int(index or 0))
    return CupressoError(f'{place}: {steps[-1][0]} needs a value for "{field}".')

"""Explains a syntax error in a prototxt: its line, its layer, the mistake and the remedy."""

from google.protobuf import text_format
from google.protobuf.descriptor import Descriptor, FieldDescriptor

from ..errors import CupressoError, about_layer
from ..spelling import did_you_mean
from . import caffe_pb2 as pb
from .outline import Entry, line_at, outline

# How far to scan past an error for its layer's name, which avoids scanning all of a huge file.
_LOOK_AHEAD = 1 << 16

_OLD_TYPES = frozenset(pb.V1LayerParameter.LayerType.keys())

_EXPECTED = {
    FieldDescriptor.CPPTYPE_INT32: "a 32-bit integer",
    FieldDescriptor.CPPTYPE_INT64: "a 64-bit integer",
    FieldDescriptor.CPPTYPE_UINT32: "a 32-bit integer of 0 or more",
    FieldDescriptor.CPPTYPE_FLOAT: "a number",
    FieldDescriptor.CPPTYPE_DOUBLE: "a number",
    FieldDescriptor.CPPTYPE_BOOL: "true or false",
    FieldDescriptor.CPPTYPE_STRING: "a string in straight quotes",
    FieldDescriptor.CPPTYPE_MESSAGE: "a block in { }",
}


def likely_schema(root: Entry) -> type[pb.NetParameter | pb.SolverParameter] | None:
    """Return the message type to which most top-level fields belong, or None for a tie."""
    names = {entry.name for entry in root.children}
    of_net = len(names.intersection(pb.NetParameter.DESCRIPTOR.fields_by_name))
    of_solver = len(names.intersection(pb.SolverParameter.DESCRIPTOR.fields_by_name))
    if of_net == of_solver:
        return None
    return pb.NetParameter if of_net > of_solver else pb.SolverParameter


class Diagnosis:
    """A position in a text at which something is wrong."""

    def __init__(self, name: str, text: str, offset: int) -> None:
        self._name = name
        self._text = text
        self._offset = offset
        self._root = outline(text[: offset + _LOOK_AHEAD])
        self._trail = self._root.trail(offset)

    def error(self, fact: str, offset: int | None = None) -> CupressoError:
        line = line_at(self._text, self._offset if offset is None else offset)
        location = f"{self._name}:{line}"
        name = self._layer_name()
        if name is None:
            return CupressoError(f"{location}: {fact}")
        return CupressoError(about_layer(location, name, fact))

    def explain(self, refusal: text_format.ParseError, schema: Descriptor) -> CupressoError:
        """Restate the parser's refusal in terms of the user's file."""
        if mix_up := self._mix_up(schema):
            return CupressoError(f"{self._name}: {mix_up}")
        reason = str(refusal)
        if reason.endswith(('Expected "}".', 'Expected ">".')):
            return self._unclosed()
        if reason.endswith(f"got {self._character()}."):
            return self.error(self._stray())
        if mixed := self._mixed_syntax():
            return self.error(mixed, self._trail[-1].start)
        enclosing = [schema]
        for depth, entry in enumerate(self._trail):
            field = enclosing[-1].fields_by_name.get(entry.name)
            if field is None:
                return self.error(self._unknown(depth, enclosing), entry.start)
            if entry is self._trail[-1] or field.message_type is None:
                return self.error(_misused(entry, field, reason, self._character()), entry.start)
            enclosing.append(field.message_type)
        return self.error(self._stray())

    def _character(self) -> str:
        return self._text[self._offset : self._offset + 1]

    def _layer_name(self) -> str | None:
        for entry in self._trail:
            if entry.name in ("layer", "layers") and (name := entry.find("name")) and name.value:
                return shown(name.value.strip("\"'"))
        return None

    def _mix_up(self, schema: Descriptor) -> str | None:
        found = likely_schema(self._root)
        if schema is pb.SolverParameter.DESCRIPTOR and found is pb.NetParameter:
            return 'expected a solver, but this is a net. A solver names its net: net: "<file>".'
        if schema is pb.NetParameter.DESCRIPTOR and found is pb.SolverParameter:
            return 'expected a net, but this is a solver. Give the file that its "net" field names.'
        return None

    def _mixed_syntax(self) -> str | None:
        """Explain a field of `layer` in an old `layers` block, or the reverse, if that is it."""
        if len(self._trail) < 2:
            return None
        block, entry = self._trail[-2:]
        old, new = (x.DESCRIPTOR.fields_by_name for x in (pb.V1LayerParameter, pb.LayerParameter))
        word = entry.value.strip("\"'")
        is_quoted, is_old_type = word != entry.value, word in _OLD_TYPES
        if block.name == "layers":
            is_mixed = (
                (entry.name in new and entry.name not in old)
                or (entry.name == "type" and is_quoted and not is_old_type)
                or (entry.name == "param" and entry.block)
            )
            kinds = 'an old (V1) "layers" block', "new"
        elif block.name == "layer" and all(outer.name != "layers" for outer in self._trail):
            is_mixed = (
                (entry.name in old and entry.name not in (*new, "layer"))
                or (entry.name == "type" and not is_quoted and is_old_type)
                or (entry.name == "param" and is_quoted)
            )
            kinds = 'a new "layer" block', "old (V1)"
        else:
            return None
        if not is_mixed:
            return None
        field = f"{entry.name} {{ }}" if entry.block else f"{entry.name}: {shown(entry.value)}"
        return (
            f"this mixes old and new syntax: {field} is {kinds[1]}, but stands in {kinds[0]}. "
            'Write every layer as in layer { type: "ReLU" param { lr_mult: 1 decay_mult: 1 } }; '
            "upgrade_net_proto_text converts a net that is all in the old syntax."
        )

    def _unclosed(self) -> CupressoError:
        block = [entry for entry in self._trail if entry.block and entry.end is None][-1]
        return self.error(f'"{block.name}" is never closed. Add the missing "}}".', block.start)

    def _stray(self) -> str:
        character = self._character()
        remedies = {
            "}": ' Remove it, or add the "{" that it closes.',
            "/": ' Comments start with "#".',
            "\ufeff": " A byte order mark may stand only at the start of a file.",
        }
        return f'expected a field name, got "{shown(character)}".{remedies.get(character, "")}'

    def _unknown(self, depth: int, enclosing: list[Descriptor]) -> str:
        name = self._trail[depth].name
        inside = f" in {self._trail[depth - 1].name}" if depth else ""
        fact = f'unknown field "{shown(name)}"{inside}.'
        if any(name in outer.fields_by_name for outer in enclosing[:-1]):
            return f'{fact} It belongs further out: is a "}}" missing above?'
        if depth == 0 and name in pb.LayerParameter.DESCRIPTOR.fields_by_name:
            return f'{fact} It belongs in a layer: is there a "}}" too many above?'
        homes = [
            field.name
            for field in enclosing[-1].fields
            if field.message_type is not None and name in field.message_type.fields_by_name
        ]
        if homes:
            return f"{fact} It belongs in {' or '.join(homes[:4])}."
        hint = did_you_mean(name, enclosing[-1].fields_by_name)
        if not hint and name.endswith("_param"):
            hint = " It may come from a fork of Caffe."
        return fact + hint


def _misused(entry: Entry, field: FieldDescriptor, reason: str, character: str) -> str:
    if "should not have multiple" in reason:
        return f'"{entry.name}" is given twice. Remove one.'
    if reason.endswith('Expected ":".') and not entry.block:
        return f'expected ":" after "{entry.name}".'
    if reason.endswith('Expected ",".'):
        return f'expected "," or "]" in the list of "{entry.name}".'
    if "missing ending quote" in reason:
        return f'the string of "{entry.name}" has no closing quote on its line.'
    if "Couldn't parse string" in reason:
        return f'the escapes in the string of "{entry.name}" do not spell UTF-8 text.'
    if character == "[":
        return f'"{entry.name}" takes one value, not a list.'
    got = "a block" if entry.block else shown(entry.value) or "nothing"
    if field.enum_type is None:
        return f'"{entry.name}" takes {_EXPECTED[field.cpp_type]}, got {got}.'
    names = [value.name for value in field.enum_type.values]
    if entry.value.strip("\"'") in names:
        return f'"{entry.name}" takes a bare word, got {got}. Remove the quotes.'
    hint = did_you_mean(entry.value.strip("\"'"), names)
    return f'"{entry.name}" takes one of {", ".join(names)}, got {got}.{hint}'


def shown(text: str) -> str:
    """Text from the file, made short and safe to print."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text[:80])

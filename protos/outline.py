"""Where each field of a prototxt stands in its text, which protobuf's parser does not record.

The scan knows no schema and never fails, since it also has to find its way in broken text.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

STRING = r""""(?:[^"\\\n]|\\.)*+"|'(?:[^'\\\n]|\\.)*+'"""
COMMENT = r"#[^\n]*+"

# The schema has no recursion, and is six messages deep.
MAX_DEPTH = 32

_TOKEN = re.compile(rf"{COMMENT}|{STRING}|[\w.+-]++|\S")


@dataclass(slots=True)
class Entry:
    """One occurrence of a field. Each element of a `[a, b]` list counts as one."""

    name: str
    start: int
    value: str = ""
    children: list["Entry"] = field(default_factory=list)
    block: bool = False
    empty_list: bool = False
    end: int | None = None  # Just past the closing bracket of a block, if it has one.

    def find(self, name: str, index: int = 0) -> "Entry | None":
        matches = [child for child in self.children if child.name == name and not child.empty_list]
        return matches[index] if 0 <= index < len(matches) else None

    def spans(self, text_length: int) -> Iterator[tuple["Entry", int]]:
        """Return each field of this block, with the offset of the next field or the bracket."""
        last = text_length if self.end is None else self.end - 1
        stops = [*(child.start for child in self.children[1:]), last]
        return zip(self.children, stops, strict=False)

    def trail(self, offset: int) -> list["Entry"]:
        """Return the entries below this one that enclose `offset`, outermost first."""
        for child in reversed(self.children):
            if child.start <= offset:
                closed = child.end is not None and child.end <= offset
                return [] if closed else [child, *child.trail(offset)]
        return []


@dataclass(slots=True)
class _Block:
    """The scan's progress inside one pair of braces."""

    entry: Entry
    waiting: Entry | None = None  # A field whose name has come, but not yet its value.
    list_name: str | None = None

    def add(self, name: str, start: int) -> Entry:
        self.entry.children.append(Entry(name, start))
        return self.entry.children[-1]

    def take_value(self, start: int) -> Entry | None:
        """Return the entry that a value at `start` belongs to, if a value is expected."""
        if self.waiting is None and self.list_name is not None:
            return self.add(self.list_name, start)
        entry, self.waiting = self.waiting, None
        return entry


def outline(text: str) -> Entry:
    """Return the tree of the fields in `text`, under a nameless root."""
    stack = [_Block(Entry("", 0, block=True))]
    for match in _TOKEN.finditer(text):
        token, block = match[0], stack[-1]
        if token[0] in "#:,;":
            continue
        if token in ("{", "<"):
            if len(stack) > MAX_DEPTH:
                break
            entry = block.take_value(match.start()) or block.add("", match.start())
            entry.block = True
            stack.append(_Block(entry))
        elif token in ("}", ">"):
            if len(stack) > 1:
                stack.pop().entry.end = match.end()
        elif token == "[":
            if block.waiting is not None:
                block.list_name = block.waiting.name
        elif token == "]":
            if block.waiting is not None:
                block.waiting.empty_list = True
            block.list_name = block.waiting = None
        elif (scalar := block.take_value(match.start())) is not None:
            scalar.value = token
        elif token[0] not in "\"'":  # A further string only continues the value before it.
            block.waiting = block.add(token, match.start())
    return stack[0].entry


def layer_type(entry: Entry) -> str:
    """Return the type of a `layer` block, or an empty string for any other entry."""
    kind = entry.find("type") if entry.name == "layer" else None
    return kind.value.strip("\"'") if kind else ""


def line_at(text: str, offset: int) -> int:
    return text.count("\n", 0, offset) + 1

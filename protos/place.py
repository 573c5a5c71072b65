"""A position in a prototxt, for the start of a message to the user."""

from dataclasses import dataclass
from functools import cached_property

from .outline import Entry, line_at, outline

Steps = tuple[tuple[str, int], ...]
"""The way to a field: the name and the index of each block around it, and then its own."""

Moves = dict[Steps, Steps]
"""From where fields are in a message to where they were. What is inside one has moved with it."""


class _Document:
    def __init__(self, name: str, text: str) -> None:
        self.name = name
        self.text = text
        self.history: list[Moves] = []

    @cached_property
    def root(self) -> Entry:
        return outline(self.text)

    def as_written(self, steps: Steps) -> Steps:
        for moves in reversed(self.history):
            for length in range(len(steps), 0, -1):
                if steps[:length] in moves:
                    steps = moves[steps[:length]] + steps[length:]
                    break
        return steps


@dataclass(frozen=True, repr=False)
class SourceLocation:
    """A field of a document. It prints as `lenet.prototxt:41`.

    Most places are never printed, so one holds only the way to its field until then.
    """

    _document: _Document
    _steps: Steps = ()

    @staticmethod
    def of_text(name: str, text: str) -> "SourceLocation":
        return SourceLocation(_Document(name, text))

    @staticmethod
    def unknown(name: str) -> "SourceLocation":
        """For a message built in memory: this place and all below it print as `name`."""
        return SourceLocation.of_text(name, "")

    def child(self, field: str, index: int = 0) -> "SourceLocation":
        """The index-th occurrence of `field`. If there is none, it prints as this place does."""
        return SourceLocation(self._document, (*self._steps, (field, index)))

    def record_moves(self, moves: Moves) -> None:
        """Fields below this one were rearranged. All places now follow them back to the text."""
        here = self._steps
        self._document.history.append({here + now: here + then for now, then in moves.items()})

    @property
    def line(self) -> int | None:
        found: Entry | None = None
        for field, index in self._document.as_written(self._steps):
            inner = (found or self._document.root).find(field, index)
            if inner is None:
                break
            found = inner
        return None if found is None else line_at(self._document.text, found.start)

    def __str__(self) -> str:
        line = self.line
        return self._document.name if line is None else f"{self._document.name}:{line}"

    def __repr__(self) -> str:
        return f"SourceLocation({self})"

"""A position in a prototxt, for the start of a message to the user."""

from dataclasses import dataclass
from functools import cached_property

from .outline import Entry, line_at, outline

Steps = tuple[tuple[str, int], ...]
"""The path to a field: the name and index of each enclosing block, and then its own."""

Moves = dict[Steps, Steps]
"""Maps a field's current path to its path before an upgrade. Nested fields move with it."""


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

    Most locations are never printed, so the line number is looked up only on demand.
    """

    _document: _Document
    _steps: Steps = ()

    @staticmethod
    def of_text(name: str, text: str) -> "SourceLocation":
        return SourceLocation(_Document(name, text))

    @staticmethod
    def unknown(name: str) -> "SourceLocation":
        """Return a location for a message built in memory. It and its children print as `name`."""
        return SourceLocation.of_text(name, "")

    def child(self, field: str, index: int = 0) -> "SourceLocation":
        """Locate the index-th occurrence of `field`. If there is none, it prints as its parent."""
        return SourceLocation(self._document, (*self._steps, (field, index)))

    def record_moves(self, moves: Moves) -> None:
        """Record that fields below this one have moved, so that their lines can still be found."""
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

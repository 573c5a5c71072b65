"""What a script has done with a net lately, from which its next pass is planned.

A wrong guess costs time, and never changes what a blob holds.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from cupresso.backends.ir.tensor import Buffer
from cupresso.engine.net.graph import Value
from cupresso.layers.core.synced_memory import SyncedMemory

_PATIENCE = 32  # passes, after which a habit counts as given up


@dataclass
class _Look:
    memory: SyncedMemory
    latest: int  # the pass after which the script last looked
    is_repeated: bool = False


class Habits:
    """
    Attributes:
        keep: The values that the script keeps looking at, or holds an array of.
        keep_gradients: The same for diffs.
        backward: The layers that it runs backward after a forward pass.
        cuts: Where it interrupts that backward pass.
        changing: The weights that it changes before every pass.
    """

    def __init__(self) -> None:
        self.keep = self.keep_gradients = frozenset[Value]()
        self.backward, self.cuts = range(0), frozenset[int]()
        self.changing = frozenset[Buffer]()
        self._passes = 0
        self._looks: dict[tuple[Value, bool], _Look] = {}
        self._backward_calls: set[range] = set()
        self._last_backward = 0
        self._versions: list[int] = []
        self._last_change: dict[Buffer, int] = {}

    @property
    def held(self) -> list[tuple[Value, bool]]:
        """The values, each with whether it is the diff, of which NumPy holds a view."""
        return [key for key, look in self._looks.items() if look.memory.is_held]

    def note_look(
        self, value: Value, is_diff: bool, memory: SyncedMemory, has_contents: bool
    ) -> None:
        """A single look, such as to print the shapes, does not make a habit."""
        latest = self._passes if has_contents else -_PATIENCE
        look = self._looks.setdefault((value, is_diff), _Look(memory, latest))
        look.is_repeated |= 0 < self._passes - look.latest < _PATIENCE
        look.latest = latest

    def note_backward(self, layers: range) -> None:
        if self._last_backward != self._passes:
            self._backward_calls = set()
        self._backward_calls.add(layers)
        self._last_backward = self._passes
        ends = {end for call in self._backward_calls for end in (call.start, call.stop)}
        self.backward = range(min(ends), max(ends))
        self.cuts = frozenset(ends - {min(ends), max(ends)})

    def note_weights(self, weights: Iterable[Buffer]) -> None:
        """Call this before a forward pass, with the same weights in the same order each time."""
        versions, now = [buffer.version for buffer in weights], self._passes
        if versions != self._versions or self.changing:
            changing = {x for x in self.changing if now - self._last_change[x] < _PATIENCE}
            for buffer, new, old in zip(weights, versions, self._versions, strict=False):
                if new != old:
                    if self._last_change.get(buffer) == now - 1:
                        changing.add(buffer)
                    self._last_change[buffer] = now
            self._versions, self.changing = versions, frozenset(changing)

    def start_pass(self) -> None:
        self._passes += 1
        if self.backward and self._passes - self._last_backward > _PATIENCE:
            self.backward, self.cuts = range(0), frozenset()
        if not self._looks:
            return
        kept: tuple[list[Value], list[Value]] = [], []
        for (value, is_diff), look in list(self._looks.items()):
            is_recent = self._passes - look.latest <= _PATIENCE
            if look.memory.is_held or (is_recent and look.is_repeated):
                kept[is_diff].append(value)
            elif not is_recent:
                del self._looks[value, is_diff]
        self.keep, self.keep_gradients = map(frozenset, kept)

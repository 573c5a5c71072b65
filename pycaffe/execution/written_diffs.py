"""Notices when a script writes a gradient for the backward pass to start from."""

import numpy as np

from cupresso.engine.net.graph import Value
from cupresso.engine.net.net import Net
from cupresso.layers.core.synced_memory import Array


class WrittenDiffs:
    """No layer sets the diff of an output or a loss, so plans take its loss weight as a constant.

    Reading such a diff must not change the plan. So it is compared with a copy from when the script
    asked for it, and plans read it from memory only once it has changed.

    Attributes:
        values: Those whose diffs a script has ever written.
        unset: For each blob that no backward pass sets before reading it, the value.
    """

    def __init__(self, net: Net) -> None:
        self.values = frozenset[Value]()
        self.unset = {
            top.name: top
            for node in net.nodes
            for top in node.tops
            if not top.gets_gradient and (node.runs_backward or top.loss_weight)
        }
        self._blobs = net.context.blobs
        self._copies: dict[Value, Array] = {}

    def note_look(self, value: Value) -> None:
        if value not in self.values and value not in self._copies:
            self._copies[value] = self._copy(value)

    def compare(self) -> None:
        """Call this before a pass."""
        for value, old in list(self._copies.items()):
            blob = self._blobs[value.name]
            is_same = np.array_equal(blob.diff_memory.copy(old.shape), old, equal_nan=True)
            if not is_same or (blob.plain_shape != old.shape and not value.loss_weight):
                self.values |= {value}
            if value in self.values or not blob.diff_memory.is_held:
                del self._copies[value]

    def copy_again(self) -> None:
        """Call this after a pass, in which an in-place layer may have overwritten a diff."""
        for value in self._copies:
            self._copies[value] = self._copy(value)

    def _copy(self, value: Value) -> Array:
        blob = self._blobs[value.name]
        return blob.diff_memory.copy(blob.plain_shape)

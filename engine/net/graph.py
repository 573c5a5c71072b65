"""Layers, and the values that flow between them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ...backends.ir.expr import Shape
from ...layers.core.layer import Layer


@dataclass(eq=False)
class Value:
    """One top of one layer. An in-place layer makes a new value under the old name.

    Split layers ensure that a value has at most one reader. Layers are named by their numbers.
    """

    name: str
    shape: Shape  # when the net was built
    loss_weight: float
    writer: int
    reader: int | None = None
    shares: Value | None = None  # the value whose memory it uses, as the top of a Split does
    gets_gradient: bool = False  # from its reader

    @property
    def origin(self) -> Value:
        return self.shares or self


@dataclass(eq=False)
class Node:
    number: int
    layer: Layer
    bottoms: list[Value]
    tops: list[Value]
    is_fed: bool  # whether its tops are blobs that a caller may fill
    runs_backward: bool = False

    @property
    def propagates(self) -> list[bool]:
        return [bottom.gets_gradient for bottom in self.bottoms]


def mark_backward(nodes: Sequence[Node], force: bool) -> None:
    """Mark the layers with a loss above and a trainable one at or below, or all if forced."""
    trainable_below: set[Value] = set()
    for node in nodes:
        wanted = [bottom in trainable_below for bottom in node.bottoms]
        node.runs_backward = any(wanted) or node.layer.starts_backward
        for bottom, is_on in zip(
            node.bottoms, node.layer.spec.propagate_down or wanted, strict=True
        ):
            bottom.gets_gradient = is_on
        if node.runs_backward:
            trainable_below.update(node.tops)

    under_loss: set[Value] = set()
    for node in reversed(nodes):
        if not any(top.loss_weight or top in under_loss for top in node.tops):
            node.runs_backward = False
        if force:
            node.runs_backward = True
        for bottom in node.bottoms:
            bottom.gets_gradient = force or (bottom.gets_gradient and node.runs_backward)
            if bottom.gets_gradient:
                under_loss.add(bottom)

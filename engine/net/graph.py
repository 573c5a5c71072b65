"""Layers, and the values that flow between them."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from ...backends.ir.expr import Shape
from ...layers.core.layer import Layer


@dataclass(eq=False)
class Value:
    """One top of one layer. An in-place layer makes a new value under the old name."""

    name: str
    shape: Shape  # when the net was built
    loss_weight: float


@dataclass(eq=False)
class Node:
    layer: Layer
    bottoms: list[Value]
    tops: list[Value]
    runs_backward: bool = False
    propagates: list[bool] = field(default_factory=list)  # for each bottom


def mark_backward(nodes: Sequence[Node], force: bool) -> None:
    """Backward runs where a loss lies above and something trainable at or below, or if forced."""
    trainable_below: set[Value] = set()
    for node in nodes:
        wanted = [bottom in trainable_below for bottom in node.bottoms]
        node.runs_backward = any(wanted) or node.layer.starts_backward
        node.propagates = list(node.layer.spec.propagate_down) or wanted
        if node.runs_backward:
            trainable_below.update(node.tops)

    under_loss: set[Value] = set()
    for node in reversed(nodes):
        if not any(top.loss_weight or top in under_loss for top in node.tops):
            node.runs_backward = False
        if force:
            node.runs_backward = True
        node.propagates = [force or (on and node.runs_backward) for on in node.propagates]
        under_loss.update(b for b, on in zip(node.bottoms, node.propagates, strict=True) if on)

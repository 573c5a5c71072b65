"""Records the passes of a stage as one program. This is the only walk over a net's layers."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ...backends.ir.expr import Constant, Expr, total
from ...backends.ir.program import Program
from ...backends.ir.tensor import Buffer, Tensor
from ...layers.core.blob import Blob
from ...layers.core.layer import Affine, BackwardContext, Layer
from ...layers.vision.convolution import Convolution
from ..net.graph import Node, Value
from ..net.net import Net


class Recorder:
    """
    Attributes:
        tensors: The values so far. Those that come from outside must be put here first.
        gradients: The same for their gradients. A value with none has its loss weight.
        contexts: For each layer, what its backward pass gets from its forward pass.
    """

    def __init__(self, net: Net, ops: Program) -> None:
        self.net, self.ops = net, ops
        self.tensors: dict[Value, Tensor] = {}
        self.gradients: dict[Value, Expr] = {}
        self.contexts: dict[Node, BackwardContext[Any]] = {}

    def forward(
        self,
        nodes: Sequence[Node],
        batches: Mapping[Layer, Sequence[Tensor]] | None = None,
        constants: Collection[Buffer] = (),
        needed: Collection[Value] = (),
    ) -> None:
        """
        Args:
            batches: What data layers read, if not their own inputs.
            constants: Weights into which the layers after a convolution may be folded.
            needed: Values that folding must not skip.
        """
        inside = {node.number for node in nodes}
        for node in nodes:
            self.ops.mark(f"forward {node.number}")
            known = [top in self.tensors for top in node.tops]
            if (known and all(known)) or (node.is_fed and any(known)):
                continue  # It is an input, or has been folded.
            layer = node.layer
            bottoms = [self.tensors[bottom] for bottom in node.bottoms]
            bottoms = bottoms or list((batches or {}).get(layer, layer.input_tensors))
            can_fold = isinstance(layer, Convolution) and layer.can_fold
            is_constant = can_fold and layer.blobs[0].data.buffer in constants
            if is_constant and self._fold(node, bottoms, inside, needed):
                continue
            result = layer.record(self.ops, bottoms)
            self.contexts[node] = BackwardContext(bottoms, result.tops, (), result.saved)
            for top, tensor in zip(node.tops, result.tops, strict=True):
                self.tensors.setdefault(top, tensor)

    def loss(self, nodes: Iterable[Node], weights: Mapping[Value, Tensor]) -> Expr:
        """Return the weighted sum of the tops. `weights` replace some of their loss weights."""
        terms: list[Expr] = []
        for top in (top for node in nodes for top in node.tops if top.loss_weight):
            if (tensor := self.tensors.get(top)) is None:
                continue  # an input that is not needed
            if top in weights:
                terms.append(self.ops.sum(tensor * weights[top]))
            else:
                terms.append((self.ops.sum(tensor) if tensor.shape else tensor) * top.loss_weight)
        return total(terms)

    def backward(self, nodes: Iterable[Node], overwrites: bool) -> None:
        """Add the gradients to the parameters' diffs, or replace all of those.

        Layers that run on the host look after the diffs of their own parameters.
        """
        ops = self.ops
        stale: dict[Blob, None] = {}
        if overwrites:
            on_host = set(self.net.host_parameters)
            stale = {blob: None for blob in self.net.parameters if blob not in on_host}
        for node in nodes:
            ops.mark(f"backward {node.number}")
            gradients = [self.gradient(top) for top in node.tops]
            results = node.layer.backward(ops, replace(self.contexts[node], gradients=gradients))
            for bottom, result in zip(node.bottoms, results, strict=False):
                if bottom.gets_gradient and result is not None:
                    weight = bottom.loss_weight  # A loss that a layer reads still counts itself.
                    self.gradients[bottom] = result + weight if weight else result
            for blob, result in zip(node.layer.blobs, results[len(node.bottoms) :], strict=False):
                if result is not None and (blob.lr_mult or self.net.force_backward):
                    ops.assign(blob.diff, result if blob.owner in stale else blob.diff + result)
                    stale.pop(blob.owner, None)
        for blob in stale:
            ops.assign(blob.diff, 0)

    def gradient(self, value: Value) -> Tensor:
        weight = Constant(float(value.loss_weight), self.tensors[value].shape)
        tensor = self.gradients[value] = self.ops.map(self.gradients.get(value, weight))
        return tensor

    def _fold(
        self, node: Node, bottoms: list[Tensor], inside: set[int], needed: Collection[Value]
    ) -> bool:
        """Record a convolution with the layers after it that only scale and shift, if any do."""
        assert isinstance(node.layer, Convolution)
        combined: Affine | None = None
        tops = list(node.tops)
        while tops[-1] not in needed and (number := tops[-1].reader) in inside:
            reader = self.net.nodes[number]
            if (affine := reader.layer.affine(self.ops)) is None:
                break
            combined = combined.then(affine) if combined else affine
            tops += reader.tops
        if combined:
            result = node.layer.forward_folded(self.ops, bottoms, combined)
            self.tensors.update(dict.fromkeys(tops, result))
        return combined is not None

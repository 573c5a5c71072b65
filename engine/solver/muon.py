"""`muon: true` in a layer's `param`: the update is its momentum, made nearly orthogonal.

The method and its coefficients are those of Keller Jordan and others (2024).
"""

import math

from ...backends.ir.expr import Expr, sqrt, where
from ...backends.ir.program import Program
from ...backends.ir.tensor import Tensor
from ...layers.core.blob import Blob
from ...protos import caffe_pb2 as pb
from ..net.net import Net
from .arena import Arena
from .update_rules import Update

# Each step takes a singular value s to a s + b s^3 + c s^5, which draws it towards 1.
_A, _B, _C = 3.4445, -4.7750, 2.0315


class Muon:
    """Replaces the solver's rule for the chosen parameters. Their first history is the momentum."""

    def __init__(self, spec: pb.SolverParameter, net: Net, arena: Arena) -> None:
        self._spec, self._arena, chosen = spec, arena, set[Blob]()
        for layer in net.layers:
            for param, blob in zip(layer.spec.param, layer.blobs, strict=False):
                if param.muon and len(blob.shape) < 2:
                    message = (
                        f"muon needs a matrix or filters, not a parameter of shape {blob.shape}."
                    )
                    raise layer.error(message, "param")
                if param.muon and blob.size:
                    chosen.add(blob.owner)
        self._are_chosen = [blob in chosen for blob in net.parameters]
        self._rows = arena.per_row(net.backend, self._are_chosen) if chosen else None

    def override(self, ops: Program, g: Expr, rate: Expr, usual: Update) -> Update:
        """Return the step and the history, given the gradient and what the solver's rule gives."""
        if self._rows is None:
            return usual
        (step, (first, *others)), momentum = usual, self._spec.muon_momentum
        velocity = momentum * self._arena.history[0] + g
        direction = ops.copy(g + momentum * velocity)
        for part, is_chosen in zip(self._arena.parts(direction), self._are_chosen, strict=True):
            if is_chosen:
                matrix = ops.reshape(part, (part.shape[0], math.prod(part.shape[1:])))
                ops.assign(matrix, _orthogonalised(ops, matrix, self._spec.muon_steps))
        is_muon = self._rows > 0
        return where(is_muon, rate * direction, step), [where(is_muon, velocity, first), *others]


def _orthogonalised(ops: Program, matrix: Tensor, steps: int) -> Expr:
    """Run Newton-Schulz iterations. The rows of the result have a mean square norm near 1."""
    rows, columns = matrix.shape
    if rows > columns:
        wide = ops.map(_orthogonalised(ops, matrix.transpose(), steps))
        return wide.transpose() * math.sqrt(rows / columns)
    x = ops.copy(matrix * ops.map(1 / (sqrt(ops.sum(matrix * matrix)) + 1e-20)))
    for _ in range(steps):
        gram = ops.matmul(x, x.transpose())
        x = ops.map(ops.matmul(ops.matmul(gram, gram) * _C + gram * _B, x) + x * _A)
    return x

"""Stops a training whose gradients or weights are NaN or infinite, and names the layer."""

import weakref
from functools import partial

from ...backends.ir.expr import Expr, is_finite, where
from ...backends.ir.program import Program
from ...backends.ir.tensor import Tensor, positions
from ...errors import Diverged
from ...layers.core.blob import Blob
from ...layers.core.error_flag import DeferredError
from ...layers.core.layer import Layer
from ..net.net import Net
from ..net.streamed_blob import StreamedBlob
from .arena import Arena

_REMEDY = "Lower base_lr, set clip_gradients, or check the data for NaN and for their scale."


class GradientGuard:
    """Sets the session's error flag, which blocks the update, if a gradient is not finite."""

    def __init__(self, net: Net, arena: Arena) -> None:
        self._net, self._arena = net, arena
        # Later passes overwrite the gradients before the host looks, so the row is kept.
        self._row = Tensor.dense((), persistent=True)
        self._error = DeferredError(
            "its gradient is NaN or infinite at iteration ",
            f", so training has stopped. {_REMEDY}",
            # The error flag keeps this, and must not keep the net's memory alive.
            partial(GradientGuard._blame_layer, weakref.ref(self)),
        )

    def record(self, ops: Program, iteration: Expr) -> None:
        """Find the last non-finite row, which is nearest the loss, where a backward pass starts."""
        gradients, error_flag = self._arena.gradients, self._net.context.session.error_flag
        rows = positions(gradients.shape[:1])[:, None]
        row = ops.max(where(is_finite(gradients), -1, rows))
        ops.assign(self._row, where(error_flag.is_clear, row, self._row))
        error_flag.watch(ops, row >= 0, iteration, self._error)

    @staticmethod
    def _blame_layer(reference: "weakref.ref[GradientGuard]", message: str) -> Diverged:
        if (guard := reference()) is None:
            return Diverged(message)
        blob = guard._arena.parameter_at(int(guard._net.backend.read(guard._row)))
        return Diverged(_first_user(guard._net, blob).about(message))


def check_weights(net: Net, iteration: int) -> None:
    """Raise if a parameter is not finite.

    Finite gradients do not rule that out: an update can overflow, and BatchNorm's statistics
    change in the forward pass.
    """
    for blob in net.parameters:
        if not StreamedBlob(net.backend, blob.data).is_finite():
            message = f"its parameters are NaN or infinite at iteration {iteration}, so training "
            message += f"has stopped and they are not saved. {_REMEDY}"
            raise Diverged(str(_first_user(net, blob).error(message)))


def _first_user(net: Net, parameter: Blob) -> Layer:
    return next(
        layer for layer in net.layers if any(b.owner is parameter.owner for b in layer.blobs)
    )

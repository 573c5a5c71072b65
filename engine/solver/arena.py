"""A solver's weights, gradients and history, each in one contiguous array."""

from bisect import bisect_right
from collections.abc import Sequence

import numpy as np

from ...backends.backend import Backend
from ...backends.ir.tensor import Tensor, dense_strides
from ...errors import CupressoError
from ...layers.core.blob import Blob

_ROW = 256


class Arena:
    """Each array is (rows, 256), so that an update, a norm or an all-reduce is one call.

    A parameter starts on a row of its own, so the multipliers are columns of one value a row. The
    gaps hold zeros, which every update rule leaves at zero.
    """

    def __init__(self, backend: Backend, parameters: Sequence[Blob], histories: int) -> None:
        self._parameters = parameters
        self._shapes = [blob.shape for blob in parameters]
        self._counts = counts = np.array([-(-blob.size // _ROW) for blob in parameters], int)
        self._starts = ((np.cumsum(counts) - counts) * _ROW).tolist()
        rows = int(counts.sum())
        self.weights, self.gradients, *self.history = (
            Tensor.dense((rows, _ROW), persistent=True) for _ in range(2 + histories)
        )
        self.lr_mult = self.per_row(backend, [blob.lr_mult for blob in parameters])
        self.decay_mult = self.per_row(backend, [blob.decay_mult for blob in parameters])
        views = zip(parameters, self.parts(self.weights), self.parts(self.gradients), strict=True)
        for blob, data, diff in views:
            if blob.is_filled:
                backend.write(data, backend.read(blob.data))
            blob.move(data, diff)

    def per_row(self, backend: Backend, values: Sequence[float]) -> Tensor:
        """Return a column that holds each parameter's value in all of its rows."""
        column = Tensor.dense((self.weights.shape[0], 1), persistent=True)
        backend.write(column, np.repeat(values, self._counts)[:, None])
        return column

    def parts(self, whole: Tensor) -> list[Tensor]:
        """Return each parameter's view of one of the arrays."""
        return [
            whole.view(shape, dense_strides(shape), start)
            for shape, start in zip(self._shapes, self._starts, strict=True)
        ]

    def parameter_at(self, row: int) -> Blob:
        return self._parameters[bisect_right(self._starts, row * _ROW) - 1]

    def external_parameters(self) -> list[tuple[Tensor, Tensor]]:
        """Return (tensor, its part here) for each data and diff now shared with another net.

        They are not moved back in, since the other net's solver may have an arena too.
        """
        pairs = []
        views = zip(self.parts(self.weights), self.parts(self.gradients), strict=True)
        for blob, (data, diff) in zip(self._parameters, views, strict=True):
            if blob.shape != data.shape:
                raise CupressoError(
                    f"A parameter of shape {data.shape} was reshaped to {blob.shape}, so its "
                    "history no longer fits. Save the weights and make a new solver."
                )
            if blob.data != data:
                pairs += [(blob.data, data), (blob.diff, diff)]
        return pairs

    @property
    def history_parts(self) -> list[Tensor]:
        """Return the history in a solver state's order: all first histories, then all second."""
        return [part for whole in self.history for part in self.parts(whole)]

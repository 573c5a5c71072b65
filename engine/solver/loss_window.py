"""The losses of the last `average_loss` iterations, kept on the device until a display."""

import logging
from collections.abc import Sequence

import numpy as np

from ...backends.ir.expr import equal, is_finite, where
from ...backends.ir.program import Program
from ...backends.ir.tensor import DType, Tensor, positions
from ...layers.core.context import Session

log = logging.getLogger(__name__)


class LossWindow:
    def __init__(self, session: Session, size: int) -> None:
        self._session = session
        session.backend.check_room(4 * size, "average_loss")
        self._ring = Tensor.dense((size,), persistent=True)
        self._place = Tensor.dense((2,), DType.INT, persistent=True)  # slot, iteration
        self._count = 0
        # The first iteration whose loss was not finite, plus 1.
        self._not_finite = Tensor.dense((), DType.INT, persistent=True)
        self._has_warned = False

    def begin(self, iteration: int) -> None:
        self._session.backend.write(self._place, (self._count % self._ring.size, iteration))
        self._count += 1

    def take_back(self) -> None:
        """Undo `begin`. The next iteration would drop any overwritten loss anyway."""
        self._count -= 1

    def record(self, ops: Program, loss: Tensor, fraction: float, is_first: bool) -> None:
        """Add `fraction` times one forward pass's loss to this iteration's loss."""
        ring = self._ring
        total = loss * fraction if is_first else ring + loss * fraction
        ops.assign(ring, where(equal(positions(ring.shape), self._place[0]), total, ring))
        is_news = ~is_finite(loss) & equal(self._not_finite, 0)
        ops.assign(self._not_finite, where(is_news, self._place[1] + 1, self._not_finite))

    def warn_if_not_finite(self) -> None:
        """Warn once of a loss of NaN or infinity. Only such a gradient stops the training."""
        if not self._has_warned and (found := int(self._session.backend.read(self._not_finite))):
            self._has_warned = True
            log.warning(
                "The loss was NaN or infinite at iteration %d. Training goes on for as long as "
                "the gradients are finite, and this warning is not repeated.",
                found - 1,
            )

    def losses(self) -> list[float]:
        """Return the losses, oldest first."""
        ring = np.roll(self._session.backend.read(self._ring), -self._count)
        return list(map(float, ring[max(0, ring.size - self._count) :]))

    def restore(self, losses: Sequence[float]) -> None:
        recent = losses[max(0, len(losses) - self._ring.size) :]
        self._count = len(recent)
        if recent:
            self._session.backend.write(self._ring[: self._count], recent)

    def mean(self) -> float:
        return float(np.mean(self.losses()))

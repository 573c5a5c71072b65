"""The sticky error flag: kernels raise it, updates obey it, and the host reads it when it likes."""

from collections.abc import Callable
from dataclasses import dataclass
from math import inf, nan

from ...backends.backend import Backend
from ...backends.ir.expr import Expr, equal, where
from ...backends.ir.program import Program
from ...backends.ir.tensor import Tensor
from ...errors import CupressoError


@dataclass(frozen=True)
class DeferredError:
    """A message, in the two parts that stand around the offending value."""

    before: str
    after: str
    error: Callable[[str], CupressoError] = CupressoError


class ErrorFlag:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self._complaints: dict[DeferredError, int] = {}
        self._first = Tensor.dense((2,), persistent=True)  # its number from 1, and its value

    @property
    def is_clear(self) -> Expr:
        return equal(self._first[0], 0)

    def watch(self, ops: Program, wrong: Expr, value: Expr, complaint: DeferredError) -> None:
        """If `wrong` holds anywhere and this is the first fault, notes the largest such `value`."""
        number = self._complaints.setdefault(complaint, len(self._complaints) + 1)
        if wrong.shape:
            wrong, value = ops.max(wrong) > 0, ops.max(where(wrong, value, -inf))
        is_first = wrong & self.is_clear
        slots = (self._first[0], number), (self._first[1], value)
        ops.assign_all([(slot, where(is_first, new, slot)) for slot, new in slots])

    def check(self) -> None:
        """Raises the first fault since the last check, if there was one."""
        if not self._complaints:
            return
        number, value = self.backend.read(self._first)
        if number:
            self.backend.write(self._first, 0)
            complaint = list(self._complaints)[int(number) - 1]
            shown = nan if value == -inf else value  # a maximum passes over NaN
            raise complaint.error(f"{complaint.before}{shown:.10g}{complaint.after}")

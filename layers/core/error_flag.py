"""The sticky error flag. Kernels set it, it blocks updates, and the host checks it later."""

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
    """An error message, in the two parts that come before and after the offending value."""

    before: str
    after: str
    error: Callable[[str], CupressoError] = CupressoError


class ErrorFlag:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self._error_numbers: dict[DeferredError, int] = {}
        # the first error's number from 1, and its value
        self._first = Tensor.dense((2,), persistent=True)

    @property
    def is_clear(self) -> Expr:
        return equal(self._first[0], 0)

    def watch(self, ops: Program, wrong: Expr, value: Expr, deferred_error: DeferredError) -> None:
        """Set the flag if it is clear and `wrong` holds anywhere. Keep the largest such `value`."""
        number = self._error_numbers.setdefault(deferred_error, len(self._error_numbers) + 1)
        if wrong.shape:
            wrong, value = ops.max(wrong) > 0, ops.max(where(wrong, value, -inf))
        is_first = wrong & self.is_clear
        slots = (self._first[0], number), (self._first[1], value)
        ops.assign_all([(slot, where(is_first, new, slot)) for slot, new in slots])

    def check(self) -> None:
        """Raise the first error since the last check, if there was one."""
        if not self._error_numbers:
            return
        number, value = self.backend.read(self._first)
        if number:
            self.backend.write(self._first, 0)
            deferred_error = list(self._error_numbers)[int(number) - 1]
            shown = nan if value == -inf else value  # A maximum ignores NaN.
            raise deferred_error.error(f"{deferred_error.before}{shown:.10g}{deferred_error.after}")

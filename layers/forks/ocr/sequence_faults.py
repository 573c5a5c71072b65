"""Errors that a kernel finds in one sequence of a batch, and that name its record."""

from ....backends.ir.expr import Expr, where
from ....backends.ir.program import Program
from ....backends.ir.tensor import DType, Tensor, gather
from ....errors import CupressoError
from ...core.error_flag import DeferredError
from ...core.layer import Layer


class SequenceFaults:
    """Raises the error flag, and notes the pass and the sequence that are to blame.

    The host may read the flag many batches later, and finds the record from those two numbers.
    `labels` names the bottom in which each sequence is one record of a data layer, if there is one.
    """

    def __init__(self, layer: Layer, labels: str | None = None) -> None:
        self._layer = layer
        self._name_record = layer.context.record_namers.get(labels or "")
        self._culprit = Tensor.dense((2,), DType.INT, persistent=True)

    def watch(self, ops: Program, wrong: Expr, value: Expr, before: str, after: str) -> None:
        """Report the first sequence in which `wrong` holds, with its `value` between the texts.

        `wrong` and `value` are (rows, batch).
        """
        context = self._layer.context
        is_wrong = ops.map(wrong)
        sequence = ops.argmax(ops.max(is_wrong, 0), 1)
        notes = (self._culprit[0], context.passes), (self._culprit[1], sequence[0, 0])
        is_clear = context.session.error_flag.is_clear
        ops.assign_all([(slot, where(is_clear, new, slot)) for slot, new in notes])
        context.session.error_flag.watch(
            ops,
            gather(is_wrong, sequence, 1) > 0,
            gather(ops.map(value), sequence, 1),
            DeferredError(before, after, self._error),
        )

    def _error(self, fact: str) -> CupressoError:
        layer = self._layer
        faulty_pass, sequence = map(int, layer.backend.read(self._culprit))
        if self._name_record is None:
            return layer.error(f"sequence {sequence} of the batch: {fact}")
        later_passes = max(int(layer.backend.read(layer.context.passes)) - 1 - faulty_pass, 0)
        return layer.error(f"{self._name_record(later_passes, sequence)}: {fact}")

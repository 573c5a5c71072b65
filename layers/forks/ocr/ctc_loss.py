"""The CTC loss under its three names, which differ in their bottoms and in their blank."""

from collections.abc import Sequence
from typing import ClassVar

from ....backends.ir.expr import Expr, Shape, equal, to_int, where
from ....backends.ir.program import Program
from ....backends.ir.tensor import Tensor
from ....protos.fields import given_fields
from ...core.layer import BackwardContext, Count, Forward, Gradients, exactly
from ...core.registry import register
from ...loss.base import Loss
from . import sequences
from .ctc import Alignments, Task
from .sequence_faults import SequenceFaults
from .sequences import Sequences, pack, row_numbers

_BLOCK = "ctc_loss_param"


class _Ctc(Loss):
    """A subclass reads its bottoms into a `Task`."""

    settings = (_BLOCK,)
    fields: ClassVar[tuple[str, ...]]  # those of the block that it reads
    weighs_gradient: ClassVar[bool] = False  # whether its fork applies loss_weight to the gradient

    def task(self, ops: Program, scores: Tensor, others: Sequence[Tensor]) -> Task:
        raise NotImplementedError

    def setup(self, shapes: Sequence[Shape]) -> None:
        self._param = self.spec.ctc_loss_param
        for name in given_fields(self._param):
            if name in ("blank_label", "blank_index") and name not in self.fields:
                message = f"{self.spec.type} calls its blank {self.fields[0]}, not {name}."
                raise self.error(message, _BLOCK, name)
            if name not in self.fields:
                self.warn(f"{name} has no effect on a {self.spec.type} layer.", _BLOCK, name)
        self._faults = SequenceFaults(self, self.spec.bottom[1] if len(shapes) == 2 else None)
        weight = self.spec.loss_weight[0] if self.spec.loss_weight else 1.0
        self._gradient_scale = 1.0
        if not self.weighs_gradient and weight not in (0, 1):
            message = "as in its fork, loss_weight scales the loss but not its gradient."
            self.warn(message, "loss_weight")
            self._gradient_scale = 1 / weight

    def forward(self, ops: Program, bottoms: Sequence[Tensor]) -> Forward[Alignments]:
        scores = sequences.read_scores(self, ops, bottoms[0])
        task = self.task(ops, scores, bottoms[1:])
        needed = ops.map(task.steps_needed(ops))
        self._faults.watch(
            ops,
            (needed > 0) & (needed + task.first_step > task.end_steps),
            needed,
            "the labels are too long for CTC. They need ",
            " steps, with a blank between equal neighbours, but their sequence of scores is "
            f"shorter (the bottom has {scores.shape[0]} steps). Give the net more steps, with "
            "wider images or less pooling, or leave this record out.",
        )
        alignments = Alignments(ops, task)
        return Forward([-ops.sum(alignments.log_likelihoods) / scores.shape[1]], alignments)

    def backward(self, ops: Program, context: BackwardContext[Alignments]) -> Gradients:
        # No fork divides the gradient by the batch size, and their learning rates count on that.
        gradient = context.saved.gradient(ops) * (context.gradients[0] * self._gradient_scale)
        return [ops.reshape(gradient, context.bottoms[0].shape)]

    def _blank(self, scores: Tensor, given: int) -> int:
        return sequences.blank_class(self, given, scores.shape[2], _BLOCK, self.fields[0])

    def _padded_labels(self, ops: Program, scores: Tensor, given: Tensor, blank: int) -> Sequences:
        """Read a row of labels for each sequence, in which a blank anywhere is padding."""
        _, batch, classes = scores.shape
        labels = sequences.read_label_rows(self, ops, given, batch)
        self._faults.watch(
            ops,
            ~((labels >= 0) & (labels < classes)),
            labels,
            "label ",
            f" is out of range for {classes} classes. Labels run from 0 to {classes - 1}, "
            f"and the blank, {blank}, pads a short sequence.",
        )
        return pack(ops, to_int(labels), ~equal(to_int(labels), blank))

    def _check_columns(
        self, ops: Program, labels: Tensor, is_label: Expr, allowed: range, blank: int
    ) -> None:
        """Check labels that come in columns, where the blank is not used for padding."""
        is_allowed = (labels >= allowed.start) & (labels < allowed.stop) & ~equal(labels, blank)
        exception = f", except for the blank, {blank}" if blank in allowed else ""
        self._faults.watch(
            ops,
            is_label & ~is_allowed,
            labels,
            "label ",
            f" is out of range. Labels run from 0 to {allowed.stop - 1}{exception}.",
        )

    def _indicated(
        self, ops: Program, scores: Tensor, others: Sequence[Tensor], blank: int, shift: int = 0
    ) -> tuple[Sequences, Expr]:
        """Read indicators and label columns. Return the labels plus `shift`, and the steps."""
        _, batch, classes = scores.shape
        steps = sequences.read_indicators(self, ops, others[0], scores)
        labels = sequences.read_columns(self, ops, others[1], batch, "labels")
        is_label = sequences.before_negative(ops, labels)
        self._check_columns(ops, labels, is_label, range(classes - shift), blank - shift)
        if "preprocess_collapse_repeated" in self.fields and (
            self._param.preprocess_collapse_repeated
        ):
            is_label &= ~sequences.repeats_previous(labels)
        packed = pack(ops, to_int(labels + 0.5) + shift, is_label)
        # A stream that holds no sequence has no labels, and indicators of 0.
        return packed, ops.map(where(equal(packed.lengths, 0) & (steps <= 1), 0, steps))


@register("CtcLoss")
class CtcLoss(_Ctc):
    """The CTC loss of crnn.caffe and warpctc-caffe.

    Bottoms are scores (T, N, C), before any softmax, and labels (N, L). `blank_label` is the class
    that stands for no label, and pads short sequences. Only the first `time_step` steps count.

    The top is the mean over the batch of -log p(labels). As in the forks, the gradient is that of
    the sum, which is N times as large. Labels that cannot fit into the steps are an error.
    """

    fields = ("blank_label", "alphabet_size", "time_step")
    weighs_gradient = True

    def task(self, ops: Program, scores: Tensor, others: Sequence[Tensor]) -> Task:
        param, (steps, _, classes) = self._param, scores.shape
        if param.alphabet_size not in (0, classes):
            message = f"alphabet_size is {param.alphabet_size}, but the scores have {classes}"
            raise self.error(f"{message} classes. It counts the blank.", _BLOCK, "alphabet_size")
        if param.time_step > steps:
            message = f"time_step is {param.time_step}, but the scores have only {steps} steps."
            raise self.error(message, _BLOCK, "time_step")
        blank = self._blank(scores, param.blank_label)
        labels = self._padded_labels(ops, scores, others[0], blank)
        return Task(scores, labels, blank, param.time_step or steps)


@register("WarpCTCLoss")
class WarpCTCLoss(_Ctc):
    """The CTC loss of caffe_ocr, in which `blank_index` is 0 by default.

    The first bottom is scores (T, N, C), before any softmax. The others are one of:

    - Labels (N, L), padded with the blank.
    - Sequence indicators and labels, as for CTCLoss. Unless `blank_index` names a class, the blank
      is class 0 and label k is class k + 1.
    - The steps of each sequence (N), the number of its labels (N), and labels (L, N).

    The top and the gradient are those of CtcLoss, but `loss_weight` does not scale the gradient.
    """

    bottom_count = Count(2, 4)
    fields = ("blank_index",)

    def task(self, ops: Program, scores: Tensor, others: Sequence[Tensor]) -> Task:
        param, (steps, batch, classes) = self._param, scores.shape
        blank = self._blank(scores, param.blank_index)
        if len(others) == 1:
            return Task(scores, self._padded_labels(ops, scores, others[0], blank), blank, steps)
        if len(others) == 2:
            is_named = param.HasField("blank_index") and param.blank_index >= 0
            blank, shift = (blank, 0) if is_named else (0, 1)
            indicated, end_steps = self._indicated(ops, scores, others, blank, shift)
            return Task(scores, indicated, blank, end_steps)
        end_steps, counts = (sequences.read_lengths(self, ops, x, batch) for x in others[:2])
        labels = sequences.read_columns(self, ops, others[2], batch, "labels")
        for lengths, most, what in (end_steps, steps, "steps"), (counts, labels.shape[0], "labels"):
            fact = f" {what}, but there is room for 0 to {most}."
            self._faults.watch(ops, (lengths < 0) | (lengths > most), lengths, "it has ", fact)
        is_label = row_numbers(labels) < counts
        self._check_columns(ops, labels, is_label, range(classes), blank)
        return Task(scores, pack(ops, to_int(labels), is_label), blank, end_steps)


@register("CTCLoss")
class CTCLoss(_Ctc):
    """The CTC loss of ChWick/caffe, in which `blank_index` is the last class by default.

    Bottoms are scores (T, N, C), before any softmax, sequence indicators (T, N) and labels (L, N).
    A sequence ends before the first indicator of 0 after its first step, and its labels before the
    first negative one. The first `output_delay` steps are left out.

    `preprocess_collapse_repeated` merges equal neighbours among the labels. With
    `ctc_merge_repeated: false`, a label lasts for one step only.

    The top and the gradient are those of CtcLoss, but `loss_weight` does not scale the gradient.
    """

    bottom_count = exactly(3)
    fields = ("blank_index", "output_delay", "preprocess_collapse_repeated", "ctc_merge_repeated")

    def task(self, ops: Program, scores: Tensor, others: Sequence[Tensor]) -> Task:
        param = self._param
        if param.output_delay >= scores.shape[0]:
            message = f"output_delay leaves none of the {scores.shape[0]} steps."
            raise self.error(message, _BLOCK, "output_delay")
        blank = self._blank(scores, param.blank_index if param.HasField("blank_index") else -1)
        labels, end_steps = self._indicated(ops, scores, others, blank)
        return Task(scores, labels, blank, end_steps, param.output_delay, param.ctc_merge_repeated)

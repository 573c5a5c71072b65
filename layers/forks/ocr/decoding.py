"""Greedy decoding of CTC's scores, and the layers that compare its result with labels."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ....backends.ir.expr import Expr, Operand, Shape, equal, maximum, to_int, where
from ....backends.ir.program import Program
from ....backends.ir.tensor import Tensor
from ...core.layer import Count, Layer, exactly
from ...core.registry import register
from . import sequences
from .sequences import Sequences, pack, row_numbers


def decode(
    ops: Program, scores: Tensor, blank: int, end_steps: Operand, merges_repeats: bool = True
) -> Sequences:
    """Return the best class at each step, without repeats and blanks."""
    best = ops.argmax(scores, 2)[:, :, 0]
    is_kept = ~equal(best, blank) & (row_numbers(best) < end_steps)
    if merges_repeats:
        is_kept &= ~sequences.repeats_previous(best)
    return pack(ops, best, is_kept)


def error_rates(ops: Program, scores: Tensor, decoded: Sequences, labels: Sequences) -> Tensor:
    """Return each sequence's edit distance over the longer of the two lengths, as (1, batch).

    It is 1 where a score is NaN, so that a diverged net is never counted right.
    """
    (distances,) = ops.host(_edit_distances, [*decoded, *labels], [labels.lengths.shape])
    longer = maximum(maximum(decoded.lengths, labels.lengths), 1)
    has_nan = ops.max(~equal(scores, scores), (0, 2))[:, :, 0] > 0
    return ops.map(where(has_nan, 1, distances / longer))


def _edit_distances(
    first: NDArray[Any],
    first_lengths: NDArray[Any],
    second: NDArray[Any],
    second_lengths: NDArray[Any],
) -> list[NDArray[Any]]:
    """Compute Levenshtein's distance between the columns of two `Sequences`, all at once."""
    prefixes = np.arange(len(first) + 1)[:, None]
    row = np.broadcast_to(prefixes, (len(prefixes), first.shape[1]))
    for number, classes in enumerate(second[: int(second_lengths.max())]):
        costs = row + 1
        costs[1:] = np.minimum(costs[1:], row[:-1] + (first != classes))
        # A run of deletions adds 1 for each class that it passes.
        costs = np.minimum.accumulate(costs - prefixes) + prefixes
        row = np.where(number < second_lengths, costs, row)
    return [np.take_along_axis(row, first_lengths.astype(np.intp), 0)]


def _padded_labels(layer: Layer, ops: Program, given: Tensor, batch: int, blank: int) -> Sequences:
    labels = sequences.read_label_rows(layer, ops, given, batch)
    is_label = sequences.before_negative(ops, labels) & ~equal(to_int(labels), blank)
    return pack(ops, to_int(labels), is_label)


def _mean(ops: Program, values: Expr) -> Expr:
    return ops.sum(values) / values.shape[1]


@register("CTCGreedyDecoder")
class CTCGreedyDecoder(Layer):
    """Takes the best class of scores (T, N, C) at each step, merges repeats and drops blanks.

    As in caffe_ocr, where `blank_index` is 0 by default:

    - With no other bottom, the top is the sequences (N, T, 1, 1), each followed by -1s.
    - With labels (N, L), the top (1, 2, 1, 1) holds 1 minus the mean edit distance, each divided by
      the longer of the two lengths, and then the share of sequences that are entirely right.

    As in ChWick/caffe, where the blank is the last class by default, the second bottom may instead
    be sequence indicators (T, N), and a third labels (L, N), as for CTCLoss. The first top is then
    the sequences (T, N, 1, 1). With labels, the last of two or three tops is the first of the two
    accuracies above. Any other is minus the sum of each sequence's best scores (N, 1, 1, 1).
    """

    bottom_count = top_count = Count(1, 3)
    settings = ("ctc_decoder_param",)

    def setup(self, shapes: Sequence[Shape]) -> None:
        bottoms, tops = len(shapes), len(self.spec.top)
        if tops > bottoms:
            raise self.error(f"with {bottoms} bottom(s), it cannot have {tops} tops.")
        self.has_indicators = bottoms == 3 or tops == 2
        if bottoms == 2 and tops == 1 and shapes[1][:2] == shapes[0][:2]:
            self.has_indicators = shapes[1][:1] != shapes[0][1:2]
            if not self.has_indicators:
                self.warn(
                    "the second bottom is read as labels, though it has the shape of sequence "
                    "indicators too. If it holds those, give the layer a second top."
                )

    def blank(self, classes: int) -> int:
        param = self.spec.ctc_decoder_param
        is_last = self.has_indicators and not param.HasField("blank_index")
        given = -1 if is_last else param.blank_index
        return sequences.blank_class(self, given, classes, "ctc_decoder_param", "blank_index")

    def forward(self, ops: Program, bottoms: Sequence[Tensor]) -> Sequence[Expr]:
        scores = sequences.read_scores(self, ops, bottoms[0])
        steps, batch, classes = scores.shape
        blank, merges = self.blank(classes), self.spec.ctc_decoder_param.ctc_merge_repeated
        if self.has_indicators:
            end_steps = sequences.read_indicators(self, ops, bottoms[1], scores)
            decoded = decode(ops, scores, blank, end_steps, merges)
            reports = self._reports(ops, scores, end_steps, decoded, bottoms[2:])
            return [decoded.classes[:, :, None, None], *reports]
        decoded = decode(ops, scores, blank, steps, merges)
        if len(bottoms) == 1:
            return [decoded.classes.transpose()[:, :, None, None]]
        labels = _padded_labels(self, ops, bottoms[1], batch, blank)
        rates = error_rates(ops, scores, decoded, labels)
        accuracies = Tensor.dense((1, 2, 1, 1))
        ops.assign(accuracies[0, 0, 0, 0], 1 - _mean(ops, rates))
        ops.assign(accuracies[0, 1, 0, 0], _mean(ops, equal(rates, 0)))
        return [accuracies]

    def _reports(
        self,
        ops: Program,
        scores: Tensor,
        end_steps: Tensor,
        decoded: Sequences,
        given: Sequence[Tensor],
    ) -> list[Expr]:
        """Return the tops that follow the sequences, where there are indicators."""
        batch, count = scores.shape[1], len(self.spec.top) - 1
        best = ops.max(scores, 2)[:, :, 0]
        costs = -ops.sum(where(row_numbers(best) < end_steps, best, 0), 0)
        reports: list[Expr] = [ops.reshape(costs, (batch, 1, 1, 1))]
        if given:
            columns = sequences.read_columns(self, ops, given[0], batch, "labels")
            labels = pack(ops, to_int(columns + 0.5), sequences.before_negative(ops, columns))
            accuracy = 1 - _mean(ops, error_rates(ops, scores, decoded, labels))
            reports.append(ops.reshape(accuracy, (1, 1, 1, 1)))
        return reports[len(reports) - count :]


@register("LabelsequenceAccuracy")
class LabelsequenceAccuracy(Layer):
    """The share of sequences that greedy CTC decoding gets entirely right, as in crnn.caffe.

    Bottoms are scores (N, T, C), with the batch first, and labels (N, L) padded with `blank_label`.
    """

    bottom_count = exactly(2)
    settings = ("labelsequence_accuracy_param",)

    def forward(self, ops: Program, bottoms: Sequence[Tensor]) -> Sequence[Expr]:
        scores = sequences.read_scores(self, ops, bottoms[0]).transpose(1, 0, 2)
        steps, batch, classes = scores.shape
        given = self.spec.labelsequence_accuracy_param.blank_label
        blank = sequences.blank_class(self, given, classes, *self.settings, "blank_label")
        labels = _padded_labels(self, ops, bottoms[1], batch, blank)
        rates = error_rates(ops, scores, decode(ops, scores, blank, steps), labels)
        return [_mean(ops, equal(rates, 0))]

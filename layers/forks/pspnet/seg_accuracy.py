from collections.abc import Sequence

from ....backends.ir.expr import Expr, Shape, equal, maximum, to_int, where
from ....backends.ir.program import Program
from ....backends.ir.tensor import Tensor
from ...core.blob import Blob
from ...core.layer import Layer, exactly
from ...core.registry import register
from ...loss.labels import Labels, read_labels


@register("SegAccuracy")
class SegAccuracy(Layer):
    """Pixel accuracy, mean recall and mean intersection over union, in a top of (1, 1, 1, 3).

    A class with no labelled pixel is left out of the recall. If no pixel is predicted to have it
    either, its intersection over union is 1. With `reset: false` the counts add up over all passes.
    """

    bottom_count = exactly(2)
    settings = ("seg_accuracy_param",)

    def setup(self, shapes: Sequence[Shape]) -> None:
        self._classes = shapes[0][self.axis(1, shapes[0])]
        if not self.spec.seg_accuracy_param.reset:
            self.state = [Blob((self._classes,)) for _ in range(3)]

    def forward(self, ops: Program, bottoms: Sequence[Tensor]) -> Sequence[Expr]:
        scores, given = bottoms
        if scores.shape[1:2] != (self._classes,):
            raise self.error(f"it was set up for {self._classes} classes, not for {scores.shape}.")
        counts = self._counts(ops, scores, self._labels(ops, scores, given))
        if self.state:
            ops.assign_all([(x.data, x.data + n) for x, n in zip(self.state, counts, strict=True)])
            counts = [blob.data for blob in self.state]
        hits, labelled, predicted = counts
        union = labelled + predicted - hits
        results = [
            ops.sum(hits) / maximum(ops.sum(labelled), 1),
            ops.sum(hits / maximum(labelled, 1)) / maximum(ops.sum(labelled > 0), 1),
            ops.sum(where(union > 0, hits / maximum(union, 1), 1)) / self._classes,
        ]
        top = ops.empty((1, 1, 1, len(results)))
        ops.assign_all([(top[0, 0, 0, n], result) for n, result in enumerate(results)])
        return [top]

    def _labels(self, ops: Program, scores: Tensor, given: Tensor) -> Labels:
        ignored = self.spec.seg_accuracy_param.ignore_label
        for label in ignored[1:]:
            given = ops.map(where(equal(to_int(given), label), ignored[0], given))
        return read_labels(self, ops, (scores, given), 1, ignored[0] if ignored else None)

    def _counts(self, ops: Program, scores: Tensor, labels: Labels) -> list[Tensor]:
        """For each class, the pixels that are right, that have its label, and that predict it."""
        winner = self._classes - 1 - ops.argmax(scores[:, ::-1], 1)  # The last class wins a tie.
        is_a_number = ops.sum(~equal(scores, scores), 1) < 1
        predicted = Labels(winner, labels.counted, scores.shape, 1).one_hot & is_a_number
        pixels = (0, *range(2, scores.rank))
        return [
            ops.reshape(ops.sum(each & labels.counted, pixels), (self._classes,))
            for each in (labels.one_hot & predicted, labels.one_hot, predicted)
        ]

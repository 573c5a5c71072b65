from collections.abc import Sequence

from ...backends.ir.expr import Expr, equal, maximum
from ...backends.ir.program import Program
from ...backends.ir.tensor import Tensor
from ..core.layer import Count, Layer, exactly
from ..core.registry import register
from .labels import ignore_label, read_labels


@register("Accuracy")
class Accuracy(Layer):
    """The fraction of labels among the `top_k` scores. A second top gets it for each class.

    A tie counts against the true class, and so does NaN.
    """

    bottom_count = exactly(2)
    top_count = Count(1, 2)
    settings = ("accuracy_param",)

    def forward(self, ops: Program, bottoms: Sequence[Tensor]) -> Sequence[Expr]:
        (scores, given), param = bottoms, self.spec.accuracy_param
        classes = scores.shape[self.axis(param.axis, scores.shape)]
        has_void = param.HasField("void_label") and not 0 <= param.void_label < classes
        if has_void and param.HasField("ignore_label"):
            raise self.error("give either void_label or ignore_label.", "accuracy_param")
        skipped = param.void_label if has_void else ignore_label(param)
        labels = read_labels(self, ops, (scores, given), param.axis, skipped)
        if param.top_k > classes:
            message = f"top_k is {param.top_k}, but there are only {classes} classes."
            raise self.error(message, "accuracy_param", "top_k")

        score = ops.map(labels.pick(scores))
        rank = ops.sum(~(scores < score), labels.axis)
        correct = labels.counted & (rank <= param.top_k) & equal(score, score)
        overall = ops.sum(correct) / maximum(given.size if has_void else ops.sum(labels.counted), 1)

        others = [axis for axis in range(scores.rank) if axis != labels.axis]
        hits, cases = (ops.sum(labels.one_hot & mask, others) for mask in (correct, labels.counted))
        return [overall, ops.reshape(hits / maximum(cases, 1), (classes,))][: len(self.spec.top)]

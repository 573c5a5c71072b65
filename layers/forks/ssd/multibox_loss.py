from collections.abc import Sequence
from functools import partial
from math import inf
from typing import NamedTuple

from ....backends.ir.expr import Expr, Shape, equal, maximum, to_int, where
from ....backends.ir.program import Program
from ....backends.ir.tensor import Tensor
from ...activation.sigmoid import sigmoid
from ...common.softmax import softmax
from ...core.layer import BackwardContext, Forward, Gradients, Layer, exactly
from ...core.registry import register
from ...detection.boxes import Array
from ...detection.detection_output import count_priors
from ...loss.labels import Labels, normaliser, normalization_mode
from ...loss.sigmoid_cross_entropy_loss import sigmoid_cross_entropy
from ...loss.smooth_l1_loss import smooth_l1
from ...loss.softmax_loss import cross_entropy
from . import matching
from .ground_truth import GroundTruth, check_labels, check_shape

_BLOCK = "multibox_loss_param"


class _Term(NamedTuple):
    """A loss for each prior, and its slope along each of the prior's predictions."""

    losses: Tensor
    slopes: Expr


class _Saved(NamedTuple):
    offset_slopes: Expr
    score_slopes: Expr
    divisor: Expr | int


@register("MultiBoxLoss")
class MultiBoxLoss(Layer):
    """The SSD fork's loss, from offsets, class scores, prior boxes and the true boxes.

    Each true box is matched to its best prior and, with `PER_PREDICTION`, to all that it overlaps
    by `overlap_threshold`. The loss is `loc_weight` times the error of the matches' offsets, plus
    the error of the scores of the matches and the mined negatives, divided by the number of
    matches. `MAX_NEGATIVE` mines the `neg_pos_ratio` hardest negatives for each match in an image.
    `HARD_EXAMPLE` keeps the `sample_size` hardest priors of an image, matched or not.

    As in the fork, a term whose `propagate_down` is false is left out of the loss, and with
    `encode_variance_in_target` the gradient of the offsets is multiplied by the variances.
    """

    bottom_count = exactly(4)
    settings = (_BLOCK, "loss_param")
    is_loss = True

    def setup(self, shapes: Sequence[Shape]) -> None:
        self._param = param = self.spec.multibox_loss_param
        if not self.spec.propagate_down:
            self.spec.propagate_down[:] = [True, True, False, False]
        if param.num_classes == 0:
            raise self.error(f"set num_classes in {_BLOCK}.", _BLOCK)
        if param.background_label_id >= param.num_classes:
            raise self.error("background_label_id must be below num_classes.", _BLOCK)
        if param.map_object_to_agnostic and not (
            (param.num_classes, param.background_label_id) == (2, 0) and param.share_location
        ):
            raise self.error(
                "map_object_to_agnostic needs num_classes: 2, background_label_id: 0 and "
                "share_location: true.",
                _BLOCK,
            )
        if self.spec.loss_param.HasField("ignore_label"):
            self.warn("ignore_label has no effect, as in SSD.", "loss_param", "ignore_label")
        self._check_mining()

    def forward(self, ops: Program, bottoms: Sequence[Tensor]) -> Forward[_Saved]:
        param, shapes = self._param, [bottom.shape for bottom in bottoms]
        images, count = shapes[0][:1], count_priors(self, shapes, param, needs_variances=True)
        check_shape(self, shapes[3])
        shape = (*images, count, 1 if param.share_location else param.num_classes)
        offsets = ops.reshape(bottoms[0], (*shape, 4))
        scores = ops.reshape(bottoms[1], (*images, count, param.num_classes))
        priors = ops.reshape(bottoms[2][0], (2, count, 4))

        # Only the host sees the true boxes, so no kernel depends on their number.
        classes, is_matched, targets = ops.host(
            partial(self._assign_targets, shape),
            [bottoms[3], priors, *([offsets] if matching.needs_offsets(param) else [])],
            [shape[:2], shape, (*shape, 4)],
        )
        location = self._location_term(ops, offsets - targets, is_matched, priors[1])
        confidence = self._confidence_term(ops, scores, classes[:, :, None], is_matched)

        counted: Expr = equal(classes, classes)
        if param.mining_type != param.NONE:
            hardness: Expr = confidence.losses
            if param.mining_type == param.HARD_EXAMPLE:
                hardness = hardness + location.losses
            boxes = [priors] if param.use_prior_for_nms else [priors, offsets]
            inputs = [classes, hardness, *(boxes if matching.suppresses(param) else [])]
            (counted,) = ops.host(partial(matching.mine, param), inputs, [shape[:2]])
        weights = ops.map(counted)

        has_location, has_confidence = self.spec.propagate_down[:2]
        losses = location.losses * (param.loc_weight * has_location)
        losses = losses + confidence.losses * float(has_confidence)
        divisor = self._divisor(ops, is_matched, weights)
        saved = _Saved(
            location.slopes * weights[:, :, None, None] * param.loc_weight,
            where(weights[:, :, None] > 0, confidence.slopes, 0),
            divisor,
        )
        # The product keeps a NaN score visible, which mining passes over.
        return Forward([ops.sum(losses * weights) / divisor], saved)

    def backward(self, ops: Program, context: BackwardContext[_Saved]) -> Gradients:
        *slopes, divisor = context.saved
        scale = context.gradients[0] / divisor
        return [
            ops.reshape(slope * scale, bottom.shape)
            for slope, bottom in zip(slopes, context.bottoms, strict=False)
        ]

    def _check_mining(self) -> None:
        param = self._param
        if param.HasField("do_neg_mining"):
            if not (param.do_neg_mining or param.HasField("mining_type")):
                param.mining_type = param.NONE
            if param.do_neg_mining != (param.mining_type != param.NONE):
                raise self.error("do_neg_mining contradicts mining_type. Remove it.", _BLOCK)
        if param.mining_type != param.NONE and not param.share_location:
            raise self.error("share_location: false needs mining_type: NONE.", _BLOCK)
        if param.mining_type == param.HARD_EXAMPLE and param.sample_size < 1:
            raise self.error("sample_size must be at least 1.", _BLOCK, "sample_size")
        if not param.neg_pos_ratio >= 0:
            raise self.error("neg_pos_ratio must be at least 0.", _BLOCK, "neg_pos_ratio")

    def _assign_targets(
        self, shape: Shape, labels: Array, priors: Array, offsets: Array | None = None
    ) -> Sequence[Array]:
        param, truth = self._param, GroundTruth.from_blob(labels)
        classes = inf if param.map_object_to_agnostic else param.num_classes
        check_labels(self, truth, classes, param.background_label_id)
        if not param.use_difficult_gt:
            truth = truth.where(~truth.is_difficult)
        return matching.assign_targets(param, shape, truth, priors, offsets)

    def _location_term(
        self, ops: Program, errors: Expr, is_matched: Tensor, variances: Tensor
    ) -> _Term:
        if self._param.encode_variance_in_target:
            errors = errors / variances[:, None]
        errors = where(is_matched[:, :, :, None] > 0, errors, 0)
        if self._param.loc_loss_type == self._param.L2:
            losses, slopes = errors * errors / 2, errors
        else:
            losses, slopes = smooth_l1(errors, 1.0)
        return _Term(ops.sum(losses, (2, 3))[:, :, 0, 0], slopes)

    def _confidence_term(
        self, ops: Program, scores: Tensor, classes: Tensor, is_matched: Tensor
    ) -> _Term:
        param = self._param
        index = to_int(where(classes >= 0, classes, param.background_label_id))
        labels = Labels(index, equal(index, index), scores.shape, axis=2)
        targets = labels.one_hot
        if param.conf_loss_type == param.SOFTMAX:
            probabilities = softmax(ops, scores, 2)
            losses = ops.map(cross_entropy(labels, probabilities))
            return _Term(losses[:, :, 0], probabilities - targets)
        if param.mining_type == param.NONE:
            # The fork then has no target for the background, and one for each class that matches.
            targets = targets & (classes >= 0) if param.share_location else is_matched > 0
        losses = ops.sum(sigmoid_cross_entropy(scores, targets), 2)
        return _Term(losses[:, :, 0], sigmoid(scores) - targets)

    def _divisor(self, ops: Program, is_matched: Tensor, weights: Tensor) -> Expr | int:
        param = self.spec.loss_param
        if normalization_mode(param, param.VALID) == param.VALID:
            return maximum(ops.sum(is_matched * weights[:, :, None]), 1)
        return normaliser(ops, param, weights, weights.shape[0], param.VALID)

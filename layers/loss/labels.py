"""Class labels, as the losses and Accuracy read them."""

from dataclasses import dataclass
from math import prod
from typing import TypeAlias

from ...backends.ir.expr import Expr, Shape, as_expr, equal, maximum, to_int
from ...backends.ir.program import Program
from ...backends.ir.tensor import Tensor, gather, positions_along
from ...protos import caffe_pb2 as pb
from ..core.error_flag import DeferredError
from ..core.layer import Layer

NormalizationMode: TypeAlias = "pb.LossParameter.NormalizationMode.ValueType"


@dataclass(frozen=True)
class Labels:
    """A label for each position of the scores, with size 1 on the class axis."""

    index: Expr
    counted: Expr  # not equal to ignore_label
    scores_shape: Shape
    axis: int

    def pick(self, scores: Tensor) -> Expr:
        return gather(scores, self.index, self.axis)

    @property
    def one_hot(self) -> Expr:
        return equal(positions_along(self.scores_shape, self.axis), self.index)


def read_labels(
    layer: Layer, ops: Program, bottoms: tuple[Tensor, Tensor], axis: int, ignored: int | None
) -> Labels:
    """Read the labels from `bottoms`, (scores, labels). An invalid one sets the error flag."""
    scores, given = bottoms
    axis = layer.axis(axis, scores.shape)
    classes, shape = scores.shape[axis], (*scores.shape[:axis], 1, *scores.shape[axis + 1 :])
    if given.size != prod(shape) or classes == 0:
        raise layer.error(
            f"scores of shape {scores.shape} need {prod(shape)} labels, one for each prediction, "
            f"but the labels have shape {given.shape}."
        )
    values = ops.reshape(given, shape)
    index = to_int(values)
    counted = equal(index, index) if ignored is None else ~equal(index, ignored)
    deferred_error = DeferredError(
        layer.about("label "),
        f" is out of range for {classes} classes. Labels run from 0 to {classes - 1}; "
        "raise num_output, or set ignore_label to skip one.",
    )
    layer.context.session.error_flag.watch(
        ops, counted & ((index < 0) | (index >= classes)), values, deferred_error
    )
    return Labels(index, counted, scores.shape, axis)


def ignore_label(param: pb.LossParameter | pb.AccuracyParameter) -> int | None:
    return param.ignore_label if param.HasField("ignore_label") else None


def normalization_mode(param: pb.LossParameter, default: NormalizationMode) -> NormalizationMode:
    """Return `normalization`, or what the older `normalize` means, or else `default`."""
    if param.HasField("normalization"):
        return param.normalization
    if param.HasField("normalize"):
        return param.VALID if param.normalize else param.BATCH_SIZE
    return default


def normaliser(
    ops: Program,
    param: pb.LossParameter,
    counted: Expr,
    batch: int,
    default: NormalizationMode,
) -> Expr | int:
    """Return the divisor of a loss's sum, which is at least 1."""
    mode = normalization_mode(param, default)
    if mode == param.PRE_FIXED:
        return as_expr(max(1.0, param.pre_fixed_normalizer))
    if mode == param.VALID and param.HasField("ignore_label"):
        return maximum(ops.sum(counted), 1)
    return max(1, {param.BATCH_SIZE: batch, param.NONE: 1}.get(mode, prod(counted.shape)))

"""OpenCV reads a setting by its name alone, whichever block it stands in."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, TypeVar

from ....protos import caffe_pb2 as pb
from ....protos.foreign import fields_of
from ...core.layer import Layer

T = TypeVar("T", bool, int, float, str)

_KINDS = {bool: "true or false", int: "an integer", float: "a number", str: "a word"}

_WINDOW = "kernel_d pad_mode pad_t pad_l pad_b pad_r"
_LACKING = {
    "BatchNorm": "has_weight has_bias",
    "Concat": "padding",
    "Convolution": _WINDOW,
    "Deconvolution": f"{_WINDOW} adj adj_h adj_w",
    "DetectionOutput": "loc_pred_transposed group_by_classes",
    "Eltwise": "output_channels_mode",
    "InnerProduct": "is_matmul transA transB",
    "LRN": "bias norm_by_size",
    "Normalize": "p start_axis end_axis",
    "Pooling": f"{_WINDOW} ave_pool_padded_area global_pooling_h global_pooling_w",
    "ReLU6": "min_value max_value",
    "Slice": "begin end size steps num_split",
    "Softmax": "log_softmax",
}
"""Settings that OpenCV has for other frameworks' models, and also obeys in a prototxt."""


def refuse_lacking_settings(layer: Layer) -> None:
    """To skip one of these would give another result than OpenCV's."""
    if layer.spec.unknown_fields:
        given = flat_fields(pb.LayerParameter(unknown_fields=layer.spec.unknown_fields))
        for name in given.keys() & _LACKING.get(layer.spec.type, "").split():
            raise layer.error(f'"{name}" is a setting of OpenCV\'s own, which Cupresso lacks.')


def flat_fields(spec: pb.LayerParameter) -> dict[str, Any]:
    """Return the settings of all of a layer's blocks, in one dictionary."""
    return dict(_leaves(fields_of(spec)))


def _leaves(fields: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in fields.items():
        blocks = [x for x in (value if isinstance(value, list) else [value]) if isinstance(x, dict)]
        for block in blocks:
            yield from _leaves(block)
        if not blocks:
            yield name, value


class OpenCVLayer(Layer):
    """A layer that has no block in the schema, and no backward pass."""

    settings = tuple(field.name for field in pb.LayerParameter.DESCRIPTOR.fields)

    @cached_property
    def fields(self) -> dict[str, Any]:
        return flat_fields(self.spec)

    def setting(self, name: str, default: T) -> T:
        """Return a setting, which must have the type of its default."""
        value, kind = self.fields.get(name, default), type(default)
        if isinstance(value, list) or isinstance(value, str) != (kind is str):
            raise self.error(f'"{name}" takes {_KINDS[kind]}, got {value}.')
        return kind(value)

    def count(self, name: str, default: int = 0) -> int:
        """Return a setting that must be a whole number above 0."""
        if (value := self.setting(name, default)) < 1:
            raise self.error(f'set "{name}" to an integer above 0.')
        return value

    def check_images(self, *shapes: tuple[int, ...]) -> None:
        if any(len(shape) != 4 for shape in shapes):
            raise self.error(f"it takes images with 4 axes, not {list(shapes)}.")

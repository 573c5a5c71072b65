"""Short descriptions of layers, for tables and drawings."""

from typing import TYPE_CHECKING

from ...protos import caffe_pb2 as pb

if TYPE_CHECKING:
    from ...engine.analysis.summary import LayerSummary


def printable(text: str) -> str:
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def shapes_of(layer: "LayerSummary") -> str:
    if layer.node is None:
        return "?"
    shapes = ["x".join(map(str, top.shape)) or "scalar" for top in layer.node.tops]
    return ", ".join([*shapes[:4], "..."] if len(shapes) > 4 else shapes)


def pooling_method(layer: pb.LayerParameter) -> str:
    return pb.PoolingParameter.PoolMethod.Name(layer.pooling_param.pool)


def window_labels(layer: pb.LayerParameter) -> list[str]:
    """Describe the kernel size, stride and padding of a pooling or a convolution."""
    is_pooling = layer.type == "Pooling"
    if is_pooling and layer.pooling_param.global_pooling:
        return ["global"]
    settings = layer.pooling_param if is_pooling else layer.convolution_param
    parts = []
    for field, default in (("kernel_size", 1), ("stride", 1), ("pad", 0)):
        given, stem = getattr(settings, field), field.removesuffix("_size")
        sizes = [getattr(settings, f"{stem}_{axis}") for axis in "hw"]
        if not any(sizes):
            sizes = [given] if isinstance(given, int) else list(given) or [default]
        text = "x".join(map(str, sizes if len(set(sizes)) > 1 else sizes[:1]))
        parts.append(f"{field.replace('_', ' ')}: {text}")
    return parts

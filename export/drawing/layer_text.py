"""Layers in a few words, for tables and drawings."""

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
    return ", ".join(shapes[:4]) + ", ..." * (len(shapes) > 4)


def window_of(settings: pb.ConvolutionParameter | pb.PoolingParameter) -> list[str]:
    parts = []
    for field, default in (("kernel_size", 1), ("stride", 1), ("pad", 0)):
        given, stem = getattr(settings, field), field.removesuffix("_size")
        sizes = [getattr(settings, f"{stem}_{axis}") for axis in "hw"]
        if not any(sizes):
            sizes = [given] if isinstance(given, int) else list(given) or [default]
        text = "x".join(map(str, sizes if len(set(sizes)) > 1 else sizes[:1]))
        parts.append(f"{field.replace('_', ' ')}: {text}")
    return parts

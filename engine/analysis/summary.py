"""Computes each layer's shapes and costs without data, weights or any of the user's code."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

from ...backends.costs import flops
from ...backends.ir.expr import Shape
from ...backends.ir.program import Program
from ...backends.ir.tensor import Tensor
from ...backends.reference import ReferenceBackend
from ...layers.common.python import Python
from ...layers.core.context import Session
from ...layers.core.host import HostLayer
from ...layers.data.label_maps import LabelMapStream
from ...layers.data.stream import Stream
from ...protos import caffe_pb2 as pb
from ...protos.prototxt import Parsed
from ..log import quiet
from ..net.builder import check_types, layer_class
from ..net.graph import Node
from ..net.layer_selection import Declaration, select_layers
from ..net.net import Net

log = logging.getLogger(__name__)

_USUAL_IMAGES = {
    "mnist": (1, 28, 28),
    "cifar": (3, 32, 32),
    "camvid": (3, 360, 480),
    "": (3, 224, 224),
}


@dataclass(frozen=True)
class LayerSummary:
    """The costs of one declared layer. `node` is None if its shapes cannot be known."""

    declaration: Declaration
    node: Node | None
    parameters: int = 0  # the number of parameters that it owns
    flops: int = 0  # of a forward pass
    top_bytes: int = 0


@dataclass(frozen=True)
class NetSummary:
    layers: Sequence[LayerSummary]
    net: Net | None  # of the layers whose shapes are known


def summarize(
    source: Parsed[pb.NetParameter], state: pb.NetState, sample: Shape | None = None
) -> NetSummary:
    """Summarize a net. `sample` is one record's shape, for a data layer with no source."""
    declarations = select_layers(source, state)
    check_types(declarations, source.message)
    message, unknown, kept = pb.NetParameter(), set[str](), list[Declaration]()
    message.CopyFrom(source.message)
    for each in declarations:
        spec, kind = message.layer[each.number], layer_class(each.spec.type)
        is_known = not issubclass(kind, Python) and not unknown.intersection(spec.bottom)
        if issubclass(kind, Python):
            log.warning("%s", each.error("its code is not run here, so its tops are unknown."))
        if issubclass(kind, Stream) and not os.path.exists(getattr(spec, kind.block).source):
            is_known = _stand_in(each, spec, kind.block, sample)
        if is_known:
            kept.append(each)
        else:
            unknown.update(spec.top)
            spec.ClearField("include")
            spec.exclude.add()  # An empty rule excludes it, and keeps the others' line numbers.
    with quiet():
        net = (
            Net(Parsed(message, source.place), state, Session(ReferenceBackend())) if kept else None
        )
    nodes, found = iter(net.nodes if net else ()), {}
    for each in kept:
        node = next(
            x for x in nodes if x.layer.name == each.spec.name and x.layer.spec.top == each.spec.top
        )
        found[each.number] = _costs(each, node)
    return NetSummary(
        [found.get(each.number, LayerSummary(each, None)) for each in declarations], net
    )


def _stand_in(each: Declaration, spec: pb.LayerParameter, block: str, sample: Shape | None) -> bool:
    """Turn `spec` into an Input if its records' shape can be guessed. Return whether it can."""
    settings, transform = getattr(spec, block), spec.transform_param
    fact = f'"{settings.source}" is missing'
    for name in ("scale", "mean_file", "crop_size", "mirror", "rand_skip"):
        if block == "data_param" and settings.HasField(name):
            log.warning("%s", each.error(f"{name} has no effect in {block}.", block))
    if sample is None and spec.type == "HDF5Data":
        log.warning("%s", each.error(f"{fact}, so the shapes are unknown. Give --shape.", block))
        return False
    if sample is None:
        sample = next(x for name, x in _USUAL_IMAGES.items() if name in settings.source.lower())
        if spec.type == "ImageData":
            sides = settings.new_height or sample[1], settings.new_width or sample[2]
            sample = (3 if settings.is_color else 1, *sides)
        fact += f", so its images are taken to be {sample}. --shape can say otherwise"
    log.warning("%s", each.error(f"{fact}.", block))
    if transform.crop_size or transform.pad:
        sample = (sample[0], *(transform.crop_size or n + 2 * transform.pad for n in sample[1:]))
    shapes = [(settings.batch_size, *sample), *[(settings.batch_size,)] * (len(spec.top) - 1)]
    if issubclass(kind := layer_class(spec.type), LabelMapStream):
        shapes = kind.top_shapes(spec, sample)
    spec.type = "Input"
    spec.input_param.shape.extend(pb.BlobShape(dim=shape) for shape in shapes)
    for name in (block, "transform_param", "label_range_param"):
        spec.ClearField(name)  # type: ignore[arg-type]
    return True


def _costs(each: Declaration, node: Node) -> LayerSummary:
    layer, ops = node.layer, Program()
    if node.bottoms and not isinstance(layer, HostLayer):
        layer.record(ops, [Tensor.dense(bottom.shape) for bottom in node.bottoms])
    is_in_place = each.spec.bottom[:1] == each.spec.top[:1]
    own_tops = node.tops[1:] if is_in_place else node.tops
    parameters = sum(blob.size for blob in layer.blobs if blob.owner is blob)
    top_bytes = 0 if layer.shares_bottom else 4 * sum(prod(top.shape) for top in own_tops)
    return LayerSummary(each, node, parameters, sum(map(flops, ops.operations)), top_bytes)

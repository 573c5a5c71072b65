"""Converts a net to an ONNX graph, layer by layer."""

from ...engine.net.graph import Value
from ...engine.net.net import Net
from ...errors import CupressoError
from ...protos.foreign import user_classes
from . import (  # noqa: F401 (they register)
    arithmetic,
    detection,
    faces_and_regions,
    opencv,
    recurrence,
    segmentation,
    series,
    shaping,
    text_recognition,
    windows,
)
from .graph import CONVERTERS, Graph, Inconvertible, LayerContext, Operation


def convert(net: Net) -> tuple[Graph, dict[Value, str]]:
    """Return the graph and each value's name. Inputs and outputs keep their blobs' names."""
    graph, names, refused = Graph(), dict[Value, str](), []
    for node in net.nodes:
        layer = node.layer
        if layer.spec.type == "Input":
            names |= {top: top.name for top in node.tops}
            continue
        bottoms = [names.get(bottom, "") for bottom in node.bottoms]
        below, above = ([value.shape for value in xs] for xs in (node.bottoms, node.tops))
        weights = [net.backend.read(blob.data) for blob in layer.blobs]
        graph.label = layer.name
        try:
            tops = CONVERTERS[layer.spec.type](
                graph, LayerContext(layer, bottoms, below, above, weights)
            )
            names |= zip(node.tops, [tops] if isinstance(tops, str) else tops, strict=True)
        except Inconvertible as reason:
            refused.append(f'"{layer.name}" ({layer.spec.type}: {reason})')
    if refused:
        raise refusal(net.place, refused)
    taken = set(names.values())
    for value in net.outputs:
        if names[value] != value.name:
            name = f"{value.name}_out" if value.name in taken else value.name
            graph.operations.append(Operation("Identity", [names[value]], [name], {}))
            names[value] = name
    return graph, names


def can_convert(kind: str) -> bool:
    return kind in CONVERTERS and kind not in user_classes


def refusal(place: object, layers: list[str]) -> CupressoError:
    return CupressoError(f"{place}: these layers cannot be exported to ONNX: {', '.join(layers)}.")

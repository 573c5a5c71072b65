"""A net as SVG, with a row for each layer and a lane for each blob that a later row reads.

Graphviz would need a program that pip cannot install, and draws deep nets far too large.
"""

from collections.abc import Sequence
from xml.etree import ElementTree

from ...engine.analysis.summary import LayerSummary
from .layer_text import pooling_method, printable, shapes_of, window_labels

_ROW, _LANE, _MARGIN, _LETTER = 26, 16, 16, 7.8  # pixels
_COLOURS = {
    "Convolution": "#d55e00",
    "InnerProduct": "#9c46b8",
    "Pooling": "#e69f00",
    "Loss": "#b3261e",
    "Data": "#555555",
    "Input": "#555555",
}
# `caffe draw` recognises its own earlier drawings by this style.
STYLE = "font: 13px monospace; background: white"


def draw_svg(title: str, layers: Sequence[LayerSummary]) -> bytes:
    lanes, links = _layout(layers)
    rows = [_cells(layer) for layer in layers]
    lefts = [_MARGIN + _LANE * (max(lanes, default=0) + 1.5)]
    for column in zip(*rows, strict=True):
        lefts.append(lefts[-1] + _LETTER * (max(map(len, column)) + 2))
    width = max(lefts[-1], _LETTER * len(title)) + _MARGIN
    size = {"width": f"{width:.0f}", "height": str(_y(len(layers)))}
    svg = ElementTree.Element("svg", size, xmlns="http://www.w3.org/2000/svg")
    svg.set("style", STYLE)
    _add(svg, "text", printable(title), x=_MARGIN, y=_y(-1), style="font-weight: bold")
    for row in range(0, len(layers), 2):
        _add(svg, "rect", x=0, y=_y(row) - _ROW // 2, width="100%", height=_ROW, fill="#f2f5f8")
    for source, target, blob in links:
        start, end, bend = _x(lanes[source]), _x(lanes[target]), _y(target) - _ROW * 0.7
        path = f"M{start} {_y(source)} V{bend} Q{start} {_y(target)} {end} {_y(target)}"
        _add(_add(svg, "path", d=path, fill="none", stroke="#7a8794"), "title", printable(blob))
    for row, (layer, cells) in enumerate(zip(layers, rows, strict=True)):
        colour = next((x for kind, x in _COLOURS.items() if kind in cells[1]), "#0072b2")
        is_in_place = layer.declaration.spec.top[:1] == layer.declaration.spec.bottom[:1]
        _add(svg, "circle", cx=_x(lanes[row]), cy=_y(row), r=3 if is_in_place else 6, fill=colour)
        for left, cell, fill in zip(
            lefts, cells, ("#1d2733", colour, *["#4a5866"] * 3), strict=False
        ):
            _add(svg, "text", cell, x=f"{left:.0f}", y=_y(row) + 4, fill=fill)
    return bytes(ElementTree.tostring(svg, "utf-8", xml_declaration=True))


def _layout(layers: Sequence[LayerSummary]) -> tuple[list[int], list[tuple[int, int, str]]]:
    """Return each row's lane, and the links as (writing row, reading row, blob)."""
    writers, links = dict[str, int](), []
    for row, layer in enumerate(layers):
        spec = layer.declaration.spec
        links += [(writers[blob], row, blob) for blob in spec.bottom if blob in writers]
        writers |= dict.fromkeys(spec.top, row)
    last_reader = {source: target for source, target, _ in links}
    busy_until, lanes = list[int](), []
    for row in range(len(layers)):
        lane = next((n for n, until in enumerate(busy_until) if until <= row), len(busy_until))
        busy_until[lane : lane + 1] = [last_reader.get(row, row)]
        lanes.append(lane)
    return lanes, links


def _cells(layer: LayerSummary) -> list[str]:
    spec, details = layer.declaration.spec, []
    if spec.type == "Pooling":
        details = [pooling_method(spec), *window_labels(spec)]
    elif spec.HasField("convolution_param"):
        details = window_labels(spec)
    details = [
        x.replace(" size", "").replace(":", "") for x in details if x not in ("stride: 1", "pad: 0")
    ]
    parameters = f"{layer.parameters:,} weights" if layer.parameters else ""
    return [
        printable(spec.name),
        printable(spec.type),
        ", ".join(details),
        shapes_of(layer),
        parameters,
    ]


def _add(
    parent: ElementTree.Element, tag: str, text: str = "", **attributes: object
) -> ElementTree.Element:
    element = ElementTree.SubElement(parent, tag, {name: str(x) for name, x in attributes.items()})
    element.text = text
    return element


def _x(lane: int) -> int:
    return _MARGIN + _LANE * lane + 6


def _y(row: int) -> int:
    return _ROW * (row + 2)

"""A net as a Graphviz graph of layers and blobs, in the colours that Caffe's users know."""

from __future__ import annotations

import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...errors import CupressoError
from ...extras import import_optional
from ...files import StrPath
from ...formats.atomic import write_file
from ...protos import caffe_pb2 as pb
from .layer_text import pooling_method, printable, window_labels

if TYPE_CHECKING:
    from pydot import Dot

DIRECTIONS = ("LR", "RL", "TB", "BT")

# Not Graphviz's "record" shape, which would take | < > { } in a name for its own syntax.
LAYER_STYLE: dict[str, Any] = {"shape": "box", "style": "filled", "fillcolor": "#6495ED"}
IN_PLACE_STYLE: dict[str, Any] = LAYER_STYLE | {"fillcolor": "#90EE90"}
BLOB_STYLE: dict[str, Any] = LAYER_STYLE | {"shape": "octagon", "fillcolor": "#E0E0E0"}

_CONVOLUTIONS = ("Convolution", "Deconvolution")
_WEIGHTED = (*_CONVOLUTIONS, "InnerProduct")
_COLORS = {
    **dict.fromkeys(_CONVOLUTIONS, "#FF5050"),
    "InnerProduct": "#CC33FF",
    "Pooling": "#FF9900",
}


@dataclass(frozen=True)
class Options:
    direction: str = "LR"
    phase: int | None = None  # None draws the layers of both
    shows_rates: bool = False
    labels_edges: bool = True


def draw_to_file(net: pb.NetParameter, path: StrPath, options: Options) -> None:
    write_file(path, picture_for(net, path, options))


def picture_for(net: pb.NetParameter, path: StrPath, options: Options) -> bytes:
    """Return the drawing in the format that the extension of `path` names."""
    kind = Path(path).suffix.removeprefix(".")
    if not kind:
        raise CupressoError(f"{path}: the name needs an ending such as .png, .svg or .pdf.")
    return render(build_graph(net, options), kind.lower())


def render(graph: Dot, kind: str) -> bytes:
    """Return an image in one of Graphviz's formats, or the DOT source if `kind` is "raw"."""
    source = graph.to_string().encode()
    if kind == "raw":
        return source
    if not (dot := shutil.which("dot")):
        raise CupressoError(
            'Drawing needs the program "dot" of Graphviz, which is not on the PATH. Install it '
            "with `apt-get install graphviz` or `brew install graphviz`, or draw to a .raw file."
        )
    # pydot's own way to run it prints to stdout and ends in an AssertionError.
    result = subprocess.run([dot, f"-T{kind}"], input=source, capture_output=True)
    if result.returncode:
        reason = result.stderr.decode(errors="replace").strip()
        raise CupressoError(f"Graphviz could not draw the net: {reason}")
    return result.stdout


def build_graph(net: pb.NetParameter, options: Options) -> Dot:
    """Build the graph. Nodes are numbered, so that the net's names occur only in labels."""
    pydot = import_optional("pydot", "draw", "Drawing")
    if options.direction not in DIRECTIONS:
        choices = ", ".join(DIRECTIONS)
        raise CupressoError(f'rankdir takes one of {choices}, got "{options.direction}".')

    graph: Dot = pydot.Dot(
        _quoted(net.name or "Net"), graph_type="digraph", rankdir=options.direction
    )
    layers = [layer for layer in net.layer if _is_in_phase(layer, options.phase)]
    names = dict.fromkeys(name for layer in layers for name in (*layer.bottom, *layer.top))
    blobs = {name: f"blob{number}" for number, name in enumerate(names)}
    for name, node in blobs.items():
        graph.add_node(pydot.Node(node, label=_quoted(name), **BLOB_STYLE))
    for number, layer in enumerate(layers):
        node = f"layer{number}"
        is_in_place = len(layer.top) == 1 and layer.top == layer.bottom
        style = IN_PLACE_STYLE if is_in_place else LAYER_STYLE | {"fillcolor": color(layer.type)}
        graph.add_node(pydot.Node(node, label=layer_label(layer, options), **style))
        for bottom in layer.bottom:
            graph.add_edge(pydot.Edge(blobs[bottom], node))
        for top in layer.top:
            label = _quoted(edge_label(layer) if options.labels_edges else "")
            graph.add_edge(pydot.Edge(node, blobs[top], label=label))
    return graph


def color(layer_type: str) -> str:
    return _COLORS.get(layer_type, str(LAYER_STYLE["fillcolor"]))


def edge_label(layer: pb.LayerParameter) -> str:
    if layer.type in _WEIGHTED:
        is_convolution = layer.type in _CONVOLUTIONS
        settings = layer.convolution_param if is_convolution else layer.inner_product_param
        return str(settings.num_output)
    return f"Batch {layer.data_param.batch_size}" if layer.type == "Data" else ""


def layer_label(layer: pb.LayerParameter, options: Options) -> str:
    """Return the quoted label. It has several lines if the graph runs horizontally."""
    kind = f"Pooling {pooling_method(layer)}" if layer.type == "Pooling" else layer.type
    parts = [layer.name, f"({kind})"]
    if layer.type in ("Pooling", *_CONVOLUTIONS):
        parts += window_labels(layer)
    if options.shows_rates and layer.type in _WEIGHTED and any(rates := rate_multipliers(layer)):
        parts.append("lr mult: " + ", ".join(f"{float(f'{rate:g}')}" for rate in rates))
    return _quoted(" ".join(parts)) if options.direction in ("TB", "BT") else _quoted(*parts)


def rate_multipliers(layer: pb.LayerParameter) -> tuple[float, float]:
    """Return the lr_mult of the weights and of the bias."""
    if layer.type not in _WEIGHTED:
        raise ValueError(f'layer "{layer.name}": only {", ".join(_WEIGHTED)} have these two rates.')
    weights, bias, *_ = *(param.lr_mult for param in layer.param), 1.0, 1.0
    return weights, bias


def _is_in_phase(layer: pb.LayerParameter, phase: int | None) -> bool:
    """Return whether the layer is in a net of this phase for some stages and level."""
    if phase is None:
        return True
    if layer.include:
        return any(not rule.HasField("phase") or rule.phase == phase for rule in layer.include)
    return not any(
        rule.HasField("phase") and rule.phase == phase and len(rule.ListFields()) == 1
        for rule in layer.exclude
    )


def _quoted(*lines: str) -> str:
    # Graphviz expands backslashes and HTML entities even within quotes.
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
    shown = map(printable, lines)
    return '"' + "\\n".join(line.translate(escapes) for line in shown) + '"'

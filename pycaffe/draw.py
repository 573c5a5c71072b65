"""Pictures of a NetParameter. They need the extra `draw`, and Graphviz for all but ".raw"."""

from __future__ import annotations

from typing import TYPE_CHECKING

from cupresso.export.drawing import graphviz
from cupresso.export.drawing.graphviz import Options
from cupresso.files import StrPath
from cupresso.protos.place import SourceLocation
from cupresso.protos.upgrades import upgrade_net

from .proto import caffe_pb2

if TYPE_CHECKING:
    import pydot

LAYER_STYLE_DEFAULT = graphviz.LAYER_STYLE
NEURON_LAYER_STYLE = graphviz.IN_PLACE_STYLE
BLOB_STYLE = graphviz.BLOB_STYLE


def get_pooling_types_dict() -> dict[int, str]:
    return {number: name for name, number in caffe_pb2.PoolingParameter.PoolMethod.items()}


def get_edge_label(layer: caffe_pb2.LayerParameter) -> str:
    """Return the batch size or number of outputs that labels the edges to the layer's tops."""
    return graphviz.edge_label(layer) or '""'


def get_layer_lr_mult(layer: caffe_pb2.LayerParameter) -> tuple[float, float]:
    """Return the lr_mult of the weights and bias of a (de)convolution or an InnerProduct."""
    return graphviz.rate_multipliers(layer)


def get_layer_label(
    layer: caffe_pb2.LayerParameter, rankdir: str, display_lrm: bool = False
) -> str:
    return graphviz.layer_label(layer, Options(rankdir, shows_rates=display_lrm))


def choose_color_by_layertype(layertype: str) -> str:
    return graphviz.color(layertype)


def get_pydot_graph(
    caffe_net: caffe_pb2.NetParameter,
    rankdir: str,
    label_edges: bool = True,
    phase: int | None = None,
    display_lrm: bool = False,
) -> pydot.Dot:
    """Return the graph. `rankdir` is "LR", "RL", "TB" or "BT". No `phase` means both."""
    options = Options(rankdir, phase, display_lrm, label_edges)
    return graphviz.build_graph(_upgraded(caffe_net), options)


def draw_net(
    caffe_net: caffe_pb2.NetParameter,
    rankdir: str,
    ext: str = "png",
    phase: int | None = None,
    display_lrm: bool = False,
) -> bytes:
    """Return the content of an image file in the format `ext`."""
    return graphviz.render(get_pydot_graph(caffe_net, rankdir, True, phase, display_lrm), ext)


def draw_net_to_file(
    caffe_net: caffe_pb2.NetParameter,
    filename: StrPath,
    rankdir: str = "LR",
    phase: int | None = None,
    display_lrm: bool = False,
) -> None:
    """Draw a net with Graphviz.

    Args:
        caffe_net: The net's definition.
        filename: The file to write. Its extension sets the format, and ".raw" gives DOT source.
        rankdir: The direction of the drawing: "LR", "RL", "TB" or "BT".
        phase: `caffe.TRAIN` or `caffe.TEST`. By default the layers of both are drawn.
        display_lrm: Whether to show the `lr_mult` of weights and biases.

    Raises:
        CupressoError: The extra `draw` or Graphviz is not installed.
    """
    graphviz.draw_to_file(_upgraded(caffe_net), filename, Options(rankdir, phase, display_lrm))


def _upgraded(net: caffe_pb2.NetParameter) -> caffe_pb2.NetParameter:
    copy = caffe_pb2.NetParameter()
    copy.CopyFrom(net)
    upgrade_net(copy, SourceLocation.unknown(net.name or "<net>"))
    return copy

"""draw_net: a picture of a net's layers and blobs."""

import argparse

from ..export.drawing import DIRECTIONS, Options, draw_to_file
from ..layers.registry import layer_types
from ..protos import caffe_pb2 as pb
from ..protos.prototxt import read_net
from .entry import run_tool

_PHASES = {"TRAIN": pb.TRAIN, "TEST": pb.TEST, "ALL": None}


def main() -> int:
    return run_tool(_draw)


def _draw(argv: list[str]) -> None:
    parser = argparse.ArgumentParser("draw_net", description="Draw a net with Graphviz.")
    parser.add_argument("input_net_proto_file", help="The net's prototxt.")
    parser.add_argument("output_image_file", help="Its ending sets the format: .png, .svg, .pdf.")
    parser.add_argument(
        "--rankdir", default="LR", choices=DIRECTIONS, help="Left to right, top to bottom, ..."
    )
    parser.add_argument("--phase", default="ALL", choices=_PHASES, help="Whose layers to draw.")
    parser.add_argument("--display_lrm", action="store_true", help="Show each layer's lr_mult.")
    flags = parser.parse_args(argv)
    net = read_net(flags.input_net_proto_file, layer_types()).message
    print(f"Drawing net to {flags.output_image_file}")
    options = Options(flags.rankdir, _PHASES[flags.phase], flags.display_lrm)
    draw_to_file(net, flags.output_image_file, options)

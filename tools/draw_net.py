"""draw_net: a picture of a net's layers and blobs."""

import argparse

from ..export.drawing.graphviz import DIRECTIONS, Options, picture_for
from ..files import read_head
from ..formats.atomic import write_file
from ..formats.outputs import refuse_foreign_file
from ..layers.core.registry import layer_types
from ..protos import caffe_pb2 as pb
from ..protos.prototxt import read_net
from ..protos.translation import translated_types
from .entry import run_tool
from .flags import refuse_overwriting

_PHASES = {"TRAIN": pb.TRAIN, "TEST": pb.TEST, "ALL": None}
_HEAD_BYTES = 512
# The marks that Graphviz leaves in SVG and PostScript, JPEG, PNG, and PDF.
_MARKS = (b"graphviz", b"gd-jpeg", b"\x00\x06bKGD", b"\n%\xb5\xed\xae\xfb\n")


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
    net = read_net(flags.input_net_proto_file, layer_types(), translated_types()).message
    print(f"Drawing net to {flags.output_image_file}")
    options = Options(flags.rankdir, _PHASES[flags.phase], flags.display_lrm)
    picture = picture_for(net, flags.output_image_file, options)
    refuse_overwriting(flags.output_image_file, [flags.input_net_proto_file])
    refuse_foreign_file(
        flags.output_image_file,
        "a drawing by Graphviz",
        lambda path: _origin(read_head(path, _HEAD_BYTES)) == _origin(picture[:_HEAD_BYTES]),
    )
    write_file(flags.output_image_file, picture)


def _origin(head: bytes) -> tuple[bytes, list[bytes]]:
    """Return a picture's format, and the marks of Graphviz's writers that it holds."""
    return head[:4], [mark for mark in _MARKS if mark in head]

"""`caffe draw`: draws a net as SVG."""

import logging
from dataclasses import dataclass
from pathlib import Path

from ...errors import CupressoError
from ...export.drawing.svg import STYLE, draw_svg
from ...formats.atomic import write_file
from ...formats.outputs import has_in_head, refuse_foreign_file
from ..flags import flag, parse_flags, refuse_overwriting
from .check import NetFlags

log = logging.getLogger(__name__)

_USAGE = """
caffe draw NET [--output FILE.svg]

Draws a net with its shapes. It needs no data or weights, and imports no Python layer.
"""


@dataclass(frozen=True)
class _Flags(NetFlags):
    model: str = flag("", "The net's prototxt, if it is not given without a flag.")
    output: str = flag("", "The SVG file; by default the net's name with .svg, in this folder.")


def main(argv: list[str]) -> None:
    flags, words = parse_flags(_Flags, argv, _USAGE)
    paths = [*filter(None, [flags.model]), *words, *filter(None, [flags.output])]
    if not 1 <= len(paths) <= 2 or not (flags.model or words):
        raise CupressoError("Give a net's prototxt, and if you like the SVG file to write.")
    model, output, *_ = *paths, f"{Path(paths[0]).stem}.svg"
    if not output.lower().endswith(".svg"):
        raise CupressoError(f"{output}: the name must end in .svg. draw_net has other formats.")
    refuse_overwriting(output, [model])
    refuse_foreign_file(output, "a drawing by caffe draw", has_in_head(b"<svg ", STYLE.encode()))
    phase, found = flags.summarize(model)
    write_file(output, draw_svg(f"{Path(model).name}, in {phase}", found.layers))
    log.info("Wrote %s", output)

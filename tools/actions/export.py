"""`caffe export`: converts a trained net to ONNX."""

import json
import logging
import os
from dataclasses import dataclass, replace

from ...engine.execution.devices import open_backend
from ...engine.net.deploy import Deployment
from ...errors import CupressoError
from ...export.onnx.conversion import can_convert, refusal
from ...export.onnx.exporting import export
from ...export.onnx.model import import_onnx
from ...formats.atomic import write_file
from ...formats.models.weights import read_weights
from ...formats.outputs import has_in_head, refuse_foreign_file
from ...layers.core.registry import layer_types
from ...protos.prototxt import read_net
from ..flags import flag, parse_flags, refuse_overwriting, sizes_in
from ..reading_flags import ReadingFlags

log = logging.getLogger(__name__)

_USAGE = """
caffe export --model NET --weights WEIGHTS --output MODEL.onnx
caffe export --model DIR --output MODEL.onnx

Converts a trained net to ONNX, and checks the result with ONNX Runtime before it writes.
"""


@dataclass(frozen=True)
class _Flags(ReadingFlags):
    model: str = flag("", "The deploy net's prototxt, or the folder of a search's model.")
    weights: str = flag("", "Its weights.")
    output: str = flag("", "The ONNX file to write.")
    shape: str = flag("", "The first input's shape, such as 1,3,300,300, in place of the net's.")


def main(argv: list[str]) -> None:
    flags, external = parse_flags(_Flags, argv, _USAGE)
    if external or not flags.model or not flags.output:
        raise CupressoError("Give --model, --weights and --output, and nothing else.")
    metadata: dict[str, str] = {}
    if os.path.isdir(flags.model):
        flags, metadata = _of_saved_model(flags)
    refuse_overwriting(flags.output, [flags.model, flags.weights])
    is_export = has_in_head(b"\x12\x08cupresso")  # ONNX's producer_name
    refuse_foreign_file(flags.output, "a model by caffe export", is_export)
    onnx, _ = import_onnx()
    deployment = Deployment(read_net(flags.model, layer_types()))
    deployment.check_types()
    # Before the net is built, since that would import the modules of its Python layers.
    if lacking := [f'"{x.name}" ({x.type})' for x in deployment.layers if not can_convert(x.type)]:
        raise refusal(flags.model, lacking)
    shapes = {
        name: sizes_in(flags.shape, "shape") for name in [*deployment.inputs][:1] if flags.shape
    }
    weights = (read_weights(flags.weights), flags.weights) if flags.weights else None
    exported = export(deployment.build(shapes, weights, open_backend()))
    # One protobuf message after another reads as one message with the fields of both.
    entries = [{"key": key, "value": value} for key, value in metadata.items()]
    addition = onnx.ModelProto(metadata_props=entries).SerializeToString()
    write_file(flags.output, exported.content + addition)
    for name, shape in exported.inputs.items():
        log.info("Input %s: (%s)", name, ", ".join(map(str, shape)))
    if not any("batch" in shape for shape in exported.inputs.values()):
        log.warning("The net takes only one batch size, so the batch axis is fixed.")
    log.info("ONNX Runtime agrees to %.1e. Wrote %s", exported.error, flags.output)


def _of_saved_model(flags: _Flags) -> tuple[_Flags, dict[str, str]]:
    """Return flags for the folder's net and weights, and its metadata as JSON."""
    from ...search.candidate.ownership import NET, WEIGHTS
    from ...search.candidate.storage import read_model

    saved = read_model(flags.model)
    facts: dict[str, object] = {"labels": saved.design.coding.labels}
    facts["columns"], table = saved.source.columns, saved.source.table
    if table and table.window:
        facts |= {"window": table.window, "stride": table.stride or table.window}
    net, weights = (os.path.join(flags.model, name) for name in (NET, WEIGHTS))
    return (
        replace(flags, model=net, weights=flags.weights or weights),
        {key: json.dumps(value, ensure_ascii=False) for key, value in facts.items() if value},
    )

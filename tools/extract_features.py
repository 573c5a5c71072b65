"""extract_features: a trained net's blobs to databases, one record for each sample."""

import logging
import os
from contextlib import ExitStack
from dataclasses import dataclass
from math import prod

from ..backends.backend import Backend
from ..engine.execution.devices import open_backend
from ..engine.execution.executor import Executor
from ..engine.execution.stages import Request
from ..engine.log import progress_bar
from ..engine.net.net import Net
from ..engine.net.weights import load_weights
from ..errors import CupressoError
from ..formats.databases.database import new_database
from ..formats.databases.datum_framing import Image, encode_uniform
from ..layers.core.context import Session
from ..layers.core.registry import layer_types
from ..protos import caffe_pb2 as pb
from ..protos.prototxt import read_net
from ..spelling import did_you_mean
from .conversion import backend_named
from .entry import run_tool
from .flags import parse_flags
from .reading_flags import ReadingFlags

logger = logging.getLogger(__name__)

_USAGE = (
    "Usage: extract_features WEIGHTS MODEL BLOB[,BLOB...] OUTPUT_DB[,OUTPUT_DB...] BATCHES "
    "lmdb|leveldb [CPU|GPU] [DEVICE_ID]"
)


@dataclass(frozen=True)
class _Flags(ReadingFlags):
    pass


def main() -> int:
    return run_tool(_run)


def _run(argv: list[str]) -> None:
    _, arguments = parse_flags(_Flags, argv, _USAGE)
    if not 6 <= len(arguments) <= 8:
        raise CupressoError(f"Expected 6 to 8 arguments, got {len(arguments)}. {_USAGE}")
    weights, model, blob_list, path_list, batches, kind, *device = arguments
    names, paths = blob_list.split(","), path_list.split(",")
    if len(paths) != len(names) or len({os.path.abspath(p) for p in paths if p}) != len(names):
        raise CupressoError(f"Give each of the {len(names)} blob(s) a database of its own.")
    if not batches.isdecimal() or int(batches) < 1:
        raise CupressoError(f'The number of batches is "{batches}", but must be 1 or more.')
    database_kind = backend_named(kind)
    executor = _trained_net(model, weights, _backend(*device))
    for name in names:
        if name not in executor.blobs:
            raise CupressoError(
                f'{model}: there is no blob "{name}".{did_you_mean(name, executor.blobs)}'
            )
    _extract(executor, list(zip(names, paths, strict=True)), int(batches), database_kind)
    logger.info("Successfully extracted the features!")


def _backend(mode: str = "CPU", device: str = "0") -> Backend:
    if mode.upper() not in ("CPU", "GPU"):
        raise CupressoError(f'Expected CPU or GPU after the kind of database, but got "{mode}".')
    if mode.upper() == "CPU":
        return open_backend()
    # Caffe's own usage line invites DEVICE_ID=0.
    number = device.removeprefix("DEVICE_ID=")
    if not number.isdecimal():
        raise CupressoError(f'Expected the number of a GPU, but got "{device}".')
    return open_backend(int(number))


def _trained_net(model: str, weights: str, backend: Backend) -> Executor:
    source = read_net(model, layer_types())
    source.message.state.phase = pb.TEST
    net = Net(source, source.message.state, Session(backend))
    load_weights([net], weights)
    net.fill()
    return Executor(net)


def _extract(executor: Executor, targets: list[tuple[str, str]], batches: int, kind: int) -> None:
    counts = [0] * len(targets)
    newest = {top.name: top for node in executor.net.nodes for top in node.tops}
    values = [newest[name] for name, _ in targets]
    request = Request(executor.layers, keep=frozenset(values), constants=executor.weights)
    with ExitStack() as stack:
        puts = [stack.enter_context(new_database(path, kind)) for _, path in targets]
        bar = stack.enter_context(progress_bar(batches))
        for _ in range(batches):
            executor.run(request)
            executor.net.context.session.error_flag.check()
            for index, value in enumerate(values):
                samples = _samples(executor.read(value))
                for record in encode_uniform(samples, [None] * len(samples)):
                    puts[index](b"%010d" % counts[index], record)
                    counts[index] += 1
            bar.update(1)
    for (name, _), count in zip(targets, counts, strict=True):
        logger.info("Extracted features of %d query images for feature blob %s", count, name)


def _samples(blob: Image) -> Image:
    """Reshape a blob to the four axes of a batch of Datums. Extra axes join the width."""
    count, channels, height = (*blob.shape, 1, 1, 1)[:3]
    return blob.reshape(count, channels, height, prod(blob.shape[3:]))

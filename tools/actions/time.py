"""`caffe time`"""

import logging
import time
from collections import defaultdict
from itertools import pairwise

from ...backends.costs import Peaks, flops, traffic
from ...backends.ir.ops import Mark
from ...backends.passes.fusion import fuse, prune
from ...engine.execution.executor import Executor
from ...engine.execution.stages import HostStage, Request
from ...engine.net.net import Net
from ...errors import CupressoError
from ...layers.core.host import HostLayer
from ...protos import caffe_pb2 as pb
from .caffe_flags import CaffeFlags

log = logging.getLogger(__name__)

FLAGS = (
    "model",
    "gpu",
    "cpu",
    "tf32",
    "precision",
    "iterations",
    "phase",
    "level",
    "stage",
    "plan",
)

_DIRECTIONS = ("forward", "backward")


def run(flags: CaffeFlags) -> None:
    """Time the fused plan, cut after each layer. A layer that is fused into another has no time."""
    batches = flags.batches()
    if flags.phase not in ("", "TRAIN", "TEST"):
        raise CupressoError(f'--phase is "{flags.phase}", but takes TRAIN or TEST.')
    phase = pb.TEST if flags.phase == "TEST" else pb.TRAIN
    net = flags.build_net("the net to time", phase)
    net.fill()
    executor = Executor(net)
    if flags.plan:
        _print_plans(executor)
        return
    request = Request(executor.layers, executor.layers, split=True)
    log.info("Performing Forward")
    executor.run(request)
    log.info("Initial loss: %g", executor.loss())
    net.context.session.error_flag.check()
    log.info("Performing Backward")

    log.info("*** Benchmark begins ***")
    log.info("Testing for %d iterations.", batches)
    milliseconds: defaultdict[str, float] = defaultdict(float)
    for batch in range(batches):
        laps = _laps(executor, request)
        for label, lap in laps:
            milliseconds[label] += lap / batches
        total = sum(lap for _, lap in laps)
        log.info("Iteration: %d forward-backward time: %g ms.", batch + 1, total)
    peaks = Peaks.measure(net.backend)
    log.info("Measured peaks: %.4g GFLOP/s and %.4g GB/s.", peaks.flops / 1e9, peaks.bytes / 1e9)
    _report(net, milliseconds, floors_of(executor, peaks), batches)


def _print_plans(executor: Executor) -> None:
    """Print each stage of a forward and a backward pass, as training runs them."""
    request = Request(executor.layers, executor.layers, tunes=True)
    executor.run(request)  # A layer on the host decides the shapes after it.
    for stage in executor.stages(request):
        if isinstance(stage, HostStage):
            print(f"Host stage: {stage.node.layer.name}\n")
        elif stage.nodes:
            compiled = next(each for each in executor.latest if each.stage is stage)
            first, last = stage.nodes[0].layer.name, stage.nodes[-1].layer.name
            print(f"Fused stage: {first} to {last}\n")
            print(f"The program, as recorded:\n{executor.program(compiled)}\n")
            print(f"The plan, fused and lowered:\n{compiled.plan}\n")


def _laps(executor: Executor, request: Request) -> list[tuple[str, float]]:
    """Run one pass. Waiting for the batch counts toward the first layer."""
    times = [("", time.perf_counter())]

    def note(label: str) -> None:
        executor.net.backend.synchronize()
        times.append((label, time.perf_counter()))

    executor.on_segment = note
    executor.run(request)
    return [(label, 1000 * (now - then)) for (_, then), (label, now) in pairwise(times)]


def floors_of(executor: Executor, peaks: Peaks) -> dict[str, float]:
    """Return milliseconds by label. Each operation counts with its arithmetic or its traffic."""
    backend, label, floors = executor.net.backend, "", defaultdict[str, float](float)
    for compiled in executor.latest:
        program = executor.program(compiled)
        for op in fuse(prune(program.operations, program.kept), program.kept):
            label = op.label if isinstance(op, Mark) else label
            floors[label] += 1000 * max(flops(op) / peaks.flops, traffic(op, backend) / peaks.bytes)
    return floors


def _report(
    net: Net, milliseconds: defaultdict[str, float], floors: dict[str, float], batches: int
) -> None:
    log.info("Average time per layer: ")
    for number, layer in enumerate(net.layers):
        for direction in _DIRECTIONS:
            label = f"{direction} {number}"
            floor = "" if isinstance(layer, HostLayer) else f" Floor: {floors[label]:.3g} ms."
            log.info("%10s\t%s: %g ms.%s", layer.name, direction, milliseconds[label], floor)
    forward, backward = (
        sum(lap for label, lap in milliseconds.items() if label.startswith(direction))
        for direction in _DIRECTIONS
    )
    log.info("Average Forward pass: %g ms.", forward)
    log.info("Average Backward pass: %g ms.", backward)
    log.info("Average Forward-Backward: %g ms.", forward + backward)
    log.info("Total Time: %g ms.", (forward + backward) * batches)
    log.info("*** Benchmark ends ***")

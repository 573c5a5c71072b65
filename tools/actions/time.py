"""`caffe time`"""

import logging
import time
from collections import defaultdict
from collections.abc import Iterator
from functools import partial

from ...backends.costs import Peaks, flops, traffic
from ...backends.ir.ops import Mark
from ...backends.ir.program import Program
from ...backends.passes.fusion import fuse, prune
from ...backends.plan import Workspace
from ...engine.execution.live import LiveNet
from ...engine.execution.replay import Replayer
from ...engine.net.net import Net
from ...errors import CupressoError
from ...protos import caffe_pb2 as pb
from .caffe_flags import CaffeFlags

log = logging.getLogger(__name__)

FLAGS = ("model", "gpu", "cpu", "tf32", "iterations", "phase", "level", "stage")

_DIRECTIONS = ("forward", "backward")


def run(flags: CaffeFlags) -> None:
    """Times the plan that training would run. A layer that is fused into another shows no time."""
    batches = flags.batches()
    if flags.phase not in ("", "TRAIN", "TEST"):
        raise CupressoError(f'--phase is "{flags.phase}", but takes TRAIN or TEST.')
    phase = pb.TEST if flags.phase == "TEST" else pb.TRAIN
    net = flags.build_net("the net to time", phase)
    net.fill()
    clock = _LiveClock(net) if net.has_host_layers else _FusedClock(net)
    log.info("Performing Forward")
    log.info("Initial loss: %g", clock.warm_up())
    net.context.run.faults.check()
    log.info("Performing Backward")

    log.info("*** Benchmark begins ***")
    log.info("Testing for %d iterations.", batches)
    milliseconds: defaultdict[str, float] = defaultdict(float)
    for batch in range(batches):
        laps = _laps(net, clock.pieces())
        for label, lap in laps:
            milliseconds[label] += lap / batches
        total = sum(lap for _, lap in laps)
        log.info("Iteration: %d forward-backward time: %g ms.", batch + 1, total)
    _report(net, milliseconds, _floors(net), batches)


class _FusedClock:
    def __init__(self, net: Net) -> None:
        backward = partial(net.record_backward, accumulate=False)
        self._replayer = Replayer(net, Workspace(net.backend), backward, split=True)

    def warm_up(self) -> float:
        return self._replayer.run().loss()

    def pieces(self) -> Iterator[str]:
        """Runs a pass, and yields the label of each piece that it has started."""
        segments = self._replayer.next_pass().plan.segments()
        yield "forward 0"  # waiting for the batch counts toward the first layer
        for segment in segments:
            segment.run()
            yield segment.label


class _LiveClock:
    def __init__(self, net: Net) -> None:
        self._live = LiveNet(net)

    def warm_up(self) -> float:
        self._live.run().backward()
        return self._live.loss()

    def pieces(self) -> Iterator[str]:
        numbers = range(len(self._live.net.nodes))
        for number in numbers:
            self._live.forward(number, number)
            yield f"forward {number}"
        for number in reversed(numbers):
            self._live.backward(number, number)
            yield f"backward {number}"


def _laps(net: Net, pieces: Iterator[str]) -> list[tuple[str, float]]:
    laps, start = [], time.perf_counter()
    for label in pieces:
        net.backend.synchronize()
        now = time.perf_counter()
        laps.append((label, 1000 * (now - start)))
        start = now
    return laps


def _floors(net: Net) -> dict[str, float]:
    """Milliseconds by label. Each operation counts with its arithmetic or its traffic."""
    if net.has_host_layers:
        return {}
    peaks, ops, label = Peaks.measure(net.backend), Program(), ""
    log.info("Measured peaks: %.4g GFLOP/s and %.4g GB/s.", peaks.flops / 1e9, peaks.bytes / 1e9)
    trace = net.record_forward(ops)
    for tensor in (trace.loss, *(trace.tensors[value] for value in net.outputs)):
        ops.keep(tensor)
    net.record_backward(ops, trace, accumulate=False)
    floors = defaultdict[str, float](float)
    for op in fuse(prune(ops.ops, ops.kept), ops.kept):
        label = op.label if isinstance(op, Mark) else label
        floors[label] += 1000 * max(flops(op) / peaks.flops, traffic(op, net.backend) / peaks.bytes)
    return floors


def _report(
    net: Net, milliseconds: defaultdict[str, float], floors: dict[str, float], batches: int
) -> None:
    log.info("Average time per layer: ")
    for number, layer in enumerate(net.layers):
        for direction in _DIRECTIONS:
            label = f"{direction} {number}"
            floor = f" Floor: {floors[label]:.3g} ms." if floors else ""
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

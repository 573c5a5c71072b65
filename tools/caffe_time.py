"""`caffe time`"""

import logging
import time
from collections import defaultdict

from ..backends.plan import Workspace
from ..engine.net import Net
from ..engine.replay import Replayer
from ..errors import CupressoError
from ..protos import caffe_pb2 as pb
from .caffe_flags import CaffeFlags

log = logging.getLogger(__name__)

FLAGS = ("model", "gpu", "cpu", "iterations", "phase", "level", "stage")

_DIRECTIONS = ("forward", "backward")


def run(flags: CaffeFlags) -> None:
    """Times the plan that training would run. A layer that is fused into another shows no time."""
    batches = flags.batches()
    if flags.phase not in ("", "TRAIN", "TEST"):
        raise CupressoError(f'--phase is "{flags.phase}", but takes TRAIN or TEST.')
    phase = pb.TEST if flags.phase == "TEST" else pb.TRAIN
    net = flags.build_net("the net to time", phase)
    net.fill()
    replayer = Replayer(
        net,
        Workspace(net.backend),
        lambda ops, trace: net.record_backward(ops, trace, accumulate=False),
        split=True,
    )
    log.info("Performing Forward")
    log.info("Initial loss: %g", replayer.run().loss())
    net.context.run.faults.check()
    log.info("Performing Backward")

    log.info("*** Benchmark begins ***")
    log.info("Testing for %d iterations.", batches)
    milliseconds: defaultdict[str, float] = defaultdict(float)
    for batch in range(batches):
        laps = _timed_pass(replayer)
        for label, lap in laps:
            milliseconds[label] += lap / batches
        total = sum(lap for _, lap in laps)
        log.info("Iteration: %d forward-backward time: %g ms.", batch + 1, total)
    _report(net, milliseconds, batches)


def _timed_pass(replayer: Replayer) -> list[tuple[str, float]]:
    marks = [time.perf_counter()]
    segments = replayer.next_pass().plan.segments()
    marks.append(time.perf_counter())
    for segment in segments:
        segment.run()
        replayer.net.backend.synchronize()
        marks.append(time.perf_counter())
    # Waiting for the batch counts toward the first layer, which is where data comes from.
    labels = ["forward 0", *(segment.label for segment in segments)]
    return [(label, 1000 * (marks[n + 1] - marks[n])) for n, label in enumerate(labels)]


def _report(net: Net, milliseconds: defaultdict[str, float], batches: int) -> None:
    log.info("Average time per layer: ")
    for number, layer in enumerate(net.layers):
        for direction in _DIRECTIONS:
            log.info(
                "%10s\t%s: %g ms.", layer.name, direction, milliseconds[f"{direction} {number}"]
            )
    forward, backward = (
        sum(lap for label, lap in milliseconds.items() if label.startswith(direction))
        for direction in _DIRECTIONS
    )
    log.info("Average Forward pass: %g ms.", forward)
    log.info("Average Backward pass: %g ms.", backward)
    log.info("Average Forward-Backward: %g ms.", forward + backward)
    log.info("Total Time: %g ms.", (forward + backward) * batches)
    log.info("*** Benchmark ends ***")

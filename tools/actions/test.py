"""`caffe test`: scores a net."""

import logging

from ...engine.execution.evaluation import Scores, describe
from ...engine.execution.executor import Executor
from ...engine.execution.stages import Request
from ...engine.log import progress_bar
from ...engine.net.weights import load_weights
from ...engine.solver.mean_precision import detection_summaries
from ...errors import CupressoError
from ...layers.forks.ssd.average_precision import AP_VERSIONS
from ...protos import caffe_pb2 as pb
from .caffe_flags import CaffeFlags

log = logging.getLogger(__name__)

FLAGS = (
    "model",
    "weights",
    "gpu",
    "cpu",
    "tf32",
    "precision",
    "iterations",
    "level",
    "stage",
    "ap_version",
)


def run(flags: CaffeFlags) -> None:
    weights, batches = flags.require("weights", "the weights to score"), flags.batches()
    if flags.ap_version not in AP_VERSIONS:
        raise CupressoError(
            f'--ap_version is "{flags.ap_version}", but must be one of {", ".join(AP_VERSIONS)}.'
        )
    net = flags.build_net("the net to score", pb.TEST)
    load_weights([net], weights)
    net.fill()

    log.info("Running for %d iterations.", batches)
    tester = Executor(net)
    tester.debug_info = net.debug_info
    scores = Scores(detection_summaries(net, pb.SolverParameter(ap_version=flags.ap_version)))
    request = Request(tester.layers, constants=tester.weights)
    with progress_bar(batches) as bar:
        for batch in range(batches):
            tester.run(request)
            for output in scores.add(tester):
                for value in output.values.tolist():
                    log.info("Batch %d, %s = %g", batch, output.name, value)
            bar.update(1)
    log.info("Loss: %g", scores.loss)
    for line in describe(scores.means):
        log.info("%s", line)

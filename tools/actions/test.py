"""`caffe test`"""

import logging

from ...backends.plan import Workspace
from ...engine.execution.evaluation import Scores, describe
from ...engine.execution.trainers import runner_for
from ...engine.log import progress_bar
from ...engine.net.weights import load_weights
from ...protos import caffe_pb2 as pb
from .caffe_flags import CaffeFlags

log = logging.getLogger(__name__)

FLAGS = ("model", "weights", "gpu", "cpu", "tf32", "iterations", "level", "stage")


def run(flags: CaffeFlags) -> None:
    weights, batches = flags.require("weights", "the weights to score"), flags.batches()
    net = flags.build_net("the net to score", pb.TEST)
    load_weights([net], weights)
    net.fill()

    log.info("Running for %d iterations.", batches)
    tester, scores = runner_for(net, Workspace(net.backend)), Scores()
    with progress_bar(batches) as bar:
        for batch in range(batches):
            for output in scores.add(tester.run()):
                for value in output.values.tolist():
                    log.info("Batch %d, %s = %g", batch, output.name, value)
            bar.update(1)
    log.info("Loss: %g", scores.loss)
    for line in describe(scores.means):
        log.info("%s", line)

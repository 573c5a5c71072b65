"""Reports a detector's test outputs as their mean average precision (mAP), as the SSD fork does."""

from functools import partial

import numpy as np

from ...layers.forks.ssd.average_precision import average_precisions
from ...layers.forks.ssd.detection_evaluate import DetectionEvaluate
from ...protos import caffe_pb2 as pb
from ..execution.evaluation import Summary, Values
from ..log import get_logger
from ..net.net import Net

log = get_logger(__name__)


def detection_summaries(net: Net, spec: pb.SolverParameter) -> dict[str, Summary]:
    """Find the outputs of DetectionEvaluate and, if `eval_type` asks, all others of their shape."""
    return {
        output.name: partial(_mean_average_precision, spec)
        for output in net.outputs
        if isinstance(net.layers[output.writer], DetectionEvaluate)
        or (spec.eval_type == "detection" and output.shape[3:] == (5,))
    }


def _mean_average_precision(spec: pb.SolverParameter, values: Values) -> float:
    precisions = average_precisions(values.reshape(-1, 5), spec.ap_version)
    for label, precision in precisions.items():
        if precision is None:
            log.warning("Missing true_pos for label: %d", label)
        elif spec.show_per_class_result:
            log.info("class%d: %g", label, precision)
    return float(np.mean([precision or 0 for precision in precisions.values()] or [0]))

"""pycaffe's interface over Cupresso: `import caffe` and change nothing."""

from cupresso.engine.log import log_to_stderr as _log_to_stderr
from cupresso.errors import CupressoError
from cupresso.layers.core.python_blob import LiveBlob as Blob
from cupresso.protos.translation import set_dialect

from . import _caffe, classifier, detector, dnn, io, net_spec, proto, pycaffe
from ._caffe import __version__ as __version__
from .classifier import Classifier
from .detector import Detector
from .dnn import ClassificationModel as dnn_ClassificationModel
from .dnn import DetectionModel as dnn_DetectionModel
from .dnn import KeypointsModel as dnn_KeypointsModel
from .dnn import Layer as dnn_Layer
from .dnn import Model as dnn_Model
from .dnn import Net as dnn_Net
from .dnn import SegmentationModel as dnn_SegmentationModel
from .dnn import dnn_registerLayer, dnn_unregisterLayer
from .layer import Layer, register_layer
from .net import Net
from .net_spec import NetSpec, layers, params, to_proto
from .parallel import (
    NCCL,
    has_nccl,
    set_multiprocess,
    set_solver_count,
    set_solver_rank,
    solver_count,
    solver_rank,
)
from .proto.caffe_pb2 import TEST, TRAIN
from .runtime import (
    Timer,
    init_log,
    layer_type_list,
    log,
    set_device,
    set_mode_cpu,
    set_mode_gpu,
    set_precision,
    set_random_seed,
)
from .solver import (
    AdaDeltaSolver,
    AdaGradSolver,
    AdamSolver,
    NesterovSolver,
    RMSPropSolver,
    SGDSolver,
    Solver,
    get_solver,
)

__all__ = [
    "NCCL",
    "TEST",
    "TRAIN",
    "AdaDeltaSolver",
    "AdaGradSolver",
    "AdamSolver",
    "Blob",
    "Classifier",
    "CupressoError",
    "Detector",
    "Layer",
    "NesterovSolver",
    "Net",
    "NetSpec",
    "RMSPropSolver",
    "SGDSolver",
    "Solver",
    "Timer",
    "_caffe",
    "classifier",
    "detector",
    "dnn",
    "dnn_ClassificationModel",
    "dnn_DetectionModel",
    "dnn_KeypointsModel",
    "dnn_Layer",
    "dnn_Model",
    "dnn_Net",
    "dnn_SegmentationModel",
    "dnn_registerLayer",
    "dnn_unregisterLayer",
    "get_solver",
    "has_nccl",
    "init_log",
    "io",
    "layer_type_list",
    "layers",
    "log",
    "net_spec",
    "params",
    "proto",
    "pycaffe",
    "register_layer",
    "set_device",
    "set_dialect",
    "set_mode_cpu",
    "set_mode_gpu",
    "set_multiprocess",
    "set_precision",
    "set_random_seed",
    "set_solver_count",
    "set_solver_rank",
    "solver_count",
    "solver_rank",
    "to_proto",
]

_log_to_stderr()

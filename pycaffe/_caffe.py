"""Scripts import these from Caffe's compiled module by name."""

from cupresso.layers.core.int_vec import IntVec as IntVec
from cupresso.layers.core.python_blob import LiveBlob, LiveParameters

from .layer import Layer as Layer
from .parallel import has_nccl as has_nccl
from .parallel import set_multiprocess as set_multiprocess
from .parallel import set_solver_count as set_solver_count
from .parallel import set_solver_rank as set_solver_rank
from .parallel import solver_count as solver_count
from .parallel import solver_rank as solver_rank
from .proto.caffe_pb2 import LayerParameter as LayerParameter
from .proto.caffe_pb2 import SolverParameter as SolverParameter
from .pycaffe import *  # noqa: F403
from .runtime import init_log as init_log
from .runtime import layer_type_list as layer_type_list
from .runtime import log as log
from .runtime import set_device as set_device
from .runtime import set_mode_cpu as set_mode_cpu
from .runtime import set_mode_gpu as set_mode_gpu
from .runtime import set_random_seed as set_random_seed
from .solver import Solver as Solver
from .solver import get_solver as get_solver

__version__ = "1.0.0"
"""The version of Caffe whose interface this is. Cupresso's own is `cupresso.__version__`."""

Blob = LiveBlob
BlobVec = LiveParameters

# A list does all that these containers do.
RawBlobVec = LayerVec = NetVec = StringVec = DtypeVec = BoolVec = list

"""A strict stand-in for the little of CuPy that the cuda back end uses.

Kernels run on the CPU. Whatever real CuPy would let pass but get wrong is an error here. Every name
without an underscore exists in real CuPy; the rest is for tests.
"""

from . import cuda
from ._arrays import empty, ndarray
from ._machine import Fault as _Fault
from ._machine import machine as _machine
from ._modules import RawKernel, RawModule

__all__ = ["RawKernel", "RawModule", "_Fault", "_machine", "cuda", "empty", "ndarray"]

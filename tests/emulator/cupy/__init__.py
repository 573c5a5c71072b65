"""A strict stand-in for the little of CuPy that the cuda back end uses.

Kernels run on the CPU. Whatever real CuPy would let pass but get wrong is an error here. Every name
without an underscore exists in real CuPy; the rest is for tests.
"""

import os as _os

from . import cuda
from ._arrays import empty, ndarray
from ._machine import Fault as _Fault
from ._machine import machine as _machine
from ._modules import RawKernel, RawModule
from ._pool import get_default_memory_pool

__all__ = [
    "RawKernel",
    "RawModule",
    "_Fault",
    "_machine",
    "cuda",
    "empty",
    "get_default_memory_pool",
    "ndarray",
]

# Importing CuPy makes the folder for its compiled kernels, and fails if it cannot.
_os.makedirs(
    _os.environ.get("CUPY_CACHE_DIR", _os.path.expanduser("~/.cupy/kernel_cache")), exist_ok=True
)

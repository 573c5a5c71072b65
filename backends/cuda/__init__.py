"""Our own CUDA kernels, compiled and launched through CuPy. Importing this does not import CuPy."""

from .backend import CudaBackend
from .runtime.device import GpuUnavailable, device_count, device_properties
from .self_check import check_once

__all__ = ["CudaBackend", "GpuUnavailable", "check_once", "device_count", "device_properties"]

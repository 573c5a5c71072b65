"""Our own CUDA kernels, compiled and launched through CuPy. Importing this does not import CuPy."""

from .backend import CudaBackend
from .runtime.device import GpuUnavailable, device_count, device_properties

__all__ = ["CudaBackend", "GpuUnavailable", "device_count", "device_properties"]

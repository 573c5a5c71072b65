"""Chooses the back end."""

import logging

from ...backends.backend import Backend
from ...backends.cuda import CudaBackend, GpuUnavailable

log = logging.getLogger(__name__)


def cpu_backend() -> Backend:
    from ...backends.cpu import CpuBackend  # loading LLVM takes a tenth of a second

    backend = CpuBackend()
    log.info("Use CPU: %s", backend.describe())
    return backend


def gpu_backend(device: int, uses_tf32: bool = False) -> Backend:
    backend = CudaBackend(device, uses_tf32)
    log.info("Using GPUs %d", device)
    log.info("%s", backend.describe())
    return backend


def gpu_or_cpu_backend(device: int, uses_tf32: bool = False) -> Backend:
    """For `solver_mode: GPU`, which shared solver files say whatever the machine has."""
    try:
        return gpu_backend(device, uses_tf32)
    except GpuUnavailable as reason:
        log.warning("solver_mode is GPU, but training runs on the CPU: %s", reason)
        return cpu_backend()

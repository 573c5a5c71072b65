"""Chooses the back end."""

from ...backends.backend import Backend
from ..log import get_logger

log = get_logger(__name__)


def open_backend(gpu: int | None = None, uses_tf32: bool = False, asked_by: str = "") -> Backend:
    """Open the GPU of that number, or the CPU for None.

    Args:
        asked_by: A setting that shared files and scripts have whatever the machine, such as
            "solver_mode". With one, a GPU that is not usable draws a warning and the CPU is used.

    Raises:
        GpuUnavailable: The GPU is not usable, and there is no `asked_by`.
    """
    backend: Backend
    if gpu is not None:
        from ...backends.cuda import CudaBackend, GpuUnavailable

        try:
            backend = CudaBackend(gpu, uses_tf32)
        except GpuUnavailable as reason:
            if not asked_by:
                raise
            log.warning("%s is GPU, but the net runs on the CPU: %s", asked_by, reason)
        else:
            log.info("Using GPUs %d", gpu)
            log.info("%s", backend.describe())
            return backend
    from ...backends.cpu import CpuBackend  # loading LLVM takes a tenth of a second

    backend = CpuBackend()
    log.info("Use CPU: %s", backend.describe())
    return backend

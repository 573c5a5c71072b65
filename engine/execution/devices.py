"""Chooses the back end, and the precision that it computes in."""

from functools import cache

from ...backends.backend import Backend
from ...backends.ir.precision import Precision
from ..log import get_logger

log = get_logger(__name__)


def open_backend(gpu: int | None = None, uses_tf32: bool = False, asked_by: str = "") -> Backend:
    """Open the GPU of that number, or the CPU for None.

    Args:
        asked_by: A setting that shared files and scripts have whatever the machine, such as
            "solver_mode". With one, a GPU that is not usable draws a warning and the CPU is used.

    Raises:
        GpuUnavailable: The GPU is not usable, and there is no `asked_by`.
        SelfCheckFailed: A kernel gives a wrong result on this GPU.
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
            _check_gpu(backend, Precision.FLOAT32)
            return backend
    from ...backends.cpu import CpuBackend  # loading LLVM takes a tenth of a second

    backend = CpuBackend()
    log.info("Use CPU: %s", backend.describe())
    return backend


def usable_precision(backend: Backend, wanted: Precision) -> Precision:
    """Return `wanted`, or float32 with a line in the log if the hardware lacks bf16."""
    if wanted is Precision.BF16 and not backend.has_bfloat16:
        _warn_of_float32(backend.describe())
        return Precision.FLOAT32
    if wanted is Precision.BF16 and backend.name == "cuda":
        _check_gpu(backend, wanted)
    return wanted


def _check_gpu(backend: Backend, precision: Precision) -> None:
    from ...backends.cuda import CudaBackend, check_once
    from ...backends.reference import ReferenceBackend

    assert isinstance(backend, CudaBackend)
    check_once(backend, ReferenceBackend(), precision)


@cache
def _warn_of_float32(device: str) -> None:
    log.warning(
        "Computing in float32, since Cupresso has no bf16 kernels for this device: %s", device
    )

"""Finds CuPy and the GPUs, or says why there are none."""

import sys
import warnings
from importlib.util import find_spec
from typing import Any

from ....errors import CupressoError
from .kernel_cache import choose_kernel_cache

_INSUFFICIENT_DRIVER = 35  # cudaErrorInsufficientDriver, which is also what no driver gives
_NO_DEVICE = 100  # cudaErrorNoDevice

_INSTALL_HINT = (
    "With a driver below 580 or a card below compute capability 7.5 (V100, P100, GTX 10xx), "
    'run `pip install "cupresso[cuda12]"`. Otherwise run `pip install "cupresso[cuda13]"`.'
)
# Where both are installed, CuPy loads CUDA 13's NVRTC. Its two wheels also overwrite each other.
_SWITCH_TO_CUDA12 = (
    "run `pip uninstall cupy-cuda12x cupy-cuda13x nvidia-cuda-nvrtc nvidia-cuda-runtime` "
    'and then `pip install "cupresso[cuda12]"`.'
)


class GpuUnavailable(CupressoError):
    """The GPU that was asked for cannot be used. The text says why."""


class GpuOutOfMemory(CupressoError):
    """The GPU has too little free memory."""


def device_count() -> int:
    """Return the number of GPUs, which is 0 if there is no CuPy or no driver."""
    try:
        return _count_devices(_import_cupy())
    except GpuUnavailable:
        return 0


def cupy_for(device: int) -> Any:
    """Import and return `cupy`, after checking that it sees `device`."""
    cupy = _import_cupy()
    count = _count_devices(cupy)
    if not 0 <= device < count:
        found = "only GPU 0" if count == 1 else f"GPUs 0 to {count - 1}"
        raise GpuUnavailable(f"there is no GPU {device}: the driver shows {found}.")
    return cupy


def device_summary(device: int) -> str:
    properties = cupy_for(device).cuda.runtime.getDeviceProperties(device)
    return (
        f"GPU {device}: {properties['name'].decode(errors='replace')}, "
        f"compute capability {properties['major']}.{properties['minor']}, "
        f"{properties['totalGlobalMem'] / 2**30:.1f} GiB"
    )


def device_properties(device: int) -> list[tuple[str, str]]:
    """Return the labels and values that `caffe device_query` prints."""
    runtime = cupy_for(device).cuda.runtime
    properties = runtime.getDeviceProperties(device)

    # CUDA 13 dropped several of these from the properties, but kept them as attributes.
    def attributes(*names: str) -> str:
        codes = (getattr(runtime, f"cudaDevAttr{name}") for name in names)
        return ", ".join(str(runtime.deviceGetAttribute(code, device)) for code in codes)

    def flag(name: str) -> str:
        return "No" if attributes(name) == "0" else "Yes"

    return [
        ("Device id", str(device)),
        ("Major revision number", str(properties["major"])),
        ("Minor revision number", str(properties["minor"])),
        ("Name", properties["name"].decode(errors="replace")),
        ("Total global memory", str(properties["totalGlobalMem"])),
        ("Total shared memory per block", attributes("MaxSharedMemoryPerBlock")),
        ("Total registers per block", attributes("MaxRegistersPerBlock")),
        ("Warp size", attributes("WarpSize")),
        ("Maximum memory pitch", attributes("MaxPitch")),
        ("Maximum threads per block", attributes("MaxThreadsPerBlock")),
        ("Maximum dimension of block", attributes("MaxBlockDimX", "MaxBlockDimY", "MaxBlockDimZ")),
        ("Maximum dimension of grid", attributes("MaxGridDimX", "MaxGridDimY", "MaxGridDimZ")),
        ("Clock rate", attributes("ClockRate")),
        ("Total constant memory", attributes("TotalConstantMemory")),
        ("Texture alignment", attributes("TextureAlignment")),
        ("Concurrent copy and execution", flag("AsyncEngineCount")),
        ("Number of multiprocessors", attributes("MultiProcessorCount")),
        ("Kernel execution timeout", flag("KernelExecTimeout")),
    ]


def nvrtc_hint(device: int) -> str:
    """Say how to get a compiler that suits this card and its driver."""
    runtime = cupy_for(device).cuda.runtime
    properties = runtime.getDeviceProperties(device)
    if (properties["major"], properties["minor"]) < (7, 5):
        return f"This card needs CUDA 12: {_SWITCH_TO_CUDA12}"
    if runtime.driverGetVersion() < 13000:
        return f"This driver needs CUDA 12: {_SWITCH_TO_CUDA12}"
    return 'Install Cupresso again with the extra that matches your CuPy, "cuda12" or "cuda13".'


def bus_id(device: int) -> str:
    """Return the PCI bus ID, which identifies a card even if each process sees it as GPU 0."""
    return str(cupy_for(device).cuda.runtime.deviceGetPCIBusId(device))


def import_nccl() -> Any:
    """Return CuPy's NCCL module, or None if CuPy does not find the library."""
    try:
        # CuPy's warning of a missing NCCL runs to many lines, and every rank would print it.
        with warnings.catch_warnings(action="ignore"):
            from cupy.cuda import nccl
    except (ImportError, OSError, RuntimeError):
        return None
    return nccl if nccl.available else None


def first_line(error: BaseException) -> str:
    """Return the first line of one of CuPy's errors, which can be a page long."""
    lines = (line.strip() for line in str(error).splitlines())
    return next((line.rstrip(".") for line in lines if line.strip("=")), type(error).__name__)


def _import_cupy() -> Any:
    if "cupy" not in sys.modules and find_spec("cupy"):
        choose_kernel_cache()
    try:
        import cupy
    except (ImportError, OSError, RuntimeError) as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "cupy":
            raise GpuUnavailable(f"CuPy is not installed. {_INSTALL_HINT}") from None
        raise GpuUnavailable(
            f"CuPy does not load ({first_line(error)}). {_INSTALL_HINT}"
        ) from error
    return cupy


def _count_devices(cupy: Any) -> int:
    none_visible = "the NVIDIA driver shows no GPU. Check nvidia-smi and CUDA_VISIBLE_DEVICES."
    try:
        count: int = cupy.cuda.runtime.getDeviceCount()
    except (OSError, RuntimeError) as error:
        status = getattr(error, "status", None)
        if status == _INSUFFICIENT_DRIVER:
            reason = "there is no NVIDIA driver, or it is too old for the installed CuPy."
            if 12000 <= cupy.cuda.runtime.driverGetVersion() < 13000:
                reason = f"the NVIDIA driver is too old for CUDA 13: {_SWITCH_TO_CUDA12}"
        elif status == _NO_DEVICE:
            reason = none_visible
        else:
            reason = f"CUDA does not start ({first_line(error)}). Check nvidia-smi."
        raise GpuUnavailable(reason) from error
    if count == 0:
        raise GpuUnavailable(none_visible)
    return count

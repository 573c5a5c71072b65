"""Finding a GPU, and the reasons given when there is none to use."""

import subprocess
import sys

import pytest

from cupresso.backends.cuda import CudaBackend, GpuUnavailable, device_count, device_properties
from cupresso.errors import CupressoError

from support.gpu import emulated_cupy, emulated_environment


@pytest.fixture
def cupy():
    with emulated_cupy() as module:
        yield module


def failing(error, status=None):
    def fail(*args, **kwargs):
        error.status = status
        raise error

    return fail


def test_without_cupy_the_extras_are_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    assert device_count() == 0
    with pytest.raises(GpuUnavailable, match=r"CuPy is not installed.*cuda12.*cuda13"):
        CudaBackend()


def test_a_cupy_that_does_not_load_is_quoted(monkeypatch, tmp_path):
    (tmp_path / "cupy.py").write_text(
        "raise ImportError('\\n=====\\nlibcudart is missing.\\nMore')"
    )
    monkeypatch.delitem(sys.modules, "cupy", raising=False)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(GpuUnavailable, match=r"CuPy does not load \(libcudart is missing\)"):
        CudaBackend()


@pytest.mark.parametrize(
    ("status", "reason"),
    [(35, "no NVIDIA driver"), (100, "CUDA_VISIBLE_DEVICES"), (999, r"not start \(cudaErrorOdd\)")],
)
def test_a_driver_that_gives_no_gpu_is_explained(cupy, status, reason):
    cupy.cuda.runtime.getDeviceCount = failing(RuntimeError("cudaErrorOdd"), status)
    assert device_count() == 0
    with pytest.raises(GpuUnavailable, match=reason):
        CudaBackend()


@pytest.mark.parametrize("device", [-1, 2])
@pytest.mark.parametrize("use", [CudaBackend, device_properties])
def test_a_device_that_does_not_exist_is_refused(cupy, use, device):
    with pytest.raises(GpuUnavailable, match=f"no GPU {device}: the driver shows GPUs 0 to 1"):
        use(device)


def test_a_busy_device_is_explained(cupy):
    cupy.cuda.Stream = failing(RuntimeError("cudaErrorDevicesUnavailable: busy"))
    with pytest.raises(GpuUnavailable, match=r"GPU 1 does not open .*busy"):
        CudaBackend(1)


@pytest.mark.parametrize(
    "error", [RuntimeError("failed to load libnvrtc.so.13"), Exception("invalid value for -arch")]
)
def test_a_missing_or_unsuitable_nvrtc_shows_at_the_start(cupy, error):
    cupy.RawModule.get_function = failing(error)
    with pytest.raises(GpuUnavailable, match=rf"capability 7\.5.*{error}.*NVRTC is missing"):
        CudaBackend()


def test_running_out_of_memory_gives_the_figures(cupy):
    cupy._machine.capacity = 2**20
    with pytest.raises(CupressoError, match=r"3,072\.0 MiB more .* 1\.0 of 1\.0 MiB are free"):
        CudaBackend().allocate(3 * 2**30)


def test_devices_are_counted_and_described(cupy):
    assert device_count() == 2
    assert CudaBackend(1).describe() == "GPU 1: Emulated GPU, compute capability 7.5, 4.0 GiB"
    rows = device_properties(1)
    assert rows[:2] == [("Device id", "1"), ("Major revision number", "7")]
    assert ("Maximum dimension of block", "1024, 1, 1") in rows
    assert rows[-1] == ("Kernel execution timeout", "No")


def test_cupy_is_imported_only_for_a_back_end_and_a_child_process_finds_the_emulator():
    script = (
        "import sys; from cupresso.backends.cuda import CudaBackend; "
        "print('cupy' in sys.modules, CudaBackend().describe())"
    )
    command = [sys.executable, "-Pc", script]
    output = subprocess.check_output(command, env=emulated_environment(checked=False), text=True)
    assert output.startswith("False GPU 0: Emulated GPU")

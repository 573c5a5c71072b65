"""Finding a GPU, and the reasons given when there is none to use."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from cupresso.backends.cuda import CudaBackend, GpuUnavailable, device_count, device_properties
from cupresso.backends.cuda.runtime.device import import_nccl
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
    with pytest.raises(GpuUnavailable, match=r"CuPy is not installed.*7\.5.*cuda12.*cuda13"):
        CudaBackend()


def test_a_cupy_that_does_not_load_is_quoted(monkeypatch, tmp_path):
    (tmp_path / "cupy.py").write_text(
        "raise ImportError('\\n=====\\nlibcudart is missing.\\nMore')"
    )
    monkeypatch.setenv("CUPY_CACHE_DIR", str(tmp_path))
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
    cupy._machine.busy = {1}
    with pytest.raises(GpuUnavailable, match=r"GPU 1 does not open .*busy"):
        CudaBackend(1)


def test_no_thread_opens_a_device_that_was_not_asked_for(cupy):
    cupy._machine.busy = {0}
    backend = CudaBackend(1)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(backend.allocate, 4).result()
    assert cupy._machine.opened == {1}


def test_a_script_that_works_on_another_device_stays_on_it(cupy):
    cupy.cuda.Device(0).use()
    stream = cupy.cuda.Stream()
    CudaBackend(1).allocate(4)
    with stream:  # which fails unless its device is current
        assert cupy.empty(3).get().size == 3


@pytest.mark.parametrize(
    ("setting", "value", "culprit"),
    [("capability", (7, 0), "card"), ("driver_version", 12040, "driver")],
)
def test_what_cuda_13_does_not_support_is_sent_to_cuda_12(cupy, setting, value, culprit):
    setattr(cupy._machine, setting, value)
    advice = rf"This {culprit} needs CUDA 12: .*uninstall .*nvidia-cuda-nvrtc .*cupresso\[cuda12\]"
    with pytest.raises(GpuUnavailable, match=advice):
        CudaBackend()
    cupy._machine.nvrtc_major = 12
    assert CudaBackend().describe().startswith("GPU 0")


def test_a_driver_too_old_for_the_installed_cupy_is_sent_to_cuda_12(cupy):
    cupy._machine.driver_version = 12040
    cupy.cuda.runtime.getDeviceCount = failing(RuntimeError("cudaErrorInsufficientDriver"), 35)
    with pytest.raises(GpuUnavailable, match=r"too old for CUDA 13: .*cupresso\[cuda12\]"):
        CudaBackend()


@pytest.mark.parametrize("has_a_cache", [True, False])
def test_a_home_that_cannot_be_written_does_not_cost_the_gpu(has_a_cache, tmp_path):
    home = tmp_path / "home"
    home.touch()  # Not even root can make a folder in a file.
    cache = (tmp_path if has_a_cache else home) / "cache"
    environment = emulated_environment()
    environment |= {"HOME": str(home), "CUPRESSO_CACHE_DIR": str(cache), "TMPDIR": str(tmp_path)}
    del environment["CUPY_CACHE_DIR"]
    script = "from cupresso.backends.cuda import device_count; print(device_count())"
    command = [sys.executable, "-Pc", script]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.stdout == "2\n"
    if has_a_cache:
        assert (result.stderr, (cache / "cupy").is_dir()) == ("", True)
    else:
        assert "Set CUPY_CACHE_DIR" in result.stderr
        assert [*tmp_path.iterdir()] == [home]


def test_a_missing_nccl_is_not_announced_by_cupy(cupy, recwarn):
    assert import_nccl() is None
    assert not recwarn


@pytest.mark.parametrize(
    "error", [RuntimeError("failed to load libnvrtc.so.13"), Exception("invalid value for -arch")]
)
def test_a_missing_or_unsuitable_nvrtc_shows_at_the_start(cupy, error):
    cupy.RawModule.get_function = failing(error)
    with pytest.raises(GpuUnavailable, match=rf"capability 8\.0.*{error}.*NVRTC is missing"):
        CudaBackend()


def test_running_out_of_memory_gives_the_figures(cupy):
    cupy._machine.capacity = 2**20
    with pytest.raises(CupressoError, match=r"3,072\.0 MiB more .* 0\.9 of 1\.0 MiB are free"):
        CudaBackend().allocate(3 * 2**30)


def test_devices_are_counted_and_described(cupy):
    assert device_count() == 2
    assert CudaBackend(1).describe() == "GPU 1: Emulated GPU, compute capability 8.0, 4.0 GiB"
    rows = device_properties(1)
    assert rows[:2] == [("Device id", "1"), ("Major revision number", "8")]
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

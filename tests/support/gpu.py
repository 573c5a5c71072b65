"""The cuda back end for tests: on the emulator, or on a real GPU if CUPRESSO_TEST_GPU=1."""

import importlib
import os
import shutil
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import pytest

from cupresso.backends.cuda import CudaBackend

EMULATOR = Path(__file__).resolve().parent.parent / "emulator"
_KERNEL_CACHE = {"CUPY_CACHE_DIR": str(EMULATOR.parent.parent / ".cache" / "cupy")}
ON_REAL_GPU = os.environ.get("CUPRESSO_TEST_GPU") == "1"


def cuda_backend(checked=True):
    """Unchecked, the emulator is several times faster but looks for no faults inside kernels."""
    if ON_REAL_GPU:
        return CudaBackend()
    with emulated_cupy(checked):
        return CudaBackend()


def emulated_environment(checked=True):
    """This process's environment, changed so that `import cupy` in a child finds the emulator."""
    _require_emulator()
    paths = [str(EMULATOR), os.environ.get("PYTHONPATH")]
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "CUPRESSO_TEST_UNCHECKED": "0" if checked else "1",
        **_KERNEL_CACHE,
    }


@contextmanager
def emulated_cupy(checked=True):
    """A fresh emulated machine, which is `cupy` only in here. What holds it can go on using it."""
    _require_emulator()
    hidden = _forget_cupy()
    sys.path.insert(0, str(EMULATOR))
    try:
        with patch.dict(os.environ, _KERNEL_CACHE):
            cupy = importlib.import_module("cupy")
        cupy._machine.checked = checked
        yield cupy
    finally:
        sys.path.remove(str(EMULATOR))
        _forget_cupy()
        sys.modules.update(hidden)


def _forget_cupy():
    names = [name for name in sys.modules if name.partition(".")[0] == "cupy"]
    return {name: sys.modules.pop(name) for name in names}


def _require_emulator():
    if sys.platform != "linux" or shutil.which("g++") is None:
        pytest.skip("the GPU emulator needs Linux and g++")

"""Holds the stand-in against real CuPy, as far as that can be done with no GPU."""

import inspect
import os
import re
import subprocess
import sys
from contextlib import suppress
from types import ModuleType

import numpy as np
import pytest

from cupresso.backends.cuda import CudaBackend, GpuUnavailable
from cupresso.backends.cuda.backend import COMPILER_OPTIONS

from support.gpu import emulated_cupy

pytestmark = pytest.mark.slow


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


def members(ours, theirs, path):
    """Each public name of the stand-in, with what it is there and in CuPy."""
    protocols = ("__call__", "__enter__", "__exit__", "__getitem__")
    for name, member in vars(ours).items():
        if not name.startswith("_") or name in protocols:
            assert hasattr(theirs, name), f"CuPy has no {path}.{name}"
            yield f"{path}.{name}", member, getattr(theirs, name)
            if isinstance(member, ModuleType | type):
                yield from members(member, getattr(theirs, name), f"{path}.{name}")


def parameter_names(function):
    """Compiled functions give their signature only in their docstring."""
    documented = re.findall(r"^\s*[\w.]+\((.*)\)(?: ->.*)?$", function.__doc__ or "", re.MULTILINE)
    with suppress(ValueError):
        documented.append(str(inspect.signature(function)))
    return re.findall(r"\w+", " ".join(documented))


def test_the_stand_in_has_only_names_and_keywords_that_cupy_has(cupy):
    with emulated_cupy() as stand_in:
        found = list(members(stand_in, cupy, "cupy"))
        found += members(type(stand_in.get_default_memory_pool()), cupy.cuda.MemoryPool, "pool")
    assert len(found) > 40
    for path, ours, theirs in found:
        if isinstance(ours, int):
            assert ours == theirs, path
        elif callable(ours) and not path.endswith(("__exit__", "__getitem__")):
            names = [name for name in inspect.signature(ours).parameters if name[0] != "_"]
            assert set(names) - {"self"} <= set(parameter_names(theirs)), path


def test_cupy_keeps_our_choice_of_standard(cupy):
    assert cupy._core.core.assemble_cupy_compiler_options(COMPILER_OPTIONS) == COMPILER_OPTIONS


def test_real_arrays_slice_and_change_type_as_the_plan_needs(cupy):
    """An array over a made-up address needs no GPU, so long as nothing reads it."""
    address, size = 2**20, 2**33
    pointer = cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(address, size, None, 0), 0)
    workspace = cupy.ndarray((size,), np.uint8, pointer)
    part = workspace[2**32 : 2**32 + 400].view(np.float32)[10:30]
    assert (part.shape, part.data.ptr) == ((20,), address + 2**32 + 40)
    assert workspace[:0].view(np.float32).shape == (0,)


def test_real_cupy_with_no_driver_is_explained(cupy):
    if cupy.cuda.runtime.driverGetVersion():
        pytest.skip("this machine has a driver")
    with pytest.raises(GpuUnavailable, match="no NVIDIA driver"):
        CudaBackend()


def test_real_cupy_loads_with_a_home_that_cannot_be_written(cupy, tmp_path):
    (tmp_path / "home").touch()
    environment = os.environ | {"HOME": str(tmp_path / "home")}
    environment.pop("CUPY_CACHE_DIR", None)
    script = "from cupresso.backends.cuda.runtime import device; device._import_cupy()"
    subprocess.run([sys.executable, "-Pc", script], env=environment, check=True)

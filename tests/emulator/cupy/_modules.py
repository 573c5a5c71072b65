"""Modules of kernels, whose launches are checked against the kernels' parameters."""

import re
import weakref
from typing import NamedTuple

import numpy as np

from . import _compilers, _scheduler
from ._arrays import ndarray
from ._machine import (
    Fault,
    current,
    current_stream,
    expect_device,
    forbid_under_capture,
    machine,
    need_driver_memory,
)

_DTYPES = {
    "float": np.float32,
    "bfloat16": np.uint16,
    "int": np.int32,
    "unsigned": np.uint32,
    "unsigned char": np.uint8,
}


class _Parameter(NamedTuple):
    type_name: str
    name: str

    @property
    def dtype(self):
        return np.dtype(_DTYPES[self.type_name.removeprefix("const ").removesuffix("*")])

    @property
    def is_pointer(self):
        return self.type_name.endswith("*")


class RawModule:
    def __init__(self, code=None, *, options=()):
        if not isinstance(options, tuple):
            raise Fault("options must be a tuple")
        self._code = code
        self._options = options

    def get_function(self, name):
        forbid_under_capture("compilation")
        if machine.nvrtc_major >= 13 and machine.capability < (7, 5):
            raise Exception("nvrtc: error: invalid value for --gpu-architecture (-arch)")
        if machine.nvrtc_major > machine.driver_version // 1000:
            raise RuntimeError("CUDA_ERROR_INVALID_IMAGE: device kernel image is invalid")
        need_driver_memory()
        pattern = rf'extern "C" __global__ void (?:__launch_bounds__\((\d+).*?\) )?{name}\((.*?)\)'
        bound, declared = re.search(pattern, self._code, re.DOTALL).groups()
        parameters = [_Parameter(*text.strip().rsplit(" ", 1)) for text in declared.split(",")]
        # The back end chooses these only for cards that have them.
        is_recent = "bfloat16*" in declared or "TensorSums" in self._code
        for architecture in machine.architectures:
            if architecture >= 80 or not is_recent:
                _compilers.check_with_nvrtc(self._code, self._options, architecture)
        types = [parameter.type_name for parameter in parameters]
        library = _compilers.build_kernel(
            self._code, name, types, machine.checked, machine.capability
        )
        machine.sources.append(self._code)
        module = _scheduler.Module(name, self._code, library, machine.checked)
        return RawKernel(module, parameters, int(bound or 1024))


class RawKernel:
    def __init__(self, _module, _parameters, _max_threads):
        self._module = _module
        self._parameters = _parameters
        self._max_threads = _max_threads
        self._device = current.device

    def __call__(self, grid, block, args):
        name, stream = self._module.name, current_stream()
        expect_device(self._device, "a kernel")
        (blocks,), (threads,) = grid, block
        if not (0 < blocks < 2**31 and 0 < threads <= self._max_threads):
            raise Fault(f"{name}: cannot launch {blocks} blocks of {threads} threads")
        if len(args) != len(self._parameters):
            raise Fault(f"{name}: expected {len(self._parameters)} arguments but got {len(args)}")

        run = _scheduler.Run(self._module, blocks, threads)
        for parameter, value in zip(self._parameters, args, strict=True):
            kind = ndarray if parameter.is_pointer else np.generic
            if not isinstance(value, kind) or value.dtype != parameter.dtype:
                raise Fault(f"{name}: wrong type of argument for {' '.join(parameter)}")
            if parameter.is_pointer:
                expect_device(value._allocation.device, "memory")
                run.add_array(value._host, writable=not parameter.type_name.startswith("const "))
                run.allocations.append(weakref.ref(value._allocation))
            else:
                run.add_scalar(value)
        if stream._captured is None:
            machine.kernel_launches += 1
        stream._enqueue(run)

"""What the kernels need to know about the processor."""

import os
from dataclasses import dataclass, field
from functools import cache

import llvmlite.binding as llvm

from ..cores import usable_cores


@dataclass(frozen=True)
class Machine:
    triple: str
    processor: str
    features: str
    lanes: int  # floats in a vector
    registers: int  # vector registers
    has_bfloat16: bool = False  # Without the instructions, bfloat16 is emulated.
    # This may decide how work is partitioned, but must not affect any kernel's code or result.
    threads: int = field(default=1, compare=False, repr=False)

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    def lanes_for(self, count: int) -> int:
        """Return the widest vector that fits in `count` elements, so the last one can overlap."""
        lanes = self.lanes
        while lanes > count:
            lanes //= 2
        return lanes


@cache
def host_machine(lanes: int | None = None) -> Machine:
    """Describe this processor. `lanes` overrides the width, and LLVM splits wider vectors."""
    triple, features = llvm.get_process_triple(), llvm.get_host_cpu_features()
    native = 16 if features.get("avx512f") else 8 if features.get("avx") else 4
    # Only AVX-512 and NEON have 32 registers.
    small = lanes == 8 if lanes else triple.startswith("x86_64") and native < 16
    processor = llvm.get_host_cpu_name()
    lanes, registers = lanes or native, 16 if small else 32
    has_bfloat16 = lanes == 16 and bool(features.get("avx512bf16"))
    return Machine(triple, processor, features.flatten(), lanes, registers, has_bfloat16)


def default_threads() -> int:
    """Return OMP_NUM_THREADS if it is set, as for Caffe's BLAS, or else the usable cores."""
    setting = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    if setting.isdecimal() and int(setting) > 0:
        return int(setting)
    return usable_cores()

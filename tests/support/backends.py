"""Every back end that the conformance suite runs, by name."""

from functools import cache

import numpy as np

from cupresso.backends.reference import ReferenceBackend

CPU_WIDTHS = ["cpu-16", "cpu-8", "cpu-4"]
NAMES = ["reference", *CPU_WIDTHS, "cuda"]


@cache
def backend_named(name):
    if name == "reference":
        return ReferenceBackend()
    if name == "float64":
        return ReferenceBackend(np.float64)
    if name == "cuda":
        from support.gpu import cuda_backend

        return cuda_backend()

    from cupresso.backends.cpu import CpuBackend

    return CpuBackend(lanes=None if name == "cpu" else int(name.removeprefix("cpu-")))


def pretend_bfloat16(monkeypatch, has_instructions=True):
    """Nets that ask for bf16 get it or not, whatever the processor. One without emulates it."""
    from cupresso.backends.cpu import CpuBackend

    answer = property(lambda backend: has_instructions, lambda backend, value: None)
    monkeypatch.setattr(CpuBackend, "has_bfloat16", answer)

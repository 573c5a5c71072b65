"""One contender in a process of its own, so that no thread of one spins while another is timed.

Usage: contender.py NAME SOLVER. For each number on standard input, it runs that many training
steps and prints the mean milliseconds of one. For 0 it prints its peak memory in megabytes.
"""

import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from cupresso.protos.prototxt import read_solver


def training_step(name: str, path: str) -> Callable[[], Any]:
    if name == "cupresso":
        from cupresso.backends.cpu import CpuBackend
        from cupresso.engine.solver import Solver

        lanes = 8 if os.environ.get("ATEN_CPU_CAPABILITY") == "avx2" else None
        return Solver(read_solver(path), CpuBackend(lanes=lanes)).step

    import torch
    from torch_peer import TorchTrainer

    torch.set_flush_denormal(True)
    trainer = TorchTrainer(read_solver(path), "cpu", channels_last="contiguous" not in name)
    if "compiled" in name:
        trainer.model = torch.compile(trainer.model)
    return trainer.step


def peak_megabytes() -> float:
    """getrusage would not do: its figure starts from the parent's."""
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


def main() -> None:
    step = training_step(*sys.argv[1:])
    step()
    for count in map(int, sys.stdin):
        if count == 0:
            step()  # PyTorch makes its momentum only at the end of the first.
            print(peak_megabytes(), flush=True)
            continue
        for _ in range(min(3, count // 3)):  # to fill the caches, which a long step does itself
            step()
        start = time.perf_counter()
        for _ in range(count):
            step()
        print(1000 * (time.perf_counter() - start) / count, flush=True)


if __name__ == "__main__":
    main()

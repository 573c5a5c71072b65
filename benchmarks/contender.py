"""One contender in a process of its own, so that no thread of one spins while another is timed.

Usage: contender.py NAME SOLVER. For each number on standard input, it runs that many training
steps and prints the mean milliseconds of one.
"""

import sys
import time
from collections.abc import Callable
from typing import Any

from cupresso.protos.prototxt import read_solver


def training_step(name: str, path: str) -> Callable[[], Any]:
    if name == "cupresso":
        from cupresso.backends.cpu import CpuBackend
        from cupresso.engine.solver import Solver

        return Solver(read_solver(path), CpuBackend()).step

    import torch
    from torch_peer import TorchTrainer

    torch.set_flush_denormal(True)
    trainer = TorchTrainer(read_solver(path), "cpu", channels_last="contiguous" not in name)
    if "compiled" in name:
        trainer.model = torch.compile(trainer.model)
    return trainer.step


def main() -> None:
    step = training_step(*sys.argv[1:])
    for line in sys.stdin:
        for _ in range(3):
            step()
        start = time.perf_counter()
        for _ in range(int(line)):
            step()
        print(1000 * (time.perf_counter() - start) / int(line), flush=True)


if __name__ == "__main__":
    main()

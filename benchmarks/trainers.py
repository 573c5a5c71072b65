"""What workers time for training. Each function imports only its own framework."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from cupresso.protos.prototxt import read_solver


def cupresso_step(solver: str, lanes: int | None = None) -> Callable[[], Any]:
    """Return the step of `caffe train`. `lanes` overrides the number of floats in a vector."""
    from cupresso.backends.cpu import CpuBackend
    from cupresso.engine.solver.solver import Solver

    return Solver(read_solver(solver), CpuBackend(lanes=lanes)).step


def pytorch_step(solver: str, channels_last: bool, compiled: bool = False) -> Callable[[], Any]:
    import torch
    from torch_peer import TorchTrainer

    torch.set_flush_denormal(True)
    trainer = TorchTrainer(read_solver(solver), "cpu", channels_last)
    if compiled:
        trainer.model = torch.compile(trainer.model)
    # The peak of memory starts again here, since the set-up is our harness's and not PyTorch's.
    Path("/proc/self/clear_refs").write_text("5")
    return trainer.step

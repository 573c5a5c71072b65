"""What workers time for training. Each function imports only its own framework.

A step has the attribute `momentum`, which returns a sample of each parameter's. After the first
step, that is the gradient.
"""

from collections.abc import Callable, Iterable
from dataclasses import astuple
from functools import partial
from pathlib import Path
from typing import Any

from cupresso.protos.prototxt import read_solver

_SAMPLE = 1021  # elements of each parameter, at most


def cupresso_step(solver: str, lanes: int | None = None) -> Callable[[], Any]:
    """Return the step of `caffe train`. `lanes` overrides the number of floats in a vector."""
    from cupresso.backends.costs import Peaks
    from cupresso.backends.cpu import CpuBackend
    from cupresso.engine.solver.solver import Solver

    backend = CpuBackend(lanes=lanes)
    trainer = Solver(read_solver(solver), backend)

    def floor(peaks: list[float]) -> float:
        from cupresso.tools.actions.time import floors_of

        return sum(floors_of(trainer.executor, Peaks(*peaks)).values())

    step = partial(trainer.step)
    step.floor, step.peaks = floor, lambda: astuple(Peaks.measure(backend))
    step.momentum = lambda: _sample(map(backend.read, trainer.optimiser.arena.history_parts))
    return step


def pytorch_step(solver: str, channels_last: bool, **options: bool) -> Callable[[], Any]:
    """`options` go to `TorchTrainer`."""
    import torch
    from torch_peer import TorchTrainer

    torch.set_flush_denormal(True)
    # One process compiles many nets, and PyTorch may enter each by the same function.
    torch.compiler.config.recompile_limit = torch.compiler.config.accumulated_recompile_limit = 9999
    trainer = TorchTrainer(read_solver(solver), "cpu", channels_last, **options)
    torch.manual_seed(1)  # Both precisions then draw the same first batch and dropout.
    # The peak of memory starts again here, since the set-up is our harness's and not PyTorch's.
    Path("/proc/self/clear_refs").write_text("5")
    step = partial(trainer.step)
    step.momentum = lambda: _sample(trainer.momenta())
    return step


def _sample(arrays: Iterable[Any]) -> list[float]:
    flat = (array.reshape(-1) for array in arrays)
    return [x for values in flat for x in values[:: len(values) // _SAMPLE + 1].tolist()]

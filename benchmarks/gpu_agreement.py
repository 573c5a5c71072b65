"""The stage that trains a net on the card beside the cpu back end."""

import numpy as np
from gpu_stage import Note
from numpy.typing import ArrayLike, NDArray

from cupresso.backends.backend import Backend
from cupresso.backends.cpu import CpuBackend
from cupresso.backends.cuda import CudaBackend
from cupresso.engine.solver.solver import Solver
from cupresso.protos.prototxt import read_solver

# Relative L2 errors. The worst case is loose, since rounding can change a pooling's argmax.
_LIMITS = {"loss": 1e-5, "gradients_at_the_median_step": 1e-4, "gradients_at_worst": 1e-2}
# TF32's 10-bit mantissa changes some argmaxes, and some signs before a ReLU, in every step.
_TF32_LIMITS = {"loss": 2e-3, "gradients_at_the_median_step": 1e-1, "gradients_at_worst": 3e-1}


def compare(note: Note, path: str, steps: int, tf32: bool) -> None:
    """Compare steps that start from the CPU's weights, since two free runs soon diverge."""
    card, limits = CudaBackend(uses_tf32=tf32), _TF32_LIMITS if tf32 else _LIMITS
    cpu, gpu, twin = (_solver(path, backend) for backend in (CpuBackend(2), card, card))
    losses, gradient_errors, repeats = [], [], True
    for _ in range(steps):
        for solver in (gpu, twin):
            card.write(
                solver.optimiser.arena.weights,
                cpu.session.backend.read(cpu.optimiser.arena.weights),
            )
        expected, actual, again = map(_step, (cpu, gpu, twin))
        losses.append({"cpu": cpu.window.mean(), "gpu": gpu.window.mean()})
        gradient_errors.append({name: _error(actual[name], expected[name]) for name in expected})
        repeats &= all(actual[name].tobytes() == again[name].tobytes() for name in actual)
        note(losses=losses, gradient_errors=gradient_errors, repeats_bit_for_bit=repeats)

    worst = [np.max([*step.values()]) for step in gradient_errors]
    errors = {
        "loss": float(np.max([_error(loss["gpu"], loss["cpu"]) for loss in losses])),
        "gradients_at_the_median_step": float(np.median(worst)),
        "gradients_at_worst": float(np.max(worst)),
    }
    agrees = all(errors[name] <= limit for name, limit in limits.items())
    parts = [f"{name.replace('_', ' ')} {error:.1e}" for name, error in errors.items()]
    summary = f"errors: {', '.join(parts)}" + ("" if repeats else "; two runs on the GPU differ")
    status = "passed" if agrees and repeats else "failed"
    note(status=status, summary=summary, errors=errors, limits=limits)


def _solver(path: str, backend: Backend) -> Solver:
    """Return a solver whose step leaves the gradient times the rate in the diffs."""
    source = read_solver(path)
    source.message.momentum = source.message.weight_decay = 0
    return Solver(source, backend)


def _step(solver: Solver) -> dict[str, NDArray[np.float32]]:
    solver.step()
    return {
        f"{layer.name} {index}": solver.session.backend.read(blob.diff)
        for layer in solver.net.layers
        for index, blob in enumerate(layer.blobs)
    }


def _error(actual: ArrayLike, expected: ArrayLike) -> float:
    expected = np.asarray(expected, np.float64)
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))

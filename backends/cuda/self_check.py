"""Compares a small case of each primitive with the CPU's, on a card that has not been met before.

A fault in a kernel, in the compiler or in the driver must be an error, and never a wrong training.
"""

import hashlib
import logging
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...errors import CupressoError
from ..backend import Backend
from ..cache import read_entry, write_entry
from ..ir.expr import Expr, Shape, exp, maximum
from ..ir.geometry import ConvGeometry, Window
from ..ir.loop import unrolled
from ..ir.precision import Precision
from ..ir.program import Program
from ..ir.tensor import Tensor, channels_last
from ..lowering import PlanOptions
from ..plan import Plan, Workspace
from .backend import CudaBackend
from .kernels import primitives

log = logging.getLogger(__name__)

# Of the norm of a result. The factors are small integers over 4, which TF32 and bf16 hold exactly.
_TOLERANCE = {Precision.FLOAT32: 1e-4, Precision.BF16: 1e-3}
_HALVING = Window((7, 6), (4, 3), (3, 3), (2, 2), (1, 1), (1, 1))
_SAME = Window((7, 6), (7, 6), (3, 3), (1, 1), (1, 1), (1, 1))
_POINTWISE = ConvGeometry(Window((7, 6), (7, 6), (1, 1), (1, 1), (0, 0), (1, 1)))


class SelfCheckFailed(CupressoError):
    """A kernel has given a wrong result on this card."""


class _Case(NamedTuple):
    name: str
    record: Callable[..., Sequence[Expr]]  # takes the program and the inputs
    shapes: Sequence[Shape]
    order: Callable[[int, int], Shape | None] = lambda number, rank: None  # of each input
    tunes: bool = False  # whether light kernels share launches, as in a training step


def check_once(gpu: CudaBackend, cpu: Backend, precision: Precision = Precision.FLOAT32) -> None:
    """Run the check, unless these kernels have passed it on this card, driver and compiler.

    Raises:
        SelfCheckFailed: A result differs. That is not remembered, so each start checks again.
    """
    if precision in gpu.checked:
        return
    facts = gpu.describe(), gpu.versions, precision.value, _source_digest()
    name = f"checked_{hashlib.sha256(repr(facts).encode()).hexdigest()[:32]}"
    if read_entry(name) is None:
        log.info("Checking the %s kernels against the CPU, once for this GPU", precision)
        for case in _bfloat16_cases() if precision is Precision.BF16 else _cases():
            _compare(case, gpu, cpu, precision)
        write_entry(name, b"passed")
    gpu.checked.add(precision)


def _cases() -> Iterator[_Case]:
    yield _Case("a map", lambda ops, x, y: [exp(x * y) + maximum(x, 0)], [(5, 36), (36,)])
    yield _Case("a sum", lambda ops, x: [ops.sum(x, 0), ops.sum(x, 1)], [(600, 64)])
    yield _Case("a maximum", lambda ops, x: [ops.max(x, 1), ops.argmax(x, 1)], [(9, 37)])
    yield _Case("a softmax", _softmax, [(9, 10)], tunes=True)
    yield _Case("a matmul", lambda ops, a, b: [ops.matmul(a, b)], [(37, 261), (261, 19)])
    yield _convolution("a convolution", 64, 128, ConvGeometry(_HALVING))
    yield _convolution("a depthwise convolution", 8, 8, ConvGeometry(_SAME, groups=8))
    yield _Case("pooling", _pool, [(2, 8, 7, 6)], lambda number, rank: channels_last(rank))
    yield _Case(
        "scatter_add",
        lambda ops, rows, index: [ops.scatter_add(rows, index * 2, 3)],
        [(300, 8), (300,)],
    )


def _bfloat16_cases() -> Iterator[_Case]:
    def record(ops: Program, x: Tensor, first: Tensor, weights: Tensor) -> Sequence[Expr]:
        y, geometry = ops.convolve(x, first, _POINTWISE), ConvGeometry(_SAME)
        return ops.convolve(y, weights, geometry), *ops.convolve_gradients(y, weights, y, geometry)

    shapes = (2, 8, 7, 6), (128, 8, 1, 1), (128, 128, 3, 3)
    yield _Case("a convolution in bf16", record, shapes)


def _convolution(name: str, inputs: int, outputs: int, geometry: ConvGeometry) -> _Case:
    def record(ops: Program, x: Tensor, dy: Tensor, weights: Tensor) -> Sequence[Expr]:
        return ops.convolve(x, weights, geometry), *ops.convolve_gradients(x, weights, dy, geometry)

    window = geometry.window
    images = (2, inputs, *window.input), (2, outputs, *window.output)
    shapes = *images, (outputs, inputs // geometry.groups, *window.kernel)
    return _Case(name, record, shapes, lambda n, rank: channels_last(rank) if n < 2 else None)


def _softmax(ops: Program, x: Tensor) -> Sequence[Expr]:
    powers = ops.map(exp(x))
    return [powers / ops.sum(powers, 1)]


def _pool(ops: Program, x: Tensor) -> Sequence[Expr]:
    (largest, indices), mean = ops.max_pool(x, _HALVING), ops.average_pool(x, _HALVING)
    return ops.pool_gradient(mean, _HALVING, indices), ops.pool_gradient(largest, _HALVING, None)


def _compare(case: _Case, gpu: CudaBackend, cpu: Backend, precision: Precision) -> None:
    (plan, found), (_, expected) = (_run(case, each, precision) for each in (gpu, cpu))
    for (tensor, ours), (_, theirs) in zip(found, expected, strict=True):
        error = np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)
        if not error <= _TOLERANCE[precision]:
            raise SelfCheckFailed(
                f"{gpu.describe()} computes {case.name} wrongly: the result of the "
                f"{_kernels_behind(tensor, plan)} differs from the CPU's by {error:.2g} of its "
                "norm. No net has been run on it. Try another driver or NVRTC, or use the CPU, "
                "and please report this message."
            )


def _run(
    case: _Case, backend: Backend, precision: Precision
) -> tuple[Plan, list[tuple[Tensor, NDArray[Any]]]]:
    ops, generator = Program(), np.random.default_rng(0)
    inputs = [
        Tensor.dense(shape, order=case.order(number, len(shape)), persistent=True)
        for number, shape in enumerate(case.shapes)
    ]
    results = [ops.keep(value) for value in case.record(ops, *inputs)]
    plan = Plan(ops, Workspace(backend), PlanOptions(tunes=case.tunes, precision=precision))
    plan.segments()
    for _ in range(2):  # The second time, small inputs go the way of a training step's.
        for tensor in inputs:
            backend.write(tensor, generator.integers(-4, 5, tensor.shape) / 4)
        plan.run()
    return plan, [(tensor, backend.read(tensor)) for tensor in results]


def _kernels_behind(result: Tensor, plan: Plan) -> str:
    needed, names = {result.buffer}, list[str]()
    for op in reversed(list(unrolled(plan.ops))):
        if any(tensor.buffer in needed for tensor in op.writes):
            needed.update(tensor.buffer for tensor in op.reads)
            names[:0] = [launch.name for launch in primitives.launches(op) if launch.blocks]
    names = list(dict.fromkeys(names))
    return f"kernel{'s' if names[1:] else ''} {', '.join(names)}"


@cache
def _source_digest() -> str:
    """Return a digest of the code that makes the kernels."""
    folders = [files(__package__).joinpath(name) for name in ("codegen", "kernels")]
    # A frozen program has only the .cuh files.
    found = (x for folder in folders if folder.is_dir() for x in folder.iterdir() if x.is_file())
    paths = sorted(found, key=str)
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()

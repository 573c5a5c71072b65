"""Fillers, which initialise parameters.

They are drawn on the host from MT19937, as in Caffe, so that a `random_seed` gives Caffe's own
weights for the uniform, xavier and positive_unitball fillers.
"""

from collections.abc import Callable
from dataclasses import dataclass
from math import ceil, prod, sqrt
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...backends.ir.expr import Shape
from ...protos import caffe_pb2 as pb
from ...protos.fields import given_fields

Generator = np.random.RandomState
Array = NDArray[Any]


@dataclass(frozen=True)
class Filler:
    spec: pb.FillerParameter

    @property
    def is_constant(self) -> bool:
        return self.spec.type == "constant"

    def values(self, shape: Shape, generator: Generator) -> NDArray[np.float32]:
        if prod(shape) == 0:
            return np.zeros(shape, np.float32)
        return np.asarray(KINDS[self.spec.type].draw(self.spec, shape, generator), np.float32)

    def problem(self, shape: Shape) -> str | None:
        """Return why this cannot fill a blob of `shape`, or None. The type must be known."""
        spec = self.spec
        if spec.sparse != -1 and spec.type != "gaussian":
            return f'sparse needs the "gaussian" filler, not "{spec.type}".'
        if spec.sparse < -1 or (spec.sparse >= 0 and spec.sparse > (shape or (0,))[0]):
            return f"sparse is {spec.sparse}, but must lie between 0 and the number of outputs."
        if spec.type == "uniform" and not spec.min <= spec.max:
            return f"the filler's min of {spec.min:g} is above its max of {spec.max:g}."
        if spec.type == "gaussian" and not spec.std > 0:
            return f"the filler's std is {spec.std:g}, but must be positive."
        if spec.type == "bilinear" and (len(shape) != 4 or shape[2] != shape[3]):
            return f"the bilinear filler needs square 2-D kernels, not a blob of shape {shape}."
        if spec.type in ("dirac", "whitening") and len(shape) < 2:
            return f"the {spec.type} filler needs a matrix or filters, not a blob of shape {shape}."
        if spec.type == "whitening" and shape[0] > (most := 2 * prod(shape[1:])):
            return f"the whitening filler gives at most {most} outputs here, not {shape[0]}."
        return None

    def ignored(self) -> list[str]:
        """Return the given settings that this type of filler does not read."""
        used = ("type", "sparse", *KINDS[self.spec.type].settings)
        return [name for name in given_fields(self.spec) if name not in used]


def _between(low: float, high: float, shape: Shape, generator: Generator) -> Array:
    values = generator.randint(0, 2**32, shape, np.uint32).astype(np.float32)
    values *= np.float32(2**-32)
    values *= np.float32(high - low)
    values += np.float32(low)
    return values


def _fan(spec: pb.FillerParameter, shape: Shape) -> float:
    count = prod(shape)
    fan_in, fan_out = (count / (*shape, 1, 1)[axis] for axis in (0, 1))
    choices = {spec.FAN_IN: fan_in, spec.FAN_OUT: fan_out, spec.AVERAGE: (fan_in + fan_out) / 2}
    return choices[spec.variance_norm]


def _constant(spec: pb.FillerParameter, shape: Shape, generator: Generator) -> Array:
    return np.full(shape, spec.value, np.float32)


def _uniform(spec: pb.FillerParameter, shape: Shape, generator: Generator) -> Array:
    return _between(spec.min, spec.max, shape, generator)


def _gaussian(spec: pb.FillerParameter, shape: Shape, generator: Generator) -> Array:
    values = generator.normal(spec.mean, spec.std, shape)
    if spec.sparse >= 0:
        return values * (generator.random_sample(shape) < spec.sparse / shape[0])
    return values


def _positive_unitball(spec: pb.FillerParameter, shape: Shape, generator: Generator) -> Array:
    values = _between(0, 1, shape, generator)
    return np.asarray(values / values.sum(tuple(range(1, len(shape))), keepdims=True))


def _xavier(spec: pb.FillerParameter, shape: Shape, generator: Generator) -> Array:
    limit = sqrt(3 / _fan(spec, shape))
    return _between(-limit, limit, shape, generator)


def _msra(spec: pb.FillerParameter, shape: Shape, generator: Generator) -> Array:
    return generator.normal(0, sqrt(2 / _fan(spec, shape) / (1 + spec.alpha**2)), shape)


def _orthogonal(spec: pb.FillerParameter, shape: Shape, generator: Generator) -> Array:
    rows = prod(shape[:1])
    columns = prod(shape) // rows
    q, r = np.linalg.qr(generator.normal(size=(max(rows, columns), min(rows, columns))))
    q *= np.sign(np.diag(r))  # Without this, some directions would be likelier than others.
    return np.reshape(q if rows >= columns else q.T, shape)


def _dirac(spec: pb.FillerParameter, shape: Shape, generator: Generator) -> Array:
    values, copied = _xavier(spec, shape, generator), np.arange(min(shape[:2]))
    values[copied] = 0
    values[copied, copied, *(np.full_like(copied, side // 2) for side in shape[2:])] = 1
    return values


def _bilinear(spec: pb.FillerParameter, shape: Shape, generator: Generator) -> Array:
    side = shape[3]
    ramp = 1 - np.abs(np.arange(side) - (side - 1) / 2) / ceil(side / 2)
    return np.broadcast_to(np.outer(ramp, ramp), shape)


@dataclass(frozen=True)
class _Kind:
    draw: Callable[[pb.FillerParameter, Shape, Generator], Array]
    settings: tuple[str, ...] = ()


KINDS = {
    "constant": _Kind(_constant, ("value",)),
    "uniform": _Kind(_uniform, ("min", "max")),
    "gaussian": _Kind(_gaussian, ("mean", "std")),
    "positive_unitball": _Kind(_positive_unitball),
    "xavier": _Kind(_xavier, ("variance_norm",)),
    "msra": _Kind(_msra, ("variance_norm", "alpha")),
    "orthogonal": _Kind(_orthogonal),
    "dirac": _Kind(_dirac),
    "whitening": _Kind(_orthogonal),  # until a solver computes it from its data
    "bilinear": _Kind(_bilinear),
}

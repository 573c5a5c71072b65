"""The base class of all layers, and the types of its interface."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, ClassVar, Generic, TypeVar

from ...backends.backend import Backend
from ...backends.ir.expr import Expr, Shape
from ...backends.ir.program import Program
from ...backends.ir.random import RandomKey
from ...backends.ir.tensor import Tensor
from ...errors import CupressoError, about_layer
from ...formats.models.blobs import StoredBlob
from ...protos import caffe_pb2 as pb
from ...protos.place import SourceLocation
from ...spelling import did_you_mean
from .blob import Blob, shape_problem
from .context import Context
from .fillers import KINDS, Filler

log = logging.getLogger(__name__)

Gradients = Sequence[Expr | None]
SavedT = TypeVar("SavedT")


@dataclass(frozen=True)
class Count:
    """How many bottoms or tops a layer takes."""

    least: int
    most: int | None

    def __contains__(self, count: int) -> bool:
        return self.least <= count and (self.most is None or count <= self.most)

    def __str__(self) -> str:
        if self.most is None:
            return f"at least {self.least}"
        return str(self.least) if self.least == self.most else f"{self.least} to {self.most}"


def exactly(count: int) -> Count:
    return Count(count, count)


def at_least(count: int) -> Count:
    return Count(count, None)


@dataclass(frozen=True)
class Forward(Generic[SavedT]):
    """The tops of a forward pass, and the values that it saves for its backward pass."""

    tops: Sequence[Expr]
    saved: SavedT


@dataclass(frozen=True)
class RecordedForward(Forward[Any]):
    """A `Forward` in which every top is a tensor."""

    tops: Sequence[Tensor]


@dataclass(frozen=True)
class BackwardContext(Generic[SavedT]):
    """The bottoms, tops and saved values of a forward pass, and the gradient of each top."""

    bottoms: Sequence[Tensor]
    tops: Sequence[Tensor]
    gradients: Sequence[Tensor]
    saved: SavedT = None  # type: ignore[assignment]
    is_edited: bool = False  # A script may have written to the blobs since the forward pass.


@dataclass(frozen=True)
class FanIn:
    """With a parameter reshaped to `shape`, the weights of one output lie along `axes`."""

    shape: Shape
    axes: tuple[int, ...]


@dataclass(frozen=True)
class Affine:
    """x * gain + shift. Each is a scalar or (channels,)."""

    gain: Expr
    shift: Expr

    def then(self, other: "Affine") -> "Affine":
        return Affine(self.gain * other.gain, self.shift * other.gain + other.shift)


class Layer:
    """`forward` and `backward` record operations, once for each plan; they do not compute.

    A bottom is never overwritten, even by an in-place layer. Recording changes nothing on the
    layer, so passes may be recorded in any order: `forward` returns what `backward` needs.
    """

    bottom_count: ClassVar[Count] = exactly(1)
    top_count: ClassVar[Count] = exactly(1)
    settings: ClassVar[tuple[str, ...]] = ()  # the blocks that it reads, such as "relu_param"
    shares_bottom: ClassVar[bool] = False  # to Python, its tops are its bottom's own memory
    is_loss: ClassVar[bool] = False  # its first top has weight 1, and needs no name

    # A script may write to blobs between the passes. These say which of them Caffe's backward pass
    # reads as they are then. It has private copies of the others.
    rereads_bottoms = slice(None)
    rereads_tops = False

    def __init__(self, spec: pb.LayerParameter, place: SourceLocation, context: Context) -> None:
        self.spec = spec
        self.place = place
        self.context = context
        self.blobs: list[Blob] = []
        self.state: list[Blob] = []  # what one pass leaves for the next; a resume restores it
        self.rng_stream = context.session.new_rng_stream()

    def setup(self, shapes: Sequence[Shape]) -> None:
        """Check the settings and add the parameters, given the initial shapes of the bottoms."""

    def forward(self, ops: Program, bottoms: Sequence[Tensor]) -> Sequence[Expr] | Forward[Any]:
        """Return the tops, or a `Forward` whose `saved` comes back as `context.saved`.

        Shapes may differ from those at set-up, so this is where to check them.
        """
        raise NotImplementedError

    def backward(self, ops: Program, context: BackwardContext[Any]) -> Gradients:
        """Return the gradient of each bottom, then of each parameter, with None for a missing one.

        Give them all, since those that the net does not need are pruned. Trailing Nones may be left
        out.
        """
        return []

    def record(self, ops: Program, bottoms: Sequence[Tensor]) -> RecordedForward:
        """Record `forward`, check the shape of each top and store it in a tensor."""
        result = self.forward(ops, bottoms)
        tops, saved = (result.tops, result.saved) if isinstance(result, Forward) else (result, None)
        for top in tops:
            self.checked_shape(top.shape)
        return RecordedForward([ops.map(top) for top in tops], saved)

    def resize_state(self, shapes: Sequence[Shape]) -> None:
        """Resize `state` for bottoms of these shapes. Call this before a pass runs."""

    @property
    def input_tensors(self) -> list[Tensor]:
        """Return the tensors that a data layer takes as its bottoms. Other layers have none."""
        return []

    @property
    def starts_backward(self) -> bool:
        """Return whether the layers above must compute gradients for this one's parameters."""
        return any(blob.lr_mult for blob in self.blobs)

    def affine(self, ops: Program) -> Affine | None:
        """Return the layer as an affine map, if it can be folded into a convolution before it."""
        return None

    def can_load(self, index: int, stored: StoredBlob) -> bool:
        """Return whether a stored blob has a shape that suits this parameter."""
        return stored.fits(self.blobs[index].shape)

    def fan_in(self, index: int) -> FanIn:
        """Group a parameter for `max_norm`. Override this if its first axis is not the outputs."""
        shape = self.blobs[index].shape
        return FanIn((prod(shape[:1]), prod(shape[1:])), (1,))

    def fill(self) -> None:
        """Initialise the parameters that have no values yet."""
        for blob in self.blobs:
            if blob.filler and not blob.owner.is_filled:
                values = blob.filler.values(blob.shape, self.context.session.generator)
                self.backend.write(blob.data, values)
                blob.owner.is_filled = True
            elif blob.filler and blob.owner is not blob and self.is_training:
                # Caffe fills a parameter before it shares it, which moves the generator on.
                blob.filler.values(blob.shape, self.context.session.generator)

    @property
    def name(self) -> str:
        return self.spec.name

    @property
    def backend(self) -> Backend:
        return self.context.session.backend

    @property
    def is_in_place(self) -> bool:
        return self.spec.bottom[:1] == self.spec.top[:1]

    @property
    def is_training(self) -> bool:
        return self.spec.phase == pb.TRAIN

    @property
    def random_key(self) -> RandomKey:
        """Return a key for random numbers that are new at each pass, and repeat after a resume."""
        return RandomKey(self.context.session.seed_tensor, self.rng_stream, self.context.passes)

    def add_blob(self, shape: Shape, filler: pb.FillerParameter | None = None) -> Blob:
        self.blobs.append(Blob(self.checked_shape(shape), self.filler(filler, shape)))
        return self.blobs[-1]

    def filler(self, spec: pb.FillerParameter | None, shape: Shape) -> Filler:
        filler = Filler(pb.FillerParameter() if spec is None else spec)
        kind = filler.spec.type
        if kind not in KINDS:
            raise self.error(f'unknown filler type "{kind}".{did_you_mean(kind, KINDS)}')
        if problem := filler.problem(shape):
            raise self.error(problem)
        if ignored := filler.ignored():
            self.warn(f'a filler of type "{kind}" ignores {" and ".join(ignored)}.')
        return filler

    def checked_shape(self, sizes: Sequence[int]) -> Shape:
        shape = tuple(sizes)
        if problem := shape_problem(shape):
            raise self.error(problem)
        return shape

    def axis(self, axis: int, shape: Shape) -> int:
        """Return `axis` as an index from 0. An axis of -1 is the last."""
        if not -len(shape) <= axis < len(shape):
            raise self.error(f"there is no axis {axis} in a bottom of shape {shape}.")
        return axis % len(shape)

    def about(self, message: str, *fields: str) -> str:
        """Prefix `message` with the file, the line of `fields`, and the layer's name."""
        place = self.place
        for name in fields:
            place = place.child(name)
        return about_layer(place, self.name, message)

    def error(self, message: str, *fields: str) -> CupressoError:
        return CupressoError(self.about(message, *fields))

    def warn(self, message: str, *fields: str) -> None:
        """Warn once for each net, since a generated net may repeat a mistake in many layers."""
        if message not in self.context.warnings:
            self.context.warnings.add(message)
            log.warning("%s", self.about(message, *fields))

"""A net that grows layer by layer, and knows the values in each of its blobs."""

import random
from dataclasses import dataclass, field
from math import prod

import numpy as np

from cupresso.protos import caffe_pb2 as pb

from support.random_nets.conditioning import (
    FilterProbe,
    Probe,
    exact,
    is_well_conditioned,
    rounded,
)

# Caffe's other layers write their bottom's diff whatever propagate_down says (Softmax, BatchNorm,
# LRN, MVN, LSTM), use it as scratch space (Scale, HingeLoss) or share it with the top (Reshape).
# A Split below then adds that in. The same goes for lr_mult: 0 and their parameters.
OBEY_PROPAGATE_DOWN = {
    *("Convolution", "Deconvolution", "InnerProduct", "Bias", "PReLU", "Eltwise", "Pooling"),
    *("ReLU", "Sigmoid", "TanH", "EuclideanLoss", "SoftmaxWithLoss"),
}
# Caffe's Scale can overwrite a shared gradient, and its recurrent layers share only the first step.
MAY_SHARE_OR_FREEZE = {"Convolution", "Deconvolution", "InnerProduct", "Bias", "PReLU", "Embed"}
LARGEST_BOTTOM = 6000


class IllConditionedError(Exception):
    """The layer does not suit the values of its bottoms, so another is drawn."""


@dataclass(eq=False)
class Blob:
    name: str
    versions: np.ndarray
    is_open: bool = True  # later layers may read it
    is_trainable: bool = False  # something at or below it learns
    shares_diff: bool = False  # in Caffe, with a blob below it

    @property
    def values(self):
        return self.versions[0]

    @property
    def shape(self):
        return self.values.shape

    @property
    def rank(self):
        return len(self.shape)


@dataclass(eq=False)
class Step:
    spec: pb.LayerParameter
    bottoms: list
    tops: list
    probe: Probe | FilterProbe


@dataclass
class Draft:
    """Every layer is out of place here. `folder` takes the files that layers read."""

    seed: int
    folder: object
    force_backward: bool
    inputs: list = field(default_factory=list)
    steps: list = field(default_factory=list)

    def __post_init__(self):
        # Both streams stay the same from one release of Python and of NumPy to the next.
        self._choices = random.Random(self.seed)
        self.random = np.random.RandomState(self.seed)
        self.phase = self.one_of("TRAIN", "TEST")

    def chance(self, probability):
        return self._choices.random() < probability

    def between(self, least, most):
        return least + int(self._choices.random() * (most - least + 1))

    def one_of(self, *choices):
        return choices[self.between(0, len(choices) - 1)]

    def maybe(self, *choices):
        """None leaves a setting at its default."""
        return self.one_of(*choices) if self.chance(0.6) else None

    def spelt(self, axis, rank, default=None):
        """One of the ways to name an axis."""
        return self.one_of(axis, axis - rank, *[None] * (axis == default))

    def shape(self, rank):
        sizes = [self.between(1, 7 if rank < 5 else 4) for _ in range(rank)]
        if rank > 1:
            # Some channels span several vectors and a part of one.
            wide = self.one_of(16, 19, 36) if rank < 5 and self.chance(0.15) else 0
            sizes[:2] = self.between(1, 4), wide or self.between(1, 8)
        return tuple(sizes)

    def uniform(self, shape, low=-2, high=2):
        return np.asarray(self.random.uniform(low, high, shape), np.float32)

    def given(self, values):
        """An input for one reader, such as labels."""
        self.inputs.append(Blob(f"in{len(self.inputs)}", exact(values), is_open=False))
        return self.inputs[-1]

    def fresh(self, shape, low=-2, high=2, zeros=False):
        """New data. Without force_backward it gets a gradient only if it is a Parameter."""
        values = self.uniform(shape, low, high)
        if zeros:
            values = values * (self.uniform(shape) > -1)
        if self.chance(0.1 if self.force_backward else 0.6):
            settings = {"parameter_param": {"shape": {"dim": shape}}}
            (blob,) = self.add("Parameter", [], parameters=[values], copies=True, **settings)
            blob.shares_diff = True
        else:
            blob = self.given(values)
        blob.versions, blob.is_open = rounded(blob.versions, self.random, keep_zeros=True), True
        return blob

    def existing(self, suits):
        """Mostly the newest blob that suits. Any other makes a branch."""
        blobs = [*self.inputs, *(top for step in self.steps for top in step.tops)]
        blobs = [x for x in blobs if x.is_open and x.values.size <= LARGEST_BOTTOM and suits(x)]
        if not blobs:
            return None
        return blobs[-1] if self.chance(0.7) else self.one_of(*blobs)

    def pick(self, ranks=(1, 2, 3, 4, 4, 4, 5), suits=None):
        if found := self.existing(lambda x: x.rank in ranks and (not suits or suits(x))):
            return found
        return self.fresh(self.shape(self.one_of(*ranks)), zeros=not suits and self.chance(0.3))

    def shaped(self, shape, but=None, suits=lambda _: True):
        found = self.existing(lambda x: x.shape == tuple(shape) and x is not but and suits(x))
        return found or self.fresh(tuple(shape))

    def add(self, kind, bottoms, tops=1, *, parameters=None, copies=False, **settings):
        """Returns the tops. `copies` says that the layer does no arithmetic that rounds."""
        name = f"layer{len(self.steps)}"
        spec = pb.LayerParameter(name=name, type=kind, bottom=[x.name for x in bottoms], **settings)
        spec.top.extend(f"top{len(self.steps)}{letter}" for letter in "abcd"[:tops])
        versions = [x.versions for x in bottoms]
        if kind == "Filter":
            probe = FilterProbe(versions)
        else:
            probe = Probe(spec, versions, lambda s: self._parameters(s, parameters), self.phase)
        # No gradient is near zero, so that none hides a kink.
        dys = [self.uniform(s, 0.5, 1.5) * np.sign(self.uniform(s)) for s in probe.top_shapes]
        outcome = probe.run([exact(dy) for dy in dys])
        if not all(map(is_well_conditioned, outcome.tops + outcome.gradients)):
            raise IllConditionedError
        if not copies and not all(1e-2 < np.abs(y[0]).max() < 1e4 for y in outcome.tops):
            raise IllConditionedError
        # Standardising two values leaves next to no slope, and the noise in dy cancels with it.
        if kind in ("BatchNorm", "MVN") and 0 < np.abs(outcome.gradients[0][0]).max() < 1e-2:
            raise IllConditionedError

        if not spec.param:
            self._restrict_backward(spec, len(probe.parameters))
        rates = [entry.lr_mult for entry in spec.param] or [1] * len(probe.parameters)
        learns = any(rates) or any(x.is_trainable for x in bottoms)
        blobs = [
            Blob(top, y if copies else rounded(y, self.random), is_trainable=learns)
            for top, y in zip(spec.top, outcome.tops, strict=True)
        ]
        self.steps.append(Step(spec, list(bottoms), blobs, probe))
        return blobs

    def attempt(self, recipe):
        """Whether the recipe's layers were well conditioned. If not, the net is as it was."""
        inputs, steps = len(self.inputs), len(self.steps)
        try:
            recipe(self)
        except IllConditionedError:
            del self.inputs[inputs:], self.steps[steps:]
            return False
        return True

    def readers(self, blob):
        return [step for step in self.steps for bottom in step.bottoms if bottom is blob]

    def _parameters(self, shapes, given):
        if given is not None:
            return [np.reshape(array, shape) for array, shape in zip(given, shapes, strict=True)]
        # These keep a top about as large as its bottom.
        bounds = [1.5 / np.sqrt(prod(shape[1:])) for shape in shapes]
        return [self.uniform(s, -bound, bound) for s, bound in zip(shapes, bounds, strict=True)]

    def _restrict_backward(self, spec, parameter_count):
        if spec.type in OBEY_PROPAGATE_DOWN and self.chance(0.15):
            spec.propagate_down.extend(self.chance(0.5) for _ in spec.bottom)
            if spec.type == "SoftmaxWithLoss":
                spec.propagate_down[1] = False
        if spec.type in MAY_SHARE_OR_FREEZE:
            for index in range(parameter_count):
                rate = self.one_of(0, 2) if self.chance(0.2) else None
                spec.param.add(name=f"{spec.name}.{index}", lr_mult=rate, decay_mult=self.maybe(0))

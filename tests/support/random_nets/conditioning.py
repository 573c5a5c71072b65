"""Tells where float32 can be trusted to 1e-4, before anything runs in float32.

Each array is computed in float64, once as it is and six times with noise wherever float32 would
round. The noise is a hundred times that rounding and comes in opposite pairs, so what lies near a
kink or a tie falls on both sides of it. Layers that only select and copy add none, so the ties
that both sides hold exactly, such as the zeros of a ReLU in a MAX window, stay ties and are judged.
"""

from dataclasses import dataclass

import numpy as np

from cupresso.protos import caffe_pb2 as pb

from support.nets import LayerHarness

NOISE = 1e-5
PAIRS = 3
VERSIONS = 1 + 2 * PAIRS
GREATEST_GAIN = 20  # an array may magnify the noise this much, and still be well conditioned


def exact(array):
    """The versions of an array that has no noise. They lie along a new first axis."""
    return np.stack([np.asarray(array, np.float64)] * VERSIONS)


def rounded(versions, random, keep_zeros=False):
    """The noise follows the size of the whole array, as that of a Winograd convolution does."""
    draws = random.standard_normal((PAIRS, *versions.shape[1:]))
    size = np.abs(versions[0]) if keep_zeros else np.sqrt(np.mean(versions[0] ** 2))
    return versions + NOISE * size * np.concatenate([0 * draws[:1], draws, -draws])


def rounded_gradient(versions, random):
    """One that has cancelled within its layer has the rounding of the terms, in no pattern."""
    if is_well_conditioned(versions):
        return rounded(versions, random)
    terms = least_norm(versions) * GREATEST_GAIN / np.sqrt(versions[0].size)
    return rounded(versions + terms, random) - terms


def least_norm(versions):
    """The norm below which an array with this much noise is what a cancellation has left."""
    spread = max(np.linalg.norm(version - versions[0]) for version in versions[1:])
    return spread / (NOISE * GREATEST_GAIN)


def is_well_conditioned(versions):
    return bool(np.isfinite(versions).all()) and least_norm(versions) <= np.linalg.norm(versions[0])


@dataclass
class Outcome:
    """Lists of versions."""

    tops: list
    gradients: list
    parameters: list  # after the pass
    parameter_gradients: list


class Probe:
    """One layer in float64. It steers the generator and judges nothing: Caffe does that."""

    def __init__(self, spec, bottoms, draw_parameters, phase):
        alone = pb.LayerParameter()
        alone.CopyFrom(spec)
        for name in ("bottom", "param", "propagate_down", "loss_weight"):
            alone.ClearField(name)
        alone.bottom.extend(f"x{index}" for index in range(len(bottoms)))
        alone.loss_weight.extend([0] * len(alone.top))
        inputs = {name: x[0] for name, x in zip(alone.bottom, bottoms, strict=True)}
        self._rig = LayerHarness(f"layer {{ {alone} }}", inputs, "float64", phase=phase)
        self._tops, self._bottoms, self._name = list(alone.top), bottoms, alone.name
        self.top_shapes = [self._rig.top_gradients[name].shape for name in self._tops]
        shapes = [array.shape for array in self._rig.parameters.get(alone.name, [])]
        self.parameters = self._rig.parameters[alone.name] = draw_parameters(shapes)

    def run(self, top_gradients):
        harness, rows = self._rig, []
        for version in range(VERSIONS):
            harness.inputs = {
                n: x[version] for n, x in zip(harness.inputs, self._bottoms, strict=True)
            }
            pairs = zip(self._tops, top_gradients, strict=True)
            harness.top_gradients = {name: dy[version] for name, dy in pairs}
            for blob in harness.net.layers[-1].state:
                harness.net.backend.write(blob.data, 0)
            with np.errstate(all="ignore"):
                result = harness.run()
            rows.append(
                [
                    [result.tops[name] for name in self._tops],
                    [result.gradients.get(name, 0 * x) for name, x in harness.inputs.items()],
                    [harness.net.backend.read(blob.data) for blob in harness.net.layers[-1].blobs],
                    result.parameter_gradients.get(self._name, []),
                ]
            )
        parts = zip(*rows, strict=True)
        return Outcome(*([np.stack(each) for each in zip(*part, strict=True)] for part in parts))


class FilterProbe:
    """A LayerHarness is one plan, which cannot hold a layer whose shapes depend on values."""

    def __init__(self, bottoms):
        self._bottoms, self._chosen = bottoms, np.flatnonzero(bottoms[-1][0])
        self._tops = [x[:, self._chosen] for x in bottoms[:-1]]
        self.top_shapes = [top.shape[1:] for top in self._tops]
        self.parameters = []

    def run(self, top_gradients):
        gradients = [np.zeros_like(x) for x in self._bottoms]
        for dx, dy in zip(gradients, top_gradients, strict=False):
            dx[:, self._chosen] = dy
        return Outcome(self._tops, gradients, [], [])

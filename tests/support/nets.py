"""Runs layers from prototxt text, forward and backward, from NumPy arrays to NumPy arrays.

    text = layer("InnerProduct", "inner_product_param { num_output: 3 }")
    result = run_layers(text, {"x": normal(2, 5)})
    result.tops["y"], result.gradients["x"], result.parameter_gradients["layer"][0]

Parameters and top gradients that a test does not give are drawn at random, the same each time.
"""

import json
import zlib
from dataclasses import dataclass, field

import numpy as np
import pytest

from cupresso.backends.ir.program import Program
from cupresso.backends.plan import Plan, Workspace
from cupresso.engine.execution.recording import Recorder
from cupresso.engine.net.net import Net
from cupresso.layers.core.context import Session
from cupresso.protos import caffe_pb2 as pb
from cupresso.protos.prototxt import parse_net

from support.backends import backend_named
from support.programs import relative_error, variable

BACKENDS = ("reference", "cpu", "cuda")
# For `parametrize`. The emulator builds each new formula for up to a second, which adds up.
EVERY_BACKEND = ["reference", "cpu", pytest.param("cuda", marks=pytest.mark.slow)]
FAST_BACKENDS = EVERY_BACKEND[1:]


def normal(*shape, seed=0):
    """Values that float32 holds exactly, so that every back end starts from the same ones."""
    seed = zlib.crc32(repr((seed, shape)).encode())
    # Recorded results depend on these, and NumPy never changes the stream of a RandomState.
    return np.asarray(np.random.RandomState(seed).standard_normal(shape), np.float32)


def layer(kind, settings="", bottoms="x", tops="y", name="layer"):
    """A layer's prototxt, on one line. Names in `bottoms` and `tops` are separated by spaces."""
    ports = f"bottom: {json.dumps(bottoms.split())} top: {json.dumps(tops.split())}"
    return f'layer {{ name: "{name}" type: "{kind}" {ports} {settings} }}\n'


def input_layers(shapes):
    """An Input layer for each name and shape, all on the first line of the text that follows."""
    texts = [
        layer("Input", f"input_param {{ shape {{ dim: {list(shape)} }} }}", "", name, name)
        for name, shape in shapes.items()
    ]
    return "".join(texts).replace("\n", " ")


def build_net(text, backend="reference", phase="TRAIN", seed=0, **state):
    """A net with no weights yet. Messages call its file net.prototxt."""
    session = Session(backend_named(backend), seed)
    return Net(parse_net(text, "net.prototxt"), pb.NetState(phase=phase, **state), session)


def record_forward(net, ops):
    recorder = Recorder(net, ops)
    recorder.forward(net.nodes)
    return recorder


def record_backward(recorder):
    nodes = [node for node in reversed(recorder.net.nodes) if node.runs_backward]
    recorder.backward([node for node in nodes if not node.is_fed], overwrites=True)


@dataclass
class Result:
    """What a pass gave, and the parameters and top gradients that it used."""

    loss: float
    tops: dict  # the net's outputs, by name
    gradients: dict  # by input; one that backward does not reach is missing
    parameter_gradients: dict  # a list for each layer
    parameters: dict = field(default_factory=dict)  # a list for each layer
    top_gradients: dict = field(default_factory=dict)

    def arrays(self):
        """All that was computed, under names that suit a failure message or an .npz file."""
        arrays = {"loss": np.asarray(self.loss)}
        arrays |= {f"top {name}": top for name, top in self.tops.items()}
        arrays |= {f"gradient {name}": array for name, array in self.gradients.items()}
        for name, gradients in self.parameter_gradients.items():
            arrays |= {f"gradient {name} {index}": array for index, array in enumerate(gradients)}
        return arrays


class LayerHarness:
    """Layers above Input blobs, planned once and run as often as wanted.

    `parameters` holds a list for some of the layers. An output with a loss weight takes no top
    gradient. With `force=False`, backward runs only where training would run it.
    """

    def __init__(
        self,
        text,
        inputs,
        backend="reference",
        *,
        parameters=None,
        top_gradients=None,
        phase="TRAIN",
        force=True,
    ):
        shapes = {name: np.shape(array) for name, array in inputs.items()}
        self.text = f"force_backward: {str(force).lower()} {input_layers(shapes)}{text}"
        self.phase = phase
        self.net = net = build_net(self.text, backend, phase)
        self.inputs = {name: np.array(array, np.float64) for name, array in inputs.items()}
        self.parameters = {
            each.name: _parameters_of(each, (parameters or {}).get(each.name))
            for each in net.layers
            if each.blobs
        }
        self.top_gradients = {
            top.name: np.asarray((top_gradients or {}).get(top.name, normal(*top.shape, seed="dy")))
            for top in net.outputs
            if not top.loss_weight
        }
        self._record()

    def run(self):
        """Every run is the net's first pass, so it draws the same random numbers."""
        net, backend = self.net, self.net.backend
        backend.write(net.context.passes, 0)
        for source, array in zip(net.sources, self.inputs.values(), strict=False):
            backend.write(source.inputs[0].data, array)
        for blob, array in self.owned_parameters().values():
            backend.write(blob.data, array)
        for top, tensor in self._given.items():
            backend.write(tensor, self.top_gradients[top.name])
        for source in net.sources:
            source.load()
        self._plan.run()
        net.context.session.error_flag.check()
        return Result(
            float(backend.read(self._loss)),
            {name: backend.read(tensor) for name, tensor in self._tops.items()},
            {name: backend.read(tensor) for name, tensor in self._gradients.items()},
            {x.name: [backend.read(blob.diff) for blob in x.blobs] for x in net.layers if x.blobs},
            self.parameters,
            self.top_gradients,
        )

    def owned_parameters(self):
        """The blob and the array for each (layer name, index). A shared one counts once."""
        return {
            (each.name, index): (blob, self.parameters[each.name][index])
            for each in self.net.layers
            for index, blob in enumerate(each.blobs)
            if blob.owner is blob
        }

    def _record(self):
        net, ops = self.net, Program()
        recorder = record_forward(net, ops)
        self._loss = ops.keep(recorder.loss(net.nodes, {}))
        self._tops = {top.name: ops.keep(recorder.tensors[top]) for top in net.outputs}
        self._given = given = {
            top: variable(net.backend, self.top_gradients[top.name].astype(np.float64))
            for top in net.outputs
            if not top.loss_weight
        }
        recorder.gradients |= given
        record_backward(recorder)
        gradients = recorder.gradients
        fed = [node.tops[0] for node in net.nodes if node.layer in net.sources][: len(self.inputs)]
        self._gradients = {top.name: ops.keep(gradients[top]) for top in fed if top in gradients}
        workspace = Workspace(net.backend)
        self._plan = Plan(ops, workspace)
        self._plan.segments()
        # All ones is NaN, so a layer that counts on fresh memory being zero shows.
        net.backend.upload(workspace.memory, np.full(workspace.memory.size, 0xFF, np.uint8))


def run_layers(text, inputs, backend="reference", **options):
    """One pass. `options` are those of LayerHarness."""
    return LayerHarness(text, inputs, backend, **options).run()


def check_gradients(text, inputs, skip=(), tolerance=1e-6, **options):
    """Compares each gradient with central differences in float64, along random directions.

    `skip` names inputs that have no gradient, such as labels, and (layer name, index) of such
    parameters.
    """
    harness, step = LayerHarness(text, inputs, "float64", **options), 1e-6
    result = harness.run()
    cases = {name: (array, result.gradients.get(name)) for name, array in harness.inputs.items()}
    for (name, index), (_, array) in harness.owned_parameters().items():
        cases[name, index] = array, result.parameter_gradients[name][index]
    cases = {name: case for name, case in cases.items() if name not in skip}
    assert cases, "nothing is left to check"
    for name, (array, gradient) in cases.items():
        assert gradient is not None, f"{name} gets no gradient"
        assert gradient.shape == array.shape, name
        start = array.copy()
        for trial in range(3):
            direction = normal(*array.shape, seed=trial).astype(np.float64)
            heights = []
            for sign in (1, -1):
                array[...] = start + sign * step * direction
                heights.append(_objective(harness.run()))
            array[...] = start
            expected, actual = (heights[0] - heights[1]) / (2 * step), np.sum(gradient * direction)
            room = tolerance * max(np.linalg.norm(gradient), 0.1)
            assert abs(actual - expected) <= room, f"{name}: slope {actual}, not {expected}"
    return result


def check_backends_agree(text, inputs, backends=BACKENDS, tolerance=1e-5, **options):
    """Compares each back end with the reference in float64, whose result it returns."""
    expected = run_layers(text, inputs, "float64", **options)
    for backend in backends:
        actual = run_layers(text, inputs, backend, **options)
        assert actual.arrays().keys() == expected.arrays().keys()
        assert_close(actual.arrays(), expected.arrays(), tolerance, backend)
    return expected


def assert_close(actual, expected, tolerance=1e-5, label=""):
    """Relative L2 error of an array, or of each array that the dictionary `expected` holds."""
    if isinstance(expected, dict):
        for name, array in expected.items():
            assert_close(actual[name], array, tolerance, f"{label} {name}")
        return
    error = relative_error(actual, expected)
    assert error <= tolerance, f"{label}: relative error {error:.3g} is above {tolerance:g}"


def _parameters_of(layer, given):
    if given is None:
        given = [normal(*blob.shape, seed=(layer.name, n)) for n, blob in enumerate(layer.blobs)]
    assert [np.shape(array) for array in given] == [blob.shape for blob in layer.blobs]
    return [np.array(array, np.float64) for array in given]


def _objective(result):
    weighted = (np.sum(result.tops[name] * dy) for name, dy in result.top_gradients.items())
    return result.loss + sum(weighted)

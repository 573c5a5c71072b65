import numpy as np
import pytest

import caffe
from cupresso.backends.ir.loop import Loop
from cupresso.errors import CupressoError

from support.nets import (
    FAST_BACKENDS,
    LayerHarness,
    assert_close,
    build_net,
    check_backends_agree,
    check_gradients,
    input_layers,
    layer,
    normal,
    run_layers,
)
from support.real_caffe import check_with_caffe

UNITS = 5
STATES = {"LSTM": ["h", "c"], "RNN": ["h"]}
CONT = np.array([[1, 0], [1, 1], [0, 1], [1, 1]])
UNIT_INPUTS = {"c": normal(1, 3, 2), "gates": normal(1, 3, 8), "cont": [[1, 0, 1]]}

both_kinds = pytest.mark.parametrize("kind", STATES)


def case(kind, static=False, exposed=False, cont=CONT):
    """The prototxt and the inputs."""
    inputs = {"x": normal(*np.shape(cont), 3, 2), "cont": cont}
    if static:
        inputs["static"] = normal(inputs["x"].shape[1], 2, 2)
    names = STATES[kind] * exposed
    inputs |= {name: normal(1, 2, UNITS, seed=name) for name in names}
    settings = f"recurrent_param {{ num_output: {UNITS} expose_hidden: {str(exposed).lower()} }}"
    tops = " ".join(["y", *(f"last_{name}" for name in names)])
    return layer(kind, settings, " ".join(inputs), tops), inputs


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def cell(gates, c, cont):
    i, f, o, g = np.split(gates, 4, axis=-1)
    c = cont * sigmoid(f) * c + sigmoid(i) * np.tanh(g)
    return c, sigmoid(o) * np.tanh(c)


def unroll(kind, inputs, parameters):
    """The definition: the tops, by name."""
    w_x, bias, *rest = parameters
    if "static" in inputs:
        bias = bias + inputs["static"].reshape(-1, 4) @ rest.pop(0).T
    h, c = (inputs.get(name, np.zeros((1, 1, UNITS)))[0] for name in "hc")
    outputs = []
    for x, cont in zip(inputs["x"], np.array(inputs["cont"])[..., None], strict=True):
        gates = x.reshape(len(x), -1) @ w_x.T + bias + (cont * h) @ rest[0].T
        c, h = cell(gates, c, cont) if kind == "LSTM" else (c, np.tanh(gates))
        outputs.append(h if kind == "LSTM" else np.tanh(h @ rest[1].T + rest[2]))
    return {"y": np.array(outputs), "last_h": h[None], "last_c": c[None]}


@both_kinds
@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("cont", [[[0, 0], [1, 0.5], [0, 1], [1, 1]], [[0, 0]], [[0], [1]]])
def test_the_steps_follow_their_definition(kind, static, cont):
    text, inputs = case(kind, static, cont=cont)
    result = check_gradients(text, inputs, ["cont"])
    assert_close(result.tops["y"], unroll(kind, inputs, result.parameters["layer"])["y"])


@both_kinds
@pytest.mark.parametrize("static", [False, True])
def test_an_exposed_state_comes_and_goes_without_a_gradient(kind, static):
    text, inputs = case(kind, static, exposed=True)
    silent = {f"last_{name}": np.zeros((1, 2, UNITS)) for name in STATES[kind]}
    result = check_gradients(text, inputs, ["cont", "h", "c"], top_gradients=silent)
    assert_close(unroll(kind, inputs, result.parameters["layer"]), result.tops)
    assert_close(run_layers(text, inputs).gradients, result.gradients)
    assert result.gradients.keys() <= {"x", "static"}


def second_pass(kind, parameters, dy):
    """What the second pass over the same inputs should give, by way of an exposed state."""
    text, inputs = case(kind, exposed=True)
    first = unroll(kind, case(kind)[1], parameters)
    inputs |= {name: first[f"last_{name}"] for name in STATES[kind]}
    options = {"parameters": {"layer": parameters}, "top_gradients": {"y": dy}}
    return run_layers(text, inputs, "float64", **options)


@both_kinds
@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_the_state_carries_over_and_backward_sees_the_old_one(kind, backend):
    harness = LayerHarness(*case(kind), backend)
    first, second = harness.run(), harness.run()
    expected = second_pass(kind, harness.parameters["layer"], harness.top_gradients["y"])
    assert not np.allclose(first.tops["y"], second.tops["y"])
    assert_close(expected.arrays(), second.arrays())


def live_net(kind, folder):
    harness = LayerHarness(*case(kind))
    (folder / "net.prototxt").write_text(harness.text)
    net = caffe.Net("net.prototxt", caffe.TRAIN)
    for blob, values in zip(net.params["layer"], harness.parameters["layer"], strict=True):
        blob.data[...] = values
    return net, harness


@both_kinds
def test_backward_sees_the_old_state_when_it_runs_apart_and_twice(kind, folder):
    net, harness = live_net(kind, folder)
    for _ in range(2):
        net.forward(**harness.inputs)
    for _ in range(2):
        net.backward(y=harness.top_gradients["y"])
    expected = second_pass(kind, harness.parameters["layer"], harness.top_gradients["y"])
    assert_close(net.blobs["x"].diff, expected.gradients["x"])
    for blob, once in zip(net.params["layer"], expected.parameter_gradients["layer"], strict=True):
        assert_close(blob.diff, 2 * once)


@both_kinds
def test_a_sequence_may_come_in_pieces_of_any_length(kind, folder):
    net, harness = live_net(kind, folder)
    _, inputs = case(kind, cont=np.arange(18).reshape(6, 3) > 2)
    outputs = []
    for piece in (slice(0, 1), slice(1, 4), slice(4, 5), slice(5, 6)):
        for name, array in inputs.items():
            net.blobs[name].reshape(*array[piece].shape)
            net.blobs[name].data[...] = array[piece]
        outputs.append(net.forward()["y"].copy())
    assert_close(np.concatenate(outputs), unroll(kind, inputs, harness.parameters["layer"])["y"])


def test_the_unit_is_one_step():
    inputs = UNIT_INPUTS | {"cont": np.array([[1, 0, 0.5]])}
    result = check_gradients(layer("LSTMUnit", "", "c gates cont", "next h"), inputs, ["cont"])
    c, h = cell(inputs["gates"], inputs["c"], inputs["cont"][..., None])
    assert_close(result.tops, {"next": c, "h": h})


def every_layer():
    cases = [case(kind, static=x, exposed=x) for kind in STATES for x in (False, True)]
    return [*cases, (layer("LSTMUnit", "", "c gates cont", "next h"), UNIT_INPUTS)]


@pytest.mark.parametrize("backend", FAST_BACKENDS)
def test_the_back_ends_agree(backend):
    for text, inputs in every_layer():
        check_backends_agree(text, inputs, [backend])


def test_the_steps_are_a_loop_of_two_operations_each_way():
    ops = LayerHarness(*case("LSTM", cont=np.ones((4, 2))), "cpu")._plan.ops
    assert [(op.steps, len(op.body)) for op in ops if isinstance(op, Loop)] == [(4, 2), (4, 2)]


@pytest.mark.caffe
def test_caffe_agrees(folder):
    rigs = [LayerHarness(text, inputs) for text, inputs in every_layer()]
    check_with_caffe(rigs, folder)


@pytest.mark.parametrize(
    ("kind", "settings", "shapes", "tops", "message"),
    [
        ("LSTM", "", [(3, 2, 4), (3, 2)], "y", "set num_output"),
        ("LSTM", "num_output: 2", [(3, 2, 4), (2, 3)], "y", r"cont of \(steps, streams\)"),
        ("RNN", "num_output: 2", [(3,), (3,)], "y", r"x of \(steps, streams"),
        ("RNN", "num_output: 2", [(3, 2, 4), (3, 2), (3, 4)], "y", "each of the 2 streams"),
        ("LSTM", "num_output: 2", [(3, 2, 4), (3, 2)], "y h c", "with expose_hidden: false"),
        ("LSTM", "num_output: 2 expose_hidden: true", [(3, 2, 4), (3, 2)], "y h c", "input, h, c"),
        (
            *("RNN", "num_output: 2 expose_hidden: true", [(3, 2, 4), (3, 2), (2, 2)], "y h"),
            r"initial h must have shape \(1, 2, 2\)",
        ),
        ("LSTMUnit", "", [(1, 2, 3), (1, 2, 9), (1, 2)], "c h", r"\(1, N, 4H\)"),
    ],
)
def test_mistakes_are_refused(kind, settings, shapes, tops, message):
    inputs = {f"x{number}": np.zeros(shape) for number, shape in enumerate(shapes)}
    text = layer(kind, f"recurrent_param {{ {settings} }}", " ".join(inputs), tops)
    with pytest.raises(CupressoError, match=f'^net.prototxt:1: layer "layer": .*{message}'):
        run_layers(text, inputs)


def test_the_hidden_weights_and_the_forget_gate_can_start_on_their_own():
    settings = 'num_output: 3 weight_filler { value: 2 } hidden_filler { type: "orthogonal" }'
    settings += " bias_filler { value: 0.5 } forget_bias: 1"
    text = layer("LSTM", f"recurrent_param {{ {settings} }}", "x cont")
    net = build_net(input_layers({"x": (2, 1, 4), "cont": (2, 1)}) + text)
    for _ in range(2):  # A second filling must leave all as it is.
        net.fill()
    inputs, bias, hidden = (net.backend.read(blob.data) for blob in net.parameters)
    assert (inputs == 2).all()
    np.testing.assert_array_equal(bias, np.repeat([0.5, 1.5, 0.5, 0.5], 3))
    assert_close(hidden.T @ hidden, np.eye(3))

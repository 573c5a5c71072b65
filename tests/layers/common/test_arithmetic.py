import numpy as np
import pytest

from support.cases import (
    Case,
    CaseChecks,
    check_error,
)
from support.nets import (
    build_net,
    check_gradients,
    input_layers,
    layer,
    normal,
    run_layers,
)

X = normal(2, 3, 4, 5)
MANY = [normal(2, 3, seed=number) for number in range(20)]
PAIR = [X, normal(*X.shape, seed=1)]
PROD, MAX = "eltwise_param { operation: PROD }", "eltwise_param { operation: MAX }"


def reduction(settings, formula):
    return Case("Reduction", f"reduction_param {{ {settings} }}", [X], formula)


ON_GPU = [
    Case(
        "Scale",
        "scale_param { bias_term: true }",
        [X],
        lambda x, a, b: x * a[:, None, None] + b[:, None, None],
    ),
    Case("Eltwise", MAX, PAIR, np.maximum),
]
CASES = [
    *ON_GPU,
    Case("Scale", "", [X[:1]], lambda x, a: x * a[:, None, None]),
    Case("Scale", "scale_param { axis: -2 num_axes: -1 }", [X], np.multiply),
    Case("Scale", "scale_param { axis: 0 num_axes: 4 }", [X], np.multiply),
    Case("Scale", "scale_param { num_axes: 0 bias_term: true }", [X], lambda x, a, b: x * a + b),
    Case(
        "Scale", "scale_param { axis: 0 }", [X, normal(2, 3)], lambda x, a: x * a[..., None, None]
    ),
    Case(
        "Scale",
        "scale_param { axis: 2 bias_term: true }",
        [X, normal(4, 5)],
        lambda x, a, b: x * a + b,
    ),
    Case("Scale", "scale_param { axis: 9 }", [X, normal()], np.multiply),
    Case("Bias", "", [X], lambda x, b: x + b[:, None, None]),
    Case("Bias", "bias_param { num_axes: 2 }", [X], lambda x, b: x + b[..., None]),
    Case("Bias", "bias_param { num_axes: 0 }", [X], np.add),
    Case("Bias", "bias_param { axis: 0 }", PAIR, np.add),
    Case("Eltwise", "", PAIR, np.add),
    Case("Eltwise", "eltwise_param { coeff: [1, -2, 0] }", MANY[:3], lambda a, b, c: a - 2 * b),
    Case("Eltwise", "", MANY, lambda *xs: sum(xs)),
    Case("Eltwise", PROD, PAIR, np.multiply),
    Case(
        "Eltwise",
        "eltwise_param { operation: PROD stable_prod_grad: false }",
        MANY[:11],
        lambda *xs: np.prod(xs, 0),
    ),
    Case("Eltwise", MAX, MANY, lambda *xs: np.max(xs, 0)),
    reduction("", np.sum),
    reduction("operation: MEAN axis: 1 coeff: 2", lambda x: 2 * x.mean((1, 2, 3))),
    reduction("operation: ASUM axis: -1", lambda x: np.abs(x).sum(3)),
    reduction("operation: SUMSQ axis: 2 coeff: -0.5", lambda x: (x * x).sum((2, 3)) / -2),
    Case("Parameter", "parameter_param { shape { dim: [2, 3] } }", [], lambda w: w),
]


class TestEachCase(CaseChecks):
    cases = for_caffe = CASES
    on_gpu = ON_GPU


@pytest.mark.parametrize(
    ("bottoms", "winner"), [([1, 1], 1), ([1, 1, 1], 1), ([1, 0, 1], 0), ([0, 0, 1, 1], 2)]
)
def test_of_equal_maxima_the_second_bottom_wins_or_else_the_earliest(bottoms, winner):
    inputs = {f"x{number}": [value] for number, value in enumerate(bottoms)}
    result = run_layers(layer("Eltwise", MAX, " ".join(inputs)), inputs)
    assert [name for name in inputs if result.gradients[name].any()] == [f"x{winner}"]


def test_a_product_has_a_gradient_at_zero():
    text = layer("Eltwise", "eltwise_param { operation: PROD stable_prod_grad: false }", "a b c")
    result = run_layers(text, {"a": [0], "b": [2], "c": [3]}, top_gradients={"y": [1]})
    assert [result.gradients[name][0] for name in "abc"] == [6, 0, 0]


@pytest.mark.parametrize(("settings", "y", "slope"), [("", 600, 1), (MAX, 1, 0), (PROD, 1, 1)])
def test_hundreds_of_bottoms_stay_within_the_recursion_limit(settings, y, slope):
    inputs = {f"x{number}": [1] for number in range(600)}
    result = run_layers(
        layer("Eltwise", settings, " ".join(inputs)), inputs, "cpu", top_gradients={"y": [1]}
    )
    assert (result.tops["y"][0], result.gradients["x599"][0]) == (y, slope)


def test_a_blob_with_hundreds_of_readers_gets_all_their_gradients():
    result = run_layers(layer("Eltwise", "", "x " * 600), {"x": [1]}, top_gradients={"y": [1]})
    assert result.gradients["x"].tolist() == [600]


def test_gradients_are_right_when_each_layer_overwrites_its_bottom():
    text = layer("TanH") + layer("Scale", "scale_param { bias_term: true }", "y", "y", "scale")
    text += layer("Eltwise", PROD, "y other", "y", "times") + layer("Bias", "", "y", "y", "bias")
    text += layer("Eltwise", "", "y other", "y", "plus")
    check_gradients(text, {"x": X[:1], "other": X[1:]})


def test_a_shared_scale_adds_up_its_gradients_at_batch_size_one():
    shared = 'param { name: "gain" }'
    text = layer("Scale", shared, tops="half") + layer("Scale", shared, "half", "y", "again")
    check_gradients(text, {"x": X[:1]})


@pytest.mark.parametrize(
    ("kind", "settings", "starts"),
    [
        ("Bias", "", [0]),
        ("Bias", "bias_param { filler { value: 3 } }", [3]),
        ("Scale", "scale_param { bias_term: true }", [1, 0]),
        ("Scale", "scale_param { filler {} bias_term: true bias_filler { value: 2 } }", [0, 2]),
    ],
)
def test_a_scale_starts_at_one_and_a_bias_at_zero_unless_a_filler_is_given(kind, settings, starts):
    net = build_net(input_layers({"x": (2, 1)}) + layer(kind, settings))
    net.fill()
    assert [net.backend.read(blob.data).item() for blob in net.parameters] == starts


@pytest.mark.parametrize(
    ("kind", "settings", "ignored"),
    [
        ("Eltwise", "eltwise_param { operation: MAX coeff: [1, 2] }", "coeff"),
        ("Bias", "bias_param { axis: 0 filler { value: 1 } }", "filler"),
        ("Scale", "scale_param { axis: 0 num_axes: 2 }", "num_axes"),
        ("Scale", "scale_param { axis: 0 bias_filler { value: 1 } }", "bias_filler"),
    ],
)
def test_ignored_settings_get_a_warning(kind, settings, ignored, caplog):
    build_net(input_layers({"a": (2,), "b": (2,)}) + layer(kind, settings, "a b"))
    assert f'"layer": {ignored} has no effect' in caplog.text


@pytest.mark.parametrize(
    ("kind", "settings", "shapes", "message"),
    [
        ("Eltwise", "", [(2, 3), (2, 1)], '"x0" has (2, 3) and "x1" has (2, 1)'),
        ("Eltwise", "", [(2,)], "at least 2 bottom(s)"),
        ("Eltwise", "eltwise_param { coeff: 1 }", [(2,), (2,)], "coeff for all 2 bottoms"),
        ("Eltwise", "eltwise_param { operation: PROD coeff: [1, 1] }", [(2,), (2,)], "not PROD"),
        ("Scale", "", [(2, 3), (2,)], "shape (2,) does not match a bottom of shape (2, 3)"),
        ("Scale", "scale_param { num_axes: 2 }", [(2, 3)], "num_axes is 2"),
        ("Bias", "bias_param { num_axes: -2 }", [(2, 3)], "num_axes is -2"),
        ("Reduction", "reduction_param { axis: 2 }", [(2, 3)], "no axis 2"),
        ("Parameter", "parameter_param { shape { dim: -1 } }", [], "negative size"),
    ],
)
def test_mistakes_are_named(kind, settings, shapes, message):
    check_error(kind, settings, shapes, message)

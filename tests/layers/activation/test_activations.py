import numpy as np
import pytest

from cupresso.backends.ir.ops import Map
from cupresso.backends.ir.program import Program

from support.cases import (
    Case,
    CaseChecks,
    check_error,
)
from support.nets import (
    build_net,
    check_backends_agree,
    check_gradients,
    input_layers,
    layer,
    normal,
    record_backward,
    record_forward,
    run_layers,
)

X = normal(2, 3, 2, 5)
POSITIVE = np.abs(X) + 0.5


def power(exponent, x=POSITIVE):
    settings = f"power_param {{ power: {exponent} scale: 0.5 shift: 0.25 }}"
    return Case("Power", settings, [x], lambda x: (x / 2 + 0.25) ** exponent)


CASES = [
    Case("AbsVal", "", [X], np.abs),
    Case("BNLL", "", [X], lambda x: np.logaddexp(x, 0)),
    Case("Clip", "clip_param { min: -0.5 max: 1 }", [X], lambda x: x.clip(-0.5, 1)),
    Case("ELU", "", [X], lambda x: np.where(x > 0, x, np.expm1(x))),
    Case("ELU", "elu_param { alpha: -2 }", [X], lambda x: np.where(x > 0, x, -2 * np.expm1(x))),
    Case("Exp", "", [X], np.exp),
    Case("Exp", "exp_param { base: 2 scale: -3 shift: 1 }", [X], lambda x: 2 ** (1 - 3 * x)),
    Case("Log", "", [POSITIVE], np.log),
    Case(
        "Log", "log_param { base: 10 scale: 3 shift: 2 }", [POSITIVE], lambda x: np.log10(2 + 3 * x)
    ),
    Case("Power", "", [X], lambda x: x),
    Case("Power", "power_param { power: 3 scale: 0 shift: 2 }", [X], lambda x: 0 * x + 8),
    *[power(exponent) for exponent in (0, 0.5, -0.75, 0.375, 2.25)],
    *[power(exponent, -POSITIVE - 1) for exponent in (2, 3, -1, 17)],
    Case("PReLU", "", [X], lambda x, a: np.where(x > 0, x, x * a[:, None, None])),
    Case("PReLU", "", [normal(4, 3)], lambda x, a: np.where(x > 0, x, x * a)),
    Case(
        "PReLU", "prelu_param { channel_shared: true }", [X], lambda x, a: np.where(x > 0, x, x * a)
    ),
    Case("Sigmoid", "", [X], lambda x: np.tanh(x / 2) / 2 + 0.5),
    Case("Swish", "", [X], lambda x: x / (1 + np.exp(-x))),
    Case("Swish", "swish_param { beta: -1.5 }", [X], lambda x: x / (1 + np.exp(1.5 * x))),
    Case("TanH", "", [X], np.tanh),
    Case(
        "Threshold", "threshold_param { threshold: 1 }", [[0, 1, 2]], lambda x: x > 1, constant=(0,)
    ),
]
CHAIN = [
    ("TanH", ""),
    ("ELU", ""),
    ("PReLU", ""),
    ("Swish", ""),
    ("Sigmoid", ""),
    ("Power", "power_param { power: -0.75 }"),
    ("Log", ""),
    ("AbsVal", ""),
    ("Clip", "clip_param { min: 0.45 max: 0.55 }"),
    ("Exp", ""),
    ("BNLL", ""),
]


class TestEachCase(CaseChecks):
    cases = CASES
    on_gpu = CASES[:1]  # the chain below takes each kind there
    for_caffe = tuple(case for case in CASES if case.kind not in ("Clip", "Swish"))


def test_a_chain_that_works_in_place_has_the_right_gradients_on_every_back_end():
    text = layer("Power", tops="y")
    text += "".join(layer(kind, settings, "y", "y", kind + "1") for kind, settings in CHAIN)
    check_gradients(text, {"x": X})
    check_backends_agree(text, {"x": X})


@pytest.mark.parametrize(
    ("kind", "settings", "x", "y", "slope"),
    [
        ("AbsVal", "", [0], [0], [0]),
        ("BNLL", "", [-200, 200], [0, 200], [0, 1]),
        ("Clip", "clip_param { min: 1 max: 2 }", [0, 1, 2, 3], [1, 1, 2, 2], [0, 1, 1, 0]),
        ("ELU", "elu_param { alpha: 2 }", [-200, 0, 200], [-2, 0, 200], [0, 2, 1]),
        ("Power", "power_param { power: 3 }", [0], [0], [0]),
        ("Sigmoid", "", [-200, 200], [0, 1], [0, 0]),
        ("Swish", "", [-200, 200], [0, 200], [0, 1]),
    ],
)
def test_corners_and_extremes_stay_finite(kind, settings, x, y, slope):
    result = run_layers(
        layer(kind, settings), {"x": x}, "cpu", top_gradients={"y": np.ones(len(x))}
    )
    np.testing.assert_allclose([result.tops["y"], result.gradients["x"]], [y, slope], atol=1e-30)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [("LRN", ""), *[("Power", f"power_param {{ power: {p} }}") for p in (2, 0.5, -1, 0.3)]],
)
def test_common_exponents_do_not_call_pow(kind, settings):
    net, ops = (
        build_net(
            "force_backward: true" + " " + input_layers({"x": X.shape}) + layer(kind, settings)
        ),
        Program(),
    )
    record_backward(record_forward(net, ops))
    used = {
        step.function
        for op in ops.operations
        if isinstance(op, Map)
        for step in op.formula.instructions
    }
    assert "multiply" in used
    assert "power" not in used


@pytest.mark.parametrize(
    ("settings", "start"), [("", [0.25] * 3), ("channel_shared: true filler { value: 2 }", 2)]
)
def test_prelu_slopes_start_at_a_quarter_or_at_their_filler(settings, start):
    net = build_net(input_layers({"x": X.shape}) + layer("PReLU", f"prelu_param {{ {settings} }}"))
    net.fill()
    assert net.backend.read(net.parameters[0].data).tolist() == start


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("Clip", "", "set min and max"),
        ("Clip", "clip_param { min: 2 max: 1 }", "min is 2, but must not be above max, 1"),
        ("Exp", "exp_param { base: 0 }", "base is 0, but must be positive"),
        ("Log", "log_param { base: -2 }", "base is -2, but must be positive"),
        ("Log", "log_param { base: 1 }", "no logarithm to base 1"),
        ("PReLU", "", "no axis 1 in a bottom of shape (3,)"),
    ],
)
def test_mistakes_are_named(kind, settings, message):
    check_error(kind, settings, [(3,)], message)

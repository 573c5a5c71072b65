import numpy as np
import pytest

from cupresso.backends.ir.ops import Convolve, Mark
from cupresso.backends.ir.program import Program
from cupresso.backends.passes.fusion import fuse, prune
from cupresso.errors import CupressoError

from support.cases import (
    Case,
    CaseChecks,
    check_error,
)
from support.nets import (
    LayerHarness,
    assert_close,
    build_net,
    check_backends_agree,
    check_gradients,
    input_layers,
    layer,
    normal,
    record_forward,
    run_layers,
)
from support.training import (
    assert_identical,
    build_solver,
    data_layer,
    dense,
    loss_layer,
    weights_of,
    write_noise,
)

X = normal(2, 3, 4, 5)
DEEP = normal(2, 13, 3, 2)
SUMS = [normal(3), np.abs(normal(3, seed=1)), np.array([2.0])]
STORED = "batch_norm_param { use_global_stats: true }"


def standardised(x, *sums, eps=1e-5):
    axes = (0, *range(2, x.ndim))
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + eps)


def by_stored(x, means, variances, weight):
    return (x - means[:, None, None] / weight) / np.sqrt(variances[:, None, None] / weight + 1e-5)


def mvn(x, axes, divides=True):
    centred = x - x.mean(axes, keepdims=True)
    return centred / x.std(axes, keepdims=True) if divides else centred


def lrn(x, size=5, alpha=1, beta=0.75, k=1, within=False):
    def formula(x):
        y = np.empty_like(x)
        for place in np.ndindex(x.shape):
            window = list(place)
            for axis in (2, 3) if within else (1,):
                window[axis] = slice(max(place[axis] - size // 2, 0), place[axis] + size // 2 + 1)
            energy = np.square(x[tuple(window)]).sum() / size ** (1 + within)
            y[place] = x[place] / ((1 if within else k) + alpha * energy) ** beta
        return y

    settings = f"local_size: {size} alpha: {alpha} beta: {beta} k: {k}"
    return Case(
        "LRN", f"lrn_param {{ {settings} {'norm_region: WITHIN_CHANNEL' * within} }}", [x], formula
    )


ON_GPU = [Case("BatchNorm", "", [X], standardised, parameters=SUMS), lrn(DEEP)]
CASES = [
    *ON_GPU,
    Case("BatchNorm", STORED, [X], by_stored, parameters=SUMS),
    Case(
        "BatchNorm",
        "batch_norm_param { eps: 0.5 }",
        [normal(4, 3)],
        lambda x, *_: standardised(x, eps=0.5),
        parameters=SUMS,
    ),
    Case("BatchNorm", "", [normal(2, 3, 2, 2, 2)], standardised, parameters=SUMS),
    Case("BatchNorm", "", [normal(5)], standardised, parameters=[np.ones(1)] * 3),
    lrn(DEEP, size=1, beta=1),
    lrn(DEEP, size=11, alpha=3, beta=0.6, k=2),
    lrn(X, size=101, alpha=50),
    lrn(X, size=3, k=2, within=True),
    lrn(normal(1, 2, 7, 8), size=11, alpha=9, within=True),
    Case("MVN", "", [X], lambda x: mvn(x, (2, 3))),
    Case("MVN", "mvn_param { normalize_variance: false }", [X], lambda x: mvn(x, (2, 3), False)),
    Case("MVN", "mvn_param { across_channels: true }", [X], lambda x: mvn(x, (1, 2, 3))),
    Case(
        "MVN",
        "mvn_param { across_channels: true }",
        [normal(2, 6)],
        lambda x: mvn(x, 1)[..., None, None],
    ),
]


class TestEachCase(CaseChecks):
    cases = CASES
    on_gpu = ON_GPU
    # Caffe's BatchNorm aborts on one axis. Only Caffe can judge MVN's gradient with a large eps.
    for_caffe = (
        *[case for case in CASES if case.inputs[0].ndim > 1],
        Case("MVN", "mvn_param { eps: 0.5 }", [X], None),
    )


def test_k_within_a_channel_gets_a_warning(caplog):
    build_net(input_layers({"case_x0": X.shape}) + lrn(X, k=2, within=True).text("case"))
    assert "k has no effect" in caplog.text


def test_mvn_adds_eps_to_the_deviation():
    y = run_layers(layer("MVN", "mvn_param { eps: 2 }"), {"x": [[[-3, 3]]]}).tops["y"]
    assert_close(y.ravel(), [-0.6, 0.6])


@pytest.mark.parametrize(
    ("phase", "settings", "is_measured"),
    [
        ("TRAIN", "", True),
        ("TEST", "", False),
        ("TRAIN", "use_global_stats: true", False),
        ("TEST", "use_global_stats: false", True),
    ],
)
def test_only_a_pass_that_measures_the_batch_moves_the_sums(phase, settings, is_measured):
    text = layer("BatchNorm", f"batch_norm_param {{ moving_average_fraction: 0.5 {settings} }}")
    harness = LayerHarness(text, {"x": X}, "cpu", parameters={"layer": SUMS}, phase=phase)
    assert_close(harness.run().tops["y"], (standardised if is_measured else by_stored)(X, *SUMS))
    batch = X.mean((0, 2, 3)), X.var((0, 2, 3), ddof=1), 1
    for blob, old, new in zip(harness.net.parameters, SUMS, batch, strict=True):
        assert_close(harness.net.backend.read(blob.data), old / 2 + new if is_measured else old)


def test_empty_sums_mean_a_variance_of_zero():
    sums = {"layer": [np.ones(3), np.ones(3), np.zeros(1)]}
    y = run_layers(layer("BatchNorm", STORED), {"x": X}, "cpu", parameters=sums).tops["y"]
    assert_close(y, X / np.sqrt(1e-5))


def test_a_large_mean_does_not_swallow_the_variance():
    y = run_layers(layer("BatchNorm"), {"x": X + 1000}, "cpu").tops["y"]
    assert_close(y, standardised((X + 1000).astype(float)), 1e-3)


@pytest.mark.parametrize(
    "entries", ["", "param { lr_mult: 0 }", "param { lr_mult: 1 decay_mult: 1 }" * 3]
)
def test_the_sums_neither_learn_nor_decay(entries, caplog):
    net = build_net(input_layers({"x": X.shape}) + layer("BatchNorm", entries))
    assert [(blob.lr_mult, blob.decay_mult) for blob in net.parameters] == [(0, 0)] * 3
    assert ("lr_mult has no effect" in caplog.text) == ("lr_mult: 1" in entries)


def test_a_residual_block_that_works_in_place_has_the_right_gradients():
    text = layer(
        "Convolution", "convolution_param { num_output: 3 kernel_size: 3 pad: 1 bias_term: false }"
    )
    for kind in ("BatchNorm", "Scale", "ReLU", "LRN", "MVN"):
        text += layer(kind, "", "y", "y", kind)
    text += layer("Eltwise", "", "y x", "y", "sum")
    check_gradients(text, {"x": X}, [("BatchNorm", index) for index in range(3)])
    check_backends_agree(text, {"x": X}, ["cpu"], parameters={"BatchNorm": SUMS}, phase="TEST")


def test_at_test_time_batch_norm_scale_and_relu_go_into_the_convolution():
    text = input_layers({"x": X.shape})
    text += layer("Convolution", "convolution_param { num_output: 3 kernel_size: 1 }")
    text += "".join(layer(kind, "", "y", "y", kind) for kind in ("BatchNorm", "Scale", "ReLU"))
    net, ops = build_net(text, phase="TEST"), Program()
    y = ops.keep(record_forward(net, ops).tensors[net.outputs[0]])
    steps = fuse(
        prune([op for op in ops.operations if not isinstance(op, Mark)], ops.kept), ops.kept
    )
    assert [type(op) for op in steps if y in op.writes] == [Convolve]


def solver_with_batch_norm():
    settings = "batch_norm_param { moving_average_fraction: 0.5 }"
    net = data_layer() + layer("BatchNorm", settings, "data", "norm", "norm")
    net += dense("scores", "norm") + loss_layer("scores")
    return build_solver(
        net,
        "cpu",
        iter_size=2,
        weight_decay=0.5,
        max_iter=4,
        snapshot=2,
        test_iter=1,
        test_interval=1,
    )


def test_training_adds_each_batch_to_the_sums_once_and_the_test_net_sees_them(folder):
    images, _ = write_noise("db", count=32)
    solver = solver_with_batch_norm()
    solver.solve()
    batches, weights = images.reshape(8, 4, 2, 64) * 0.01, 0.5 ** np.arange(7, -1, -1)
    expected = {
        "norm 0": weights @ batches.mean((1, 3)),
        "norm 1": weights @ batches.var((1, 3), ddof=1),
        "norm 2": weights.sum(keepdims=True),
    }
    assert_close(weights_of(solver.net), expected)
    assert_close(weights_of(solver.test_nets[0]), expected)


def test_a_resumed_run_ends_with_the_same_sums(folder):
    write_noise("db")
    unbroken, resumed = solver_with_batch_norm(), solver_with_batch_norm()
    unbroken.solve()
    resumed.restore("run_iter_2.solverstate")
    resumed.solve()
    assert_identical(weights_of(resumed.net), weights_of(unbroken.net))


@pytest.mark.parametrize("kind", ["BatchNorm", "PReLU", "Scale"])
def test_a_bottom_may_not_change_its_channels(kind):
    net = build_net(input_layers({"x": (2, 3)}) + layer(kind))
    net.sources[0].inputs[0].reshape((2, 4))
    with pytest.raises(CupressoError, match=r'"layer": .*3.* shape \(2, 4\)'):
        record_forward(net, Program())


@pytest.mark.parametrize(
    ("kind", "settings", "shape", "message"),
    [
        ("LRN", "lrn_param { local_size: 4 }", X.shape, "local_size is 4, but must be odd"),
        ("LRN", "", (2, 3), "4 axes"),
        ("MVN", "", (1, 1, 1, 1, 2), "up to 4 axes"),
        ("BatchNorm", "", (), "no axis 1"),
        ("BatchNorm", "param {}" * 4, (2, 3), "3 parameters, but 4 param entries"),
    ],
)
def test_mistakes_are_named(kind, settings, shape, message):
    check_error(kind, settings, [shape], message)

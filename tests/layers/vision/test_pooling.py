import itertools

import numpy as np
import pytest

import caffe
from cupresso.errors import CupressoError

from support.nets import (
    FAST_BACKENDS,
    LayerHarness,
    assert_close,
    check_backends_agree,
    check_gradients,
    layer,
    normal,
    run_layers,
)


def pooling(settings, tops="y"):
    return layer("Pooling", f"pooling_param {{ {settings} }}", tops=tops)


def pool(x, method, output, kernel, stride, pad):
    y = np.zeros((*x.shape[:2], *output))
    for at in itertools.product(*map(range, output)):
        start = np.multiply(at, stride) - pad
        stop = np.minimum(start + kernel, np.add(x.shape[2:], pad))
        window = x[:, :, *map(slice, np.maximum(start, 0), stop)].reshape(*x.shape[:2], -1)
        if method == "STOCHASTIC":
            y[:, :, *at] = np.sum(window**2, 2) / window.sum(2)
        elif method == "AVE":
            y[:, :, *at] = window.sum(2) / np.prod(stop - start)
        else:
            y[:, :, *at] = window.max(2)
    return y


# Settings and the bottom's sizes, then the top's sizes, kernel, stride and pad.
CASES = [
    ("kernel_size: 2 stride: 2", (4, 6), (2, 3), 2, 2, 0),
    ("kernel_size: 3 stride: 2", (6, 7), (3, 3), 3, 2, 0),
    ("kernel_size: 3 stride: 2 round_mode: FLOOR", (6, 7), (2, 3), 3, 2, 0),
    ("kernel_size: 3 stride: 2 pad: 1", (4, 5), (3, 3), 3, 2, 1),
    ("kernel_size: 2 stride: 2 pad: 1", (3, 3), (2, 2), 2, 2, 1),
    (
        "kernel_h: 3 kernel_w: 1 stride_h: 1 stride_w: 2 pad_h: 1 pad_w: 0",
        *((4, 4), (4, 2), (3, 1), (1, 2), (1, 0)),
    ),
    ("kernel_size: 3 stride: 2", (2, 2), (1, 1), 3, 2, 0),
    ("global_pooling: true", (3, 5), (1, 1), (3, 5), 1, 0),
    ("kernel_size: 2 stride: 2", (7,), (4,), 2, 2, 0),
    ("kernel_size: 3 stride: 2 pad: 1 round_mode: FLOOR", (6,), (3,), 3, 2, 1),
    ("global_pooling: true", (11,), (1,), 11, 1, 0),
    ("kernel_size: 2", (3, 2, 3), (2, 1, 2), 2, 1, 0),
    ("kernel_size: 3 stride: 2 pad: 1", (4, 2, 3), (3, 2, 2), 3, 2, 1),
]


@pytest.mark.parametrize("method", ["MAX", "AVE"])
@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case[0]} {case[1]}")
@pytest.mark.parametrize("backend", FAST_BACKENDS)
def test_pooling_follows_its_definition(method, case, backend):
    settings, sizes, *geometry = case
    text, x = pooling(f"pool: {method} {settings}"), normal(2, 3, *sizes)
    assert_close(check_gradients(text, {"x": x}).tops["y"], pool(x, method, *geometry))
    check_backends_agree(text, {"x": x}, [backend])


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case[0]} {case[1]}")
def test_stochastic_pooling_weighs_each_value_by_itself_in_test(case):
    settings, sizes, *geometry = case
    text, x = pooling(f"pool: STOCHASTIC {settings}"), abs(normal(2, 3, *sizes))
    result = check_gradients(text, {"x": x}, phase="TEST")
    assert_close(result.tops["y"], pool(x, "STOCHASTIC", *geometry))


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case[0]} {case[1]}")
def test_stochastic_pooling_draws_from_the_window_and_sends_the_gradient_there(case):
    settings, sizes, *geometry = case
    text, x = pooling(f"pool: STOCHASTIC {settings}"), abs(normal(2, 3, *sizes))
    y = check_gradients(text, {"x": x}).tops["y"]
    for image, channel, *at in np.ndindex(y.shape):
        places = x[image, channel] == y[image, channel, *at]
        assert pool(places[None, None], "MAX", *geometry)[0, 0, *at]


def test_stochastic_pooling_draws_in_proportion_and_anew_for_each_window():
    x = np.tile([1, 0, 2, 3, 0, 4, 5, 6, 7, 8, 9, 10, 1], (50, 100, 1))
    y = run_layers(pooling("pool: STOCHASTIC kernel_size: 12"), {"x": x}).tops["y"]
    shares = np.bincount(y.astype(int).ravel()) / y.size
    np.testing.assert_allclose(shares, np.arange(11) / 55, atol=0.012)
    assert shares[0] == 0
    assert abs(np.corrcoef(y.reshape(-1, 2).T)[0, 1]) < 0.05


def test_stochastic_pooling_draws_anew_in_each_pass(folder):
    harness = LayerHarness(
        pooling("pool: STOCHASTIC kernel_size: 2"), {"x": abs(normal(2, 3, 4, 4))}
    )
    (folder / "net.prototxt").write_text(harness.text)
    net = caffe.Net("net.prototxt", caffe.TRAIN)
    assert not np.array_equal(*(net.forward(**harness.inputs)["y"].copy() for _ in range(2)))


@pytest.mark.parametrize(("phase", "dx"), [("TRAIN", [3, 0, 0, 0]), ("TEST", [0, 0, 0, 0])])
def test_stochastic_pooling_of_zeros_is_zero(phase, dx):
    text, options = pooling("pool: STOCHASTIC kernel_size: 4"), {"top_gradients": {"y": [[[3]]]}}
    result = run_layers(text, {"x": np.zeros((1, 1, 4))}, phase=phase, **options)
    assert result.tops["y"].item() == 0
    assert result.gradients["x"].ravel().tolist() == dx


@pytest.mark.parametrize("backend", FAST_BACKENDS)
@pytest.mark.parametrize("phase", ["TRAIN", "TEST"])
@pytest.mark.parametrize("sizes", [(6,), (6, 7), (4, 3, 3)])
def test_stochastic_pooling_draws_the_same_on_every_back_end(sizes, phase, backend):
    text, x = pooling("pool: STOCHASTIC kernel_size: 3 stride: 2"), normal(2, 3, *sizes)
    check_backends_agree(text, {"x": np.maximum(x, 0)}, [backend], phase=phase)


def test_the_index_of_a_maximum_counts_through_a_volume():
    x = normal(2, 3, 2, 3, 4)
    result = run_layers(pooling("global_pooling: true", "y index"), {"x": x}, "cpu")
    assert result.tops["index"].ravel().tolist() == x.reshape(6, -1).argmax(1).tolist()


def test_average_pooling_counts_padding_but_not_overhang():
    text = pooling("pool: AVE kernel_size: 3 stride: 2 pad: 1")
    y = run_layers(text, {"x": np.ones((1, 1, 4, 4))}).tops["y"]
    assert_close(y[0, 0, 0], [4 / 9, 2 / 3, 1 / 3])


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_the_first_maximum_gets_the_gradient_and_a_second_top_names_it(backend):
    x = [[[[1, 5, 0, 0], [5, 5, np.nan, 2]]]]
    text, dy = pooling("kernel_size: 2 stride: 2", "y index"), {"y": [[[[3, 4]]]]}
    result = run_layers(text, {"x": x}, backend, top_gradients=dy)
    assert result.tops["y"].ravel().tolist() == [5, 2]
    assert result.tops["index"].ravel().tolist() == [1, 7]
    assert result.gradients["x"].ravel().tolist() == [0, 3, 0, 0, 0, 0, 0, 4]


def test_a_window_outside_the_input_gets_a_warning(messages):
    y = run_layers(pooling("kernel_size: 1 stride: 2"), {"x": normal(1, 1, 4, 4)}).tops["y"]
    assert y[0, 0, 2, 2] == np.finfo(np.float32).min
    assert any("round_mode: FLOOR" in message for message in messages())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (pooling(""), "set kernel_size"),
        (pooling("kernel_size: 2 pad: 2"), "smaller than the kernel"),
        (pooling("kernel_size: 7"), "does not fit"),
        (pooling("global_pooling: true kernel_size: 2"), "takes no kernel"),
        (pooling("pool: AVE kernel_size: 2", "y index"), "only MAX"),
    ],
)
def test_impossible_settings_are_refused(text, message):
    with pytest.raises(CupressoError, match=message):
        run_layers(text, {"x": normal(1, 1, 4, 4)})

import itertools

import numpy as np
import pytest

from cupresso.errors import CupressoError

from support.nets import (
    FAST_BACKENDS,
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
        y[:, :, *at] = window.max(2) if method == "MAX" else window.sum(2) / np.prod(stop - start)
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
    ("kernel_size: 2", (3, 2, 3), (2, 1, 2), 2, 1, 0),
]


@pytest.mark.parametrize("method", ["MAX", "AVE"])
@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case[0]} {case[1]}")
@pytest.mark.parametrize("backend", FAST_BACKENDS)
def test_pooling_follows_its_definition(method, case, backend):
    settings, sizes, *geometry = case
    text, x = pooling(f"pool: {method} {settings}"), normal(2, 3, *sizes)
    assert_close(check_gradients(text, {"x": x}).tops["y"], pool(x, method, *geometry))
    check_backends_agree(text, {"x": x}, [backend])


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

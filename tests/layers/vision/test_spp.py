import numpy as np
import pytest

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
from support.real_caffe import check_with_caffe


def spp(height, method="MAX"):
    return layer("SPP", f"spp_param {{ pyramid_height: {height} pool: {method} }}")


def pyramid(x, height, reduce):
    """For sizes that every level divides."""
    levels = []
    for bins in 2 ** np.arange(height):
        cells = x.reshape(*x.shape[:2], bins, x.shape[2] // bins, bins, -1)
        levels.append(reduce(cells, axis=(3, 5)).reshape(len(x), -1))
    return np.hstack(levels)


def weighted_mean(x, axis):
    return np.sum(x * x, axis) / np.sum(x, axis)


@pytest.mark.parametrize(
    ("method", "reduce"), [("MAX", np.max), ("AVE", np.mean), ("STOCHASTIC", weighted_mean)]
)
def test_the_levels_follow_each_other(method, reduce):
    x = abs(normal(2, 3, 4, 8))
    result = check_gradients(spp(3, method), {"x": x}, phase="TEST")
    assert_close(result.tops["y"], pyramid(x, 3, reduce))


def test_one_level_keeps_four_axes():
    x = normal(2, 3, 4, 5)
    assert_close(check_gradients(spp(1), {"x": x}).tops["y"], x.max((2, 3), keepdims=True))


def test_an_odd_size_is_padded_on_both_sides():
    y = run_layers(spp(2, "AVE"), {"x": np.ones((1, 1, 5, 2))}).tops["y"]
    assert_close(y, [[1, 2 / 3, 2 / 3, 1, 1]])


@pytest.mark.parametrize("backend", FAST_BACKENDS)
@pytest.mark.parametrize("method", ["MAX", "AVE", "STOCHASTIC"])
def test_the_back_ends_agree(method, backend):
    check_backends_agree(spp(2, method), {"x": abs(normal(2, 3, 5, 3))}, [backend])


@pytest.mark.caffe
def test_caffe_agrees(folder):
    cases = [(1, (3, 5)), (2, (3, 5)), (3, (13, 13)), (3, (6, 11)), (3, (7, 4))]
    rigs = [
        LayerHarness(spp(height, method), {"x": normal(2, 3, *sizes)})
        for height, sizes in cases
        for method in ("MAX", "AVE")
    ]
    check_with_caffe(rigs, folder)


@pytest.mark.parametrize(
    ("height", "shape", "message"),
    [
        (0, (1, 1, 4, 4), "set pyramid_height"),
        (3, (1, 1, 5, 8), "cannot be cut into 4 bins"),
        (4000000000, (1, 1, 4, 4), "cannot be cut into 8 bins"),
        (1, (1, 4), "expected a bottom of"),
    ],
)
def test_impossible_settings_are_refused(height, shape, message):
    with pytest.raises(CupressoError, match=f'^net.prototxt:1: layer "layer": .*{message}'):
        run_layers(spp(height), {"x": normal(*shape)})

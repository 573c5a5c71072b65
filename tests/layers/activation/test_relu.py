import numpy as np
import pytest

from support.nets import (
    FAST_BACKENDS,
    assert_close,
    check_backends_agree,
    check_gradients,
    layer,
    normal,
    run_layers,
)


@pytest.mark.parametrize("top", ["y", "x"])
@pytest.mark.parametrize("slope", [0, 0.25, -0.5])
@pytest.mark.parametrize("backend", FAST_BACKENDS)
def test_relu_has_its_slope_below_zero_in_place_or_not(slope, top, backend):
    text, x = layer("ReLU", f"relu_param {{ negative_slope: {slope} }}", tops=top), normal(3, 7)
    assert_close(check_gradients(text, {"x": x}).tops[top], np.where(x > 0, x, slope * x))
    check_backends_agree(text, {"x": x}, [backend])


def test_the_slope_at_zero_is_the_negative_one():
    text = layer("ReLU", "relu_param { negative_slope: 0.25 }")
    assert run_layers(text, {"x": [0]}, top_gradients={"y": [4]}).gradients["x"] == 1

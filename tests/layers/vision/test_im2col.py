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

# Settings, the bottom's shape and the channel axis.
CASES = [
    ("kernel_size: 3 stride: 2 pad: 1", (2, 3, 5, 6), 1),
    ("kernel_size: 2 stride: 2", (2, 3, 4, 5), 1),
    ("kernel_size: 1", (2, 3, 2, 2), 1),
    ("kernel_h: 1 kernel_w: 3 stride_h: 2 stride_w: 1 pad_h: 0 pad_w: 2", (1, 2, 4, 3), 1),
    ("kernel_size: [2, 3] dilation: [3, 2] force_nd_im2col: true", (1, 2, 5, 6), 1),
    ("kernel_size: 3 stride: 2", (1, 2, 2, 2), 1),
    ("kernel_size: 2 pad: [0, 1, 0]", (1, 2, 3, 2, 3), 1),
    ("kernel_size: 3 axis: -2", (2, 2, 3, 5), 2),
]


def im2col(settings):
    return layer("Im2col", f"convolution_param {{ {settings} }}")


@pytest.mark.parametrize(("settings", "shape", "axis"), CASES)
def test_a_product_with_the_columns_is_the_convolution(settings, shape, axis):
    inputs = {"x": normal(*shape)}
    columns = check_gradients(im2col(settings), inputs).tops["y"]
    text = layer(
        "Convolution", f"convolution_param {{ num_output: 9 bias_term: false {settings} }}"
    )
    convolved = run_layers(text, inputs)
    weights = convolved.parameters["layer"][0].reshape(9, -1)
    product = np.tensordot(weights, columns, (1, axis))
    assert_close(np.moveaxis(product, 0, axis), convolved.tops["y"])


@pytest.mark.parametrize("backend", FAST_BACKENDS)
@pytest.mark.parametrize(("settings", "shape", "_"), CASES)
def test_the_back_ends_agree(settings, shape, _, backend):
    check_backends_agree(im2col(settings), {"x": normal(*shape)}, [backend])


def test_with_no_spatial_axis_it_changes_nothing():
    assert_close(check_gradients(im2col(""), {"x": normal(2, 3)}).tops["y"], normal(2, 3))


@pytest.mark.caffe
def test_caffe_agrees(folder):
    rigs = [LayerHarness(im2col(settings), {"x": normal(*shape)}) for settings, shape, _ in CASES]
    check_with_caffe(rigs, folder)


def test_settings_for_weights_get_a_warning(messages):
    run_layers(im2col("kernel_size: 2 num_output: 3"), {"x": normal(1, 1, 2, 2)})
    assert any("num_output has no effect" in message for message in messages())


def test_a_kernel_that_does_not_fit_is_refused():
    with pytest.raises(CupressoError, match="does not fit"):
        run_layers(im2col("kernel_size: 3"), {"x": normal(1, 1, 2, 2)})

import numpy as np
import pytest

from cupresso.errors import CupressoError

from support.nets import EVERY_BACKEND, check_gradients, layer, normal, run_layers


def permute(order, bottom="x"):
    return layer("Permute", f"permute_param {{ order: {order} }}", bottom)


@pytest.mark.parametrize("backend", EVERY_BACKEND)
@pytest.mark.parametrize(
    ("order", "axes"), [([0, 2, 3, 1], (0, 2, 3, 1)), ([2], (2, 0, 1, 3)), ([], (0, 1, 2, 3))]
)
def test_permute_transposes_and_puts_the_axes_left_out_last(order, axes, backend):
    x = normal(2, 3, 4, 5)
    result = run_layers(permute(order), {"x": x}, backend)
    np.testing.assert_array_equal(result.tops["y"], x.transpose(axes))
    np.testing.assert_array_equal(result.gradients["x"].transpose(axes), result.top_gradients["y"])


def test_gradients_pass_between_a_convolution_and_an_inner_product():
    text = layer("Convolution", "convolution_param { num_output: 3 kernel_size: 2 }", "x", "a", "a")
    text += permute([2, 0, 1], "a")
    text += layer("InnerProduct", "inner_product_param { num_output: 2 axis: 2 }", "y", "b", "b")
    check_gradients(text, {"x": normal(2, 4, 6)})


@pytest.mark.parametrize("order", [[0, 0], [3]])
def test_an_order_that_is_no_permutation_is_refused(order):
    with pytest.raises(CupressoError, match="must name axes of a bottom of shape"):
        run_layers(permute(order), {"x": normal(2, 3, 4)})

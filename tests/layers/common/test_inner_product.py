import pytest

from support.nets import assert_close, check_backends_agree, check_gradients, layer, normal


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ("", (2,)),
        ("transpose: true", (2,)),
        ("bias_term: false", (2,)),
        ("axis: 0", ()),
        ("axis: 2", (2, 3)),
        ("axis: -1 transpose: true", (2, 3, 4)),
    ],
)
def test_inner_product_flattens_from_its_axis(settings, kept):
    text = layer("InnerProduct", f"inner_product_param {{ num_output: 7 {settings} }}")
    x = normal(2, 3, 4, 5)
    result = check_gradients(text, {"x": x})
    weights, *bias = result.parameters["layer"]
    assert len(bias) == ("bias_term" not in settings)
    expected = x.reshape(*kept, -1) @ (weights if "transpose" in settings else weights.T)
    assert_close(result.tops["y"], expected + sum(bias))
    check_backends_agree(text, {"x": x})


def test_after_pooling_the_inputs_are_in_caffes_order():
    text = layer("Pooling", "pooling_param { kernel_size: 1 }", tops="same", name="pool")
    text += layer("InnerProduct", "inner_product_param { num_output: 7 }", "same")
    result = check_backends_agree(text, {"x": normal(2, 3, 4, 5)}, ["cpu"])
    weights, bias = result.parameters["layer"]
    assert_close(result.tops["y"], normal(2, 3, 4, 5).reshape(2, -1) @ weights.T + bias)

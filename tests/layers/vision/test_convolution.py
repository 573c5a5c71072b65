import itertools

import numpy as np
import pytest

from cupresso.errors import CupressoError

from support.nets import (
    EVERY_BACKEND,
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


def convolution(settings, **ports):
    return layer("Convolution", f"convolution_param {{ {settings} }}", **ports)


def correlate(x, weights, stride, pad, dilation):
    """The definition, one output position at a time."""
    x = np.pad(x.astype(float), [(0, 0), (0, 0), *((p, p) for p in pad)])
    reach = (np.array(weights.shape[2:]) - 1) * dilation + 1
    sizes = (x.shape[2:] - reach) // stride + 1
    y = np.zeros((len(x), len(weights), *sizes))
    depth = weights.shape[1]
    per_group = len(weights) // (x.shape[1] // depth)
    for out, *at in itertools.product(range(len(weights)), *map(range, sizes)):
        first, corner = out // per_group * depth, np.array(at) * stride
        patch = x[:, first : first + depth, *map(slice, corner, corner + reach, dilation)]
        y[:, out, *at] = (patch * weights[out]).reshape(len(x), -1).sum(1)
    return y


# Settings and the bottom's shape, then kernel, stride, pad and dilation on each axis.
CASES = [
    ("kernel_size: 3", (2, 4, 6, 5), (3, 3), (1, 1), (0, 0), (1, 1)),
    ("kernel_size: 1 bias_term: false", (1, 4, 3, 2), (1, 1), (1, 1), (0, 0), (1, 1)),
    ("kernel_size: 3 stride: 2 pad: 1 group: 2", (2, 4, 7, 6), (3, 3), (2, 2), (1, 1), (1, 1)),
    ("kernel_size: [2, 3] dilation: [3, 2] pad: 2", (2, 4, 5, 6), (2, 3), (1, 1), (2, 2), (3, 2)),
    ("kernel_size: 3 group: 6 pad: 1", (2, 6, 4, 4), (3, 3), (1, 1), (1, 1), (1, 1)),
    (
        "kernel_h: 1 kernel_w: 4 stride_h: 3 stride_w: 2 pad_w: 1",
        *((2, 4, 7, 8), (1, 4), (3, 2), (0, 1), (1, 1)),
    ),
    ("kernel_size: 3 stride: 2", (2, 4, 9), (3,), (2,), (0,), (1,)),
    ("kernel_size: 2 pad: [0, 1, 0]", (1, 4, 3, 3, 4), (2, 2, 2), (1, 1, 1), (0, 1, 0), (1, 1, 1)),
    ("kernel_size: 3 pad: 1 force_nd_im2col: true", (2, 4, 3, 4), (3, 3), (1, 1), (1, 1), (1, 1)),
    (
        "kernel_size: [1, 2, 3] stride: [2, 1, 2] dilation: [1, 2, 1] group: 2",
        *((2, 4, 3, 4, 5), (1, 2, 3), (2, 1, 2), (0, 0, 0), (1, 2, 1)),
    ),
    ("kernel_size: 2", (1, 2, 3, 2, 3, 3), (2,) * 4, (1,) * 4, (0,) * 4, (1,) * 4),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0])
@pytest.mark.parametrize("backend", FAST_BACKENDS)
def test_convolution_follows_its_definition(case, backend):
    settings, shape, kernel, *window = case
    text, inputs = convolution(f"num_output: 6 {settings}"), {"x": normal(*shape)}
    result = check_gradients(text, inputs)
    weights, *bias = result.parameters["layer"]
    assert weights.shape[2:] == kernel
    assert len(bias) == ("bias_term" not in settings)
    expected = correlate(inputs["x"], weights, *window)
    assert_close(result.tops["y"], expected + np.reshape(bias or 0, (-1, *[1] * len(kernel))))
    check_backends_agree(text, inputs, [backend])


@pytest.mark.parametrize("engine", ["DEFAULT", "CAFFE", "CUDNN"])
def test_every_engine_agrees_on_a_layer_wide_enough_for_winograd(engine):
    text = convolution(f"num_output: 32 kernel_size: 5 pad: 2 engine: {engine}")
    check_backends_agree(text, {"x": normal(2, 32, 8, 8)}, ["cpu"])


def test_axes_before_the_channel_axis_are_all_batch():
    text, x = (
        convolution("num_output: 2 kernel_size: 2 axis: 2 bias_term: false"),
        normal(2, 3, 4, 5),
    )
    result = check_gradients(text, {"x": x})
    expected = correlate(x.reshape(6, 4, 5), result.parameters["layer"][0], [1], [0], [1])
    assert_close(result.tops["y"], expected.reshape(2, 3, 2, 4))
    check_backends_agree(text, {"x": x}, ["cpu"])


def test_with_no_spatial_axis_it_is_an_inner_product():
    result = check_gradients(convolution("num_output: 2"), {"x": normal(3, 4)})
    weights, bias = result.parameters["layer"]
    assert_close(result.tops["y"], normal(3, 4) @ weights.T + bias)


def test_several_bottoms_share_the_weights():
    text = convolution("num_output: 2 kernel_size: 2 bias_term: false", bottoms="a b", tops="p q")
    inputs = {"a": normal(2, 3, 4, 4), "b": normal(2, 3, 4, 4, seed=1)}
    result = check_gradients(text, inputs)
    (weights,) = result.parameters["layer"]
    assert_close(result.tops["q"], correlate(inputs["b"], weights, (1, 1), (0, 0), (1, 1)))


def test_with_axis_zero_there_is_no_batch():
    text, x = convolution("num_output: 2 kernel_size: 2 axis: 0 bias_term: false"), normal(3, 4, 5)
    result = check_gradients(text, {"x": x})
    expected = correlate(x[None], result.parameters["layer"][0], (1, 1), (0, 0), (1, 1))
    assert_close(result.tops["y"], expected[0])


@pytest.mark.caffe
def test_caffe_agrees(folder):
    cases = [case[:2] for case in CASES] + [
        ("kernel_size: 2 axis: 0", (3, 4, 5)),
        ("kernel_size: 2 axis: -3", (2, 2, 3, 4, 5)),
    ]
    rigs = [
        LayerHarness(
            convolution(f"num_output: 6 {settings}", bottoms="a b", tops="p q"),
            {"a": normal(*shape), "b": normal(*shape, seed=1)},
        )
        for settings, shape in cases
    ]
    check_with_caffe(rigs, folder)


@pytest.mark.parametrize(
    ("bottoms", "tops", "message"), [("a b", "p", "one top for each"), ("a b", "p q", "one shape")]
)
def test_bottoms_that_do_not_pair_up_are_refused(bottoms, tops, message):
    text = convolution("num_output: 2 kernel_size: 1", bottoms=bottoms, tops=tops)
    with pytest.raises(CupressoError, match=message):
        run_layers(text, {"a": normal(1, 2, 3, 3), "b": normal(1, 2, 3, 4)})


def test_a_kernel_overhanging_by_less_than_the_stride_gives_one_output():
    text, x = convolution("num_output: 2 kernel_size: 3 stride: 2"), normal(1, 2, 2, 2)
    result = check_backends_agree(text, {"x": x}, ["cpu"])
    weights, bias = result.parameters["layer"]
    assert_close(result.tops["y"].ravel(), (weights[:, :, :2, :2] * x).sum((1, 2, 3)) + bias)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("kernel_size: 3", "set num_output"),
        ("num_output: 2", "set kernel_size"),
        ("num_output: 2 kernel_size: 9", "does not fit"),
        ("num_output: 2 kernel_size: 3 stride: 0", "stride must be at least 1"),
        ("num_output: 2 kernel_size: 3 dilation: 0", "dilation must be at least 1"),
        ("num_output: 2 kernel_size: [1, 2, 3]", "given 3 times"),
        ("num_output: 2 kernel_size: 3 kernel_h: 3", "not both"),
        ("num_output: 2 kernel_h: 3", "kernel must be at least 1"),
        ("num_output: 3 kernel_size: 1 group: 3", "4 channels do not divide into 3 groups"),
        ("num_output: 3 kernel_size: 1 group: 2", "3 outputs do not divide into 2 groups"),
        ("num_output: 2 kernel_size: 1 axis: 4", "no axis 4"),
        ("num_output: 2 kernel_size: 1 pad: 2000000000", "more than 2,147,483,647 elements"),
    ],
)
def test_impossible_settings_are_refused(settings, message):
    with pytest.raises(CupressoError, match=f'^net.prototxt:1: layer "layer": .*{message}'):
        run_layers(convolution(settings), {"x": normal(1, 4, 5, 5)})


@pytest.mark.parametrize("backend", EVERY_BACKEND)
@pytest.mark.parametrize(("kernel", "stride"), [(3, 1), (4, 1), (4, 2)])
def test_pad_end_is_the_same_as_padding_the_input_unevenly(kernel, stride, backend):
    settings = f"num_output: 8 kernel_size: {kernel} stride: {stride}"
    uneven = f"convolution_param {{ {settings} pad: [0, 2] pad_end: [3, 1] }}"
    x = normal(2, 8, 5, 6)
    actual = run_layers(layer("Convolution", uneven), {"x": x}, backend)
    inputs = {"x": np.pad(x, ((0, 0), (0, 0), (0, 3), (2, 1)))}
    expected = run_layers(layer("Convolution", f"convolution_param {{ {settings} }}"), inputs)
    expected.gradients["x"] = expected.gradients["x"][:, :, :-3, 2:-1]
    assert_close(actual.arrays(), expected.arrays())


@pytest.mark.parametrize("group", [1, 2])
def test_a_deconvolution_cuts_pad_end_from_its_top(group):
    def top(pads):
        settings = f"num_output: 2 group: {group} kernel_size: 4 stride: 2 {pads}"
        text = layer("Deconvolution", f"convolution_param {{ {settings} }}")
        return check_gradients(text, {"x": normal(2, 2, 5)}).tops["y"]

    assert_close(top("pad: 1 pad_end: 3"), top("")[:, :, 1:-3])

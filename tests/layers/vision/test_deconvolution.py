import numpy as np
import pytest

from cupresso.errors import CupressoError

from support.nets import (
    LayerHarness,
    assert_close,
    build_net,
    check_backends_agree,
    check_gradients,
    input_layers,
    layer,
    normal,
    run_layers,
)
from support.real_caffe import check_with_caffe


def deconvolution(settings, **ports):
    return layer("Deconvolution", f"convolution_param {{ {settings} }}", **ports)


def spread(x, weights, groups, stride, pad, dilation):
    """The definition, one input at a time."""
    reach = (np.array(weights.shape[2:]) - 1) * dilation + 1
    sizes, width = (np.array(x.shape[2:]) - 1) * stride + reach, weights.shape[1]
    y = np.zeros((len(x), width * groups, *sizes))
    for image, channel, *at in np.ndindex(x.shape):
        first, corner = channel // (len(weights) // groups) * width, np.multiply(at, stride)
        window = map(slice, corner, corner + reach, np.broadcast_to(dilation, len(at)))
        y[image, first : first + width, *window] += x[image, channel, *at] * weights[channel]
    return y[:, :, *map(slice, np.broadcast_to(pad, len(sizes)), sizes - pad)]


# The bottom's shape, outputs, groups, kernel, stride, pad and dilation.
CASES = {
    "plain": ((2, 4, 3, 4), 3, 1, 3, 1, 0, 1),
    "strided": ((2, 4, 3, 4), 6, 2, 4, 2, 1, 1),
    "gaps": ((1, 2, 3, 2), 3, 1, [2, 1], 3, 0, 1),
    "dilated": ((2, 3, 3, 4), 3, 3, [2, 3], [2, 1], [2, 0], [3, 2]),
    "pad beyond the kernel": ((1, 2, 7, 8), 2, 1, 2, 1, 3, 1),
    "wide enough for Winograd": ((1, 32, 5, 4), 32, 1, 3, 1, 1, 1),
    "line": ((2, 2, 5), 3, 1, 3, 2, 1, 1),
    "volume": ((1, 2, 2, 3, 2), 2, 1, 2, [2, 1, 2], [0, 1, 0], 1),
    "upsampling": ((2, 3, 3, 4), 3, 3, 4, 2, 1, 1),
    "uneven upsampling": ((2, 3, 3, 4), 3, 3, [5, 3], [3, 2], [1, 0], 1),
    "upsampling with gaps": ((1, 2, 3, 2), 2, 2, 2, [3, 2], 0, 1),
    "upsampling a volume": ((1, 2, 2, 3, 2), 2, 2, 4, 2, 1, 1),
    "upsampling one pixel": ((1, 1, 1, 1), 1, 1, 4, 2, 0, 1),
    "channelwise blur": ((1, 2, 3, 3), 2, 2, 5, 1, 2, 1),
}


def case_named(name):
    shape, *values = CASES[name]
    fields = "num_output", "group", "kernel_size", "stride", "pad", "dilation"
    settings = " ".join(f"{field}: {value}" for field, value in zip(fields, values, strict=True))
    return deconvolution(settings), {"x": normal(*shape)}


@pytest.mark.parametrize("name", CASES)
def test_deconvolution_follows_its_definition(name):
    (text, inputs), (shape, outputs, groups, _, *window) = case_named(name), CASES[name]
    result = check_gradients(text, inputs)
    weights, bias = result.parameters["layer"]
    assert weights.shape[:2] == (shape[1], outputs // groups)
    expected = spread(inputs["x"], weights, groups, *window)
    assert_close(result.tops["y"], expected + bias.reshape(-1, *[1] * (len(shape) - 2)))
    check_backends_agree(text, inputs, ["cpu"])


@pytest.mark.parametrize(
    "name", [x if x == "upsampling" else pytest.param(x, marks=pytest.mark.slow) for x in CASES]
)
def test_deconvolution_agrees_on_the_gpu(name):
    check_backends_agree(*case_named(name), ["cuda"])


def test_several_bottoms_with_a_later_axis_share_the_weights():
    settings = "num_output: 3 kernel_size: 3 stride: 2 axis: 2 bias_term: false"
    inputs = {"a": normal(2, 3, 2, 4), "b": normal(2, 3, 2, 4, seed=1)}
    result = check_gradients(deconvolution(settings, bottoms="a b", tops="p q"), inputs)
    expected = spread(inputs["b"].reshape(6, 2, 4), *result.parameters["layer"], 1, 2, 0, 1)
    assert_close(result.tops["q"], expected.reshape(2, 3, 3, 9))


def upsampling_net(factor):
    settings = f"num_output: 2 group: 2 kernel_size: {2 * factor} stride: {factor}"
    settings += f' pad: {factor // 2} bias_term: false weight_filler {{ type: "bilinear" }}'
    text = deconvolution(settings)
    return text, build_net(input_layers({"x": (1, 2, 4, 4)}) + text)


def test_the_bilinear_filler_enlarges_a_ramp_to_a_ramp():
    text, net = upsampling_net(2)
    net.fill()
    weights = {"layer": [net.backend.read(net.parameters[0].data)]}
    ramp = np.broadcast_to(np.arange(4), (1, 2, 4, 4))
    y = run_layers(text, {"x": ramp}, "cpu", parameters=weights).tops["y"]
    assert_close(y[0, 1, 3, 1:-1], [0.25, 0.75, 1.25, 1.75, 2.25, 2.75])


def test_upsampling_a_convolved_image_feeds_further_layers():
    text = layer("Convolution", "convolution_param { num_output: 2 kernel_size: 1 }", "x", "a", "a")
    text += upsampling_net(2)[0].replace('["x"]', '["a"]') + layer("ReLU", "", "y", "z", "z")
    check_backends_agree(text, {"x": normal(2, 3, 3, 4)}, ["cpu"])


@pytest.mark.caffe
def test_caffe_agrees(folder):
    rigs = [LayerHarness(*case_named(name)) for name in CASES]
    check_with_caffe(rigs, folder)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("num_output: 2 kernel_size: 2 pad: 2", "leaves nothing"),
        ("num_output: 3 kernel_size: 1 group: 2", "3 outputs do not divide into 2 groups"),
        ("num_output: 2 kernel_size: 2 stride: 2000000", "more than 2,147,483,647 elements"),
    ],
)
def test_impossible_settings_are_refused(settings, message):
    with pytest.raises(CupressoError, match=f'^net.prototxt:1: layer "layer": .*{message}'):
        run_layers(deconvolution(settings), {"x": normal(1, 4, 3, 3)})

"""The layers of Caffe's forks: against OpenCV 4 where it has them, and else against formulas."""

import cv2
import numpy as np
import pytest

import caffe
from cupresso.errors import CupressoError

from support.forks import CASES, REGIONS, X, save_model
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

DIFFERENTIABLE = [case for case in CASES if case.differentiable]
BY_NAME = {case.name: case for case in CASES}


def each(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)


def top_of(name):
    case = BY_NAME[name]
    return run_layers(case.text, case.inputs, "float64").tops["y"]


@each([case for case in CASES if case.in_opencv])
def test_opencv_agrees(case, folder):
    files, tops = save_model(case.text, case.inputs), []
    for module in (caffe.dnn, cv2.dnn):
        net = module.readNetFromCaffe(*files)
        for name, array in case.inputs.items():
            net.setInput(array, name)
        tops.append(net.forward())
    np.testing.assert_allclose(*tops, rtol=1e-4, atol=1e-5, strict=True)


def test_opencv_reads_weights_that_hold_a_forks_settings(folder):
    case = next(case for case in CASES if case.kind == "PriorBox")
    prototxt, weights = save_model(case.text, case.inputs)
    caffe.Net(prototxt, caffe.TEST).save(weights)
    assert not cv2.dnn.readNetFromCaffe(prototxt, weights).empty()


@pytest.mark.parametrize("shape", [(0, 2, 8), (1, 2, 0), (1, 2, 9)])
def test_priors_that_are_no_whole_boxes_are_refused(shape):
    boxes = shape[2] // 4
    inputs = {"offsets": normal(1, 4 * boxes), "scores": normal(1, boxes), "priors": normal(*shape)}
    text = layer("DetectionOutput", "detection_output_param { num_classes: 1 }", " ".join(inputs))
    with pytest.raises(CupressoError, match="the third bottom must be"):
        run_layers(text, inputs)


@each(DIFFERENTIABLE)
def test_gradients(case):
    check_gradients(case.text, case.inputs, case.skip)


@pytest.mark.parametrize("backend", FAST_BACKENDS)
@each(DIFFERENTIABLE)
def test_back_ends_agree(case, backend):
    check_backends_agree(case.text, case.inputs, [backend])


@pytest.mark.parametrize("kind", ["ConvolutionDepthwise", "DepthwiseConvolution"])
@pytest.mark.parametrize(
    "settings",
    [
        "kernel_size: 2 stride: 2 pad: 1 dilation: 2 bias_term: false engine: CAFFE",
        "kernel_h: 3 kernel_w: 2 stride_h: 1 stride_w: 2 pad_h: 2 pad_w: 1 engine: CUDNN",
        "kernel_size: 3 axis: -3 force_nd_im2col: true weight_filler {} bias_filler { value: 1 }",
    ],
)
def test_a_depthwise_layer_is_a_convolution_with_a_group_for_each_channel(kind, settings):
    block = f"convolution_param {{ num_output: 8 group: 8 {settings} }}"
    ours, expected = (run_layers(layer(each, block), X).arrays() for each in (kind, "Convolution"))
    assert_close(ours, expected)


@pytest.mark.parametrize("engine", ["CAFFE", "CUDNN"])
def test_relu6_clips_with_either_engine(engine):
    x = 5 * normal(2, 30)
    result = run_layers(layer("ReLU6", f"relu6_param {{ engine: {engine} }}"), {"x": x})
    assert_close(result.tops["y"], x.clip(0, 6))


def test_axpy():
    a, x, b = BY_NAME["Axpy "].inputs.values()
    assert_close(top_of("Axpy "), a[:, :, None, None] * x + b)


def test_normalize_across_the_whole_image_scales_each_channel():
    case, scales = BY_NAME["Normalize eps: 5 channel_shared: false"], normal(8)
    lengths = np.sqrt(np.square(X["x"]).sum((1, 2, 3), keepdims=True) + 5)
    found = run_layers(case.text, X, parameters={"layer": [scales]}).tops["y"]
    assert_close(found, X["x"] / lengths * scales[:, None, None])


def test_upsample_repeats_each_pixel():
    assert_close(top_of("Upsample scale: 3"), X["x"].repeat(3, 2).repeat(3, 3))


@pytest.mark.parametrize("size", ["pad_out_h: true", "upsample_h: 5 upsample_w: 6"])
def test_unpooling_puts_each_maximum_back(size):
    x = normal(2, 3, 5, 6)
    text = layer(
        "Pooling", "pooling_param { kernel_size: 2 stride: 2 }", "x", "pool places", "pool"
    )
    text += layer("Upsample", f"upsample_param {{ {size} }}", "pool places")
    blocks = np.pad(x, ((0, 0), (0, 0), (0, 1), (0, 0)), constant_values=-9).reshape(
        2, 3, 3, 2, 3, 2
    )
    maxima = blocks.max((3, 5)).repeat(2, 2).repeat(2, 3)[:, :, :5]
    assert_close(run_layers(text, {"x": x}).tops["y"], np.where(x == maxima, x, 0))


@pytest.mark.parametrize(
    ("name", "cut", "size"),
    [
        ("Interp zoom_factor: 3", 0, (10, 16)),
        ("Interp shrink_factor: 2 pad_beg: -1", 1, (2, 3)),
        ("Interp ", 0, (5, 9)),
    ],
)
def test_interp_is_bilinear_between_the_corners(name, cut, size):
    expected = X["x"][:, :, cut:, cut:]
    for axis, new in enumerate(size, 2):
        old = np.arange(expected.shape[axis])
        places = np.linspace(0, old[-1], new)
        expected = np.apply_along_axis(
            lambda x, p=places, o=old: np.interp(p, o, x), axis, expected
        )
    assert_close(top_of(name), expected)


def test_reorg_in_reverse_undoes_it():
    text = layer("Reorg", "", "x", "a", "a") + layer("Reorg", "reorg_param { reverse: true }", "a")
    np.testing.assert_array_equal(run_layers(text, X).tops["y"], X["x"])


def test_crop_center_and_the_leaky_relu6():
    assert_close(top_of("CropCenter crop_size: [0, 1, 0, 2]"), X["x"][:, 1:7, :, 2:4])
    x = 5 * normal(2, 30)
    assert_close(top_of("ReLU6 negative_slope: 0.1"), np.minimum(np.maximum(x, x / 10), 6))


def test_smooth_l1_loss():
    case = BY_NAME["SmoothL1Loss sigma: 1.5"]
    a, b, inside, outside = case.inputs.values()
    d = np.abs(inside * (a - b))
    losses = np.where(d < 1 / 2.25, 0.5 * 2.25 * d**2, d - 0.5 / 2.25)
    assert_close(run_layers(case.text, case.inputs).loss, (outside * losses).sum() / 3)


def test_dropout_without_scale_train_keeps_the_survivors_as_they_are():
    y = top_of("Dropout dropout_ratio: 0.2 scale_train: false")
    assert 0.7 < np.mean(y == X["x"]) == 1 - np.mean(y == 0) < 0.9


def test_scale_bias_keeps_running_means_that_test_then_uses():
    text, ones = layer("BatchNorm", "batch_norm_param { scale_bias: true }"), np.ones(8)
    harness = LayerHarness(
        text, X, parameters={"layer": [0 * ones, 0 * ones, np.zeros(1), 2 * ones, ones]}
    )
    trained = harness.run().tops["y"]
    learnt = [harness.net.backend.read(blob.data) for blob in harness.net.parameters]
    assert_close(learnt[1], X["x"].var((0, 2, 3), ddof=1))
    assert_close(
        run_layers(text, X, parameters={"layer": learnt}, phase="TEST").tops["y"], trained, 0.02
    )
    assert_close(trained.mean((0, 2, 3)), ones)


def forward(case, change=("", "")):
    net = caffe.Net(save_model(case.text.replace(*change), case.inputs)[0], caffe.TEST)
    for name, array in case.inputs.items():
        net.blobs[name].data[...] = array
    return net.forward()["y"]


def test_pycaffe_has_the_ssd_forks_rows(folder):
    full, *_, empty = (case for case in CASES if case.kind == "DetectionOutput")
    assert (forward(full)[0, 0, :, 2] > 0.05).all()
    assert forward(empty).tolist() == [[[[0, *[-1] * 6], [1, *[-1] * 6]]]]


def test_proposal_drops_small_regions_only_if_asked(folder):
    (case,) = (case for case in CASES if case.kind == "Proposal")
    found = [forward(case, ("ratio", f"{setting} ratio")) for setting in ("", "min_size: 16")]
    without, asked = ((rows[:, 3:] - rows[:, 1:3] + 1).min() for rows in found)
    assert without < 16 <= asked


def test_precision_settings_only_draw_a_warning(caplog):
    text = "default_forward_type: FLOAT16 " + layer("ReLU", "forward_math: FLOAT16")
    assert_close(run_layers(text, X).tops["y"], X["x"].clip(0))
    assert caplog.text.count("ignoring default_forward_type, forward_math") == 1


@pytest.mark.parametrize(
    ("kind", "settings", "inputs", "message"),
    [
        ("PriorBox", "", {**X, "image": X["x"]}, "set min_size"),
        (
            "ROIPooling",
            "roi_pooling_param { pooled_h: 1 pooled_w: 1 }",
            {**X, "r": REGIONS + 1},
            "none of the 2 images",
        ),
        (
            "PSROIPooling",
            "psroi_pooling_param { output_dim: 3 group_size: 2 }",
            {**X, "r": REGIONS},
            "the 8 channels",
        ),
        ("Upsample", "", {**X, "places": X["x"] + 500}, "outside a top of"),
        ("Interp", "", X, "set height and width"),
        ("ShuffleChannel", "shuffle_channel_param { group: 3 }", X, "into 3 groups"),
        ("Reorg", "reorg_param { stride: 4 }", X, "does not divide by a stride of 4"),
        ("Axpy", "", {**X, "b": X["x"], "c": X["x"]}, r"it takes \(N, C, 1, 1\)"),
        ("CropCenter", "crop_center_param { crop_size: 1 }", X, "does not fit"),
        (
            "DetectionOutput",
            "detection_output_param { num_classes: 2 }",
            {"a": normal(1, 8), "b": normal(1, 6), "c": normal(1, 2, 8)},
            "2 prior boxes and 2 classes do not fit",
        ),
    ],
)
def test_mistakes_are_named(kind, settings, inputs, message):
    with pytest.raises(CupressoError, match=message):
        run_layers(layer(kind, settings, " ".join(inputs)), inputs)


@pytest.mark.parametrize(
    ("settings", "engine", "divisor"),
    [
        ("normalization: FULL ignore_label: 9", "DEFAULT", 6),
        ("normalization: VALID", "CAFFE", 6),
        ("normalization: BATCH_SIZE", "CUDNN", 2),
        ("normalization: NONE", "DEFAULT", 1),
        ("normalization: PRE_FIXED pre_fixed_normalizer: 7", "DEFAULT", 7),
        ("normalize: true", "DEFAULT", 6),
        ("normalize: false", "DEFAULT", 2),
    ],
)
def test_the_losses_for_hard_examples_are_divided_as_loss_param_says(settings, engine, divisor):
    inputs = {"x": np.zeros((2, 4, 3)), "label": np.ones((2, 3)), "b": np.ones((2, 4, 3))}
    block = f"loss_param {{ {settings} }}"
    softmax = f"{block} softmax_param {{ engine: {engine} axis: -2 }}"
    loss = run_layers(layer("SoftmaxWithLossOHEM", softmax, "x label"), inputs).loss
    assert loss == pytest.approx(6 * np.log(4) / divisor)
    loss = run_layers(layer("SmoothL1LossOHEM", block, "x b"), inputs).loss
    assert loss == pytest.approx(24 * 0.5 / divisor)

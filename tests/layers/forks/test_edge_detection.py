"""The Crop and the loss of HED and RCF, and how a net is found to be written for them."""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import caffe
from cupresso.errors import CupressoError
from cupresso.protos.prototxt import parse_net
from cupresso.tools.caffe import main

from support.commands import run_main
from support.nets import assert_close, check_gradients, input_layers, layer, normal, run_layers

pytestmark = pytest.mark.usefixtures("folder")

INPUT = input_layers({"x": (1, 1, 24, 28)})
DATA = layer("ImageLabelmapData", "", "", "x edges", "data")
LOSS = layer("SigmoidCrossEntropyLoss", "", "y edges", "loss", "loss")
# With these, each layer keeps the centre of a dot where it is.
FILLER = 'num_output: 1 bias_term: false weight_filler { type: "bilinear" }'


def convolution(kind, window, bottom, top):
    return layer(kind, f"convolution_param {{ {FILLER} {window} }}", bottom, top, top)


def side_output(crop="Crop", settings="", pad="pad_h: 7 pad_w: 9"):
    return (
        convolution("Convolution", f"kernel_size: 3 {pad}", "x", "a")
        + layer("ReLU", "", "a", "a", "relu")
        + layer("Pooling", "pooling_param { pool: AVE kernel_size: 2 stride: 2 }", "a", "b", "b")
        + convolution("Deconvolution", "kernel_size: 4 stride: 2", "b", "c")
        + layer(crop, settings, "c x")
    )


def through_pycaffe(x):
    return caffe.Net("net.prototxt", "weights", caffe.TEST).forward(x=x)["y"]


def through_dnn(x):
    net = caffe.dnn.readNetFromCaffe("net.prototxt", "weights")
    net.setInput(x)
    return net.forward()


def through_onnx(x):
    assert (
        run_main(main, "export", "--model=net.prototxt", "--weights=weights", "--output=o.onnx")
        == 0
    )
    return onnxruntime.InferenceSession("o.onnx").run(None, {"x": x})[0]


def shift_of_a_dot(text, run=through_pycaffe):
    Path("net.prototxt").write_text(text)
    caffe.Net("net.prototxt", caffe.TEST).save("weights")
    x = np.zeros((1, 1, 24, 28), np.float32)
    x[0, 0, 8:10, 10:12] = 1
    y, places = run(x)[0, 0], np.indices(x.shape[2:])
    return ((places * y).sum((1, 2)) / y.sum() - [8.5, 10.5]).round(3).tolist()


@pytest.mark.parametrize("run", [through_pycaffe, through_dnn, through_onnx])
def test_a_net_that_is_padded_as_heds_is_aligned_and_says_so(run, caplog):
    assert shift_of_a_dot(INPUT + side_output(), run) == [0, 0]
    assert "shifted by (7, 9) pixels. The net is padded as those of HED" in caplog.text


@pytest.mark.parametrize(
    ("text", "shift"),
    [
        (side_output("AutoCrop", pad="pad: 1"), [0, 0]),
        ('dialect: "hed"' + side_output(pad="pad: 1"), [0, 0]),
        ('dialect: "caffe"' + side_output(), [7, 9]),
        ('dialect: "hed"' + side_output(settings="crop_param { offset: 2 }"), [5, 7]),
        (side_output(settings="crop_param { axis: 2 }"), [7, 9]),
    ],
    ids=["AutoCrop", "hed", "caffe", "an offset", "crop_param"],
)
def test_a_crop_with_one_meaning_draws_no_warning(text, shift, caplog):
    assert shift_of_a_dot(INPUT + text) == shift
    assert "shifted" not in caplog.text


def test_a_stock_net_keeps_caffes_crop_and_hears_of_the_shift(caplog):
    assert shift_of_a_dot(INPUT + side_output(pad="pad: 1")) == [1, 1]
    assert "shifted by (1, 1) pixels" in caplog.text
    assert "crop_param { offset: [1, 1] }" in caplog.text


def test_a_padded_net_is_caffes_if_one_of_its_crops_cannot_align(caplog):
    half_a_pixel = convolution("Convolution", "kernel_size: 2 pad: 1", "x", "d")
    net = parse_net(INPUT + side_output() + half_a_pixel + layer("Crop", "", "d x", "z", "z"))
    assert not any(spec.HasField("crop_param") for spec in net.message.layer)
    assert "shifted by (7, 9) pixels. The forks of HED and FCN align" in caplog.text


def test_offsets_follow_dilation_and_earlier_crops():
    text = INPUT + side_output("AutoCrop")
    text += convolution("Convolution", "kernel_size: 3 dilation: 2 pad: 5", "y", "d")
    assert parse_net(text + layer("AutoCrop", "", "d x", "z")).message.layer[
        -1
    ].crop_param.offset == [3, 3]


@pytest.mark.parametrize(
    ("before", "reason"),
    [
        (convolution("Convolution", "kernel_size: 1 stride: 2", "x", "a"), "1/2 times the scale"),
        (convolution("Convolution", "kernel_size: 2 pad: 1", "x", "a"), "would start at 0.5"),
        (convolution("Convolution", "kernel_size: 3", "x", "a"), "would start at -1"),
        (layer("Permute", "", "x", "a"), "do not come from one blob"),
    ],
)
def test_bottoms_that_no_crop_aligns_are_refused(before, reason):
    with pytest.raises(CupressoError, match=f"cannot align its bottoms: .*{reason}"):
        parse_net(INPUT + before + layer("AutoCrop", "", "a x"))


@pytest.mark.parametrize(
    ("text", "negative_weight", "soft_edges"),
    [
        (DATA + side_output(), 1, False),
        (DATA + side_output("AutoCrop"), 1.1, True),
        (DATA + side_output(settings="crop_param { offset: 1 }"), 1.1, True),
        (INPUT + side_output("AutoCrop"), 1.1, False),
        ('dialect: "rcf"' + DATA, 1.1, True),
        ('dialect: "caffe"' + DATA + side_output(), None, False),
        (INPUT + side_output(), None, False),
    ],
)
def test_the_layers_of_a_net_show_whose_loss_it_has(text, negative_weight, soft_edges):
    net = parse_net(text + LOSS).message
    loss = net.layer[-1]
    assert loss.type == ("BalancedSigmoidLoss" if negative_weight else "SigmoidCrossEntropyLoss")
    assert loss.balanced_loss_param.negative_weight == pytest.approx(negative_weight or 1)
    assert net.layer[0].image_data_param.soft_edges == soft_edges
    assert parse_net(str(net)).message == net


EDGES = np.random.RandomState(0).choice([0, 0, 0, 0.25, 1], (3, 1, 4, 5))
EDGES[2] = 0.25  # A sample with nothing to count must not give NaN.
SCORES = {"y": 30 * normal(3, 1, 4, 5), "edges": EDGES}


@pytest.mark.parametrize(("fork", "factor"), [("hed", 1), ("rcf", 1.1)])
def test_the_loss_balances_the_classes_within_each_sample(fork, factor):
    weights = np.zeros_like(EDGES)
    for each, edges in zip(weights[:2], EDGES, strict=False):
        share = (edges == 1).sum() / np.isin(edges, (0, 1)).sum()
        each[edges == 1], each[edges == 0] = 1 - share, factor * share
    scores = SCORES["y"].astype(np.float64)
    losses = EDGES * np.logaddexp(0, -scores) + (1 - EDGES) * np.logaddexp(0, scores)
    result = run_layers(f'dialect: "{fork}"' + LOSS, SCORES)
    assert result.loss == pytest.approx((losses * weights).sum() / 3, rel=1e-5)
    weights[EDGES == 0.25] = fork == "hed"
    assert_close(result.gradients["y"], (1 / (1 + np.exp(-scores)) - EDGES) * weights / 3)


def test_the_gradient_of_rcfs_loss_matches_finite_differences():
    check_gradients('dialect: "rcf"' + LOSS, SCORES, skip=["edges"])

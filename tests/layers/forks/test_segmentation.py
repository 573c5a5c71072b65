"""The layers of SegNet, ENet, PSPNet, ICNet and TSN, against their formulas."""

from pathlib import Path

import numpy as np
import pytest

import caffe
from cupresso.backends.ir.ops import Host
from cupresso.backends.ir.program import Program
from cupresso.backends.ir.tensor import Tensor
from cupresso.errors import CupressoError
from cupresso.protos import caffe_pb2 as pb
from cupresso.protos.prototxt import parse_net

from support.forks import save_model
from support.nets import (
    FAST_BACKENDS,
    LayerHarness,
    assert_close,
    check_backends_agree,
    check_gradients,
    input_layers,
    layer,
    normal,
    run_layers,
)

X = {"x": 2 * normal(3, 4, 5, 6) + 1}
PARAMETERS = [normal(1, 4, 1, 1, seed=n) for n in range(3)] + [abs(normal(1, 4, 1, 1)) + 0.5]
STATISTICS = ("layer", 2), ("layer", 3)
CONVOLUTION = layer(
    "Convolution", "convolution_param { num_output: 4 kernel_size: 1 }", "x", "a", "a"
)


def batch_norm(parameters, is_measuring, eps):
    scale, shift, *stored = parameters
    measured = [measure(X["x"], (0, 2, 3), keepdims=True) for measure in (np.mean, np.var)]
    mean, variance = measured if is_measuring else stored
    return (X["x"] - mean) / np.sqrt(variance + eps) * scale + shift


@pytest.mark.parametrize("phase", ["TRAIN", "TEST"])
def test_segnets_bn_measures_the_batch_in_either_phase(phase):
    text = layer("BN", "bn_param { scale_filler { value: 1 } }", tops="y mean variance")
    tops = run_layers(text, X, phase=phase, parameters={"layer": PARAMETERS[:2]}).tops
    assert_close(tops["y"], batch_norm(PARAMETERS[:2], True, 1e-9))
    assert_close(tops["mean"], X["x"].mean((0, 2, 3), keepdims=True))
    assert_close(tops["variance"], X["x"].var((0, 2, 3), keepdims=True))


def test_segnets_bn_only_scales_and_shifts_for_inference():
    text = layer("BN", "bn_param { bn_mode: INFERENCE }")
    y = run_layers(text, X, parameters={"layer": PARAMETERS[:2]}).tops["y"]
    assert_close(y, X["x"] * PARAMETERS[0] + PARAMETERS[1])


@pytest.mark.parametrize(
    ("phase", "frozen", "is_measuring"),
    [("TRAIN", "false", True), ("TRAIN", "true", False), ("TEST", "false", False)],
)
def test_pspnets_bn_follows_its_formula(phase, frozen, is_measuring):
    text = layer("BN", f"bn_param {{ frozen: {frozen} eps: 0.25 momentum: 0.75 }}")
    options = {"phase": phase, "parameters": {"layer": PARAMETERS}}
    harness = LayerHarness(text, X, **options)
    assert_close(harness.run().tops["y"], batch_norm(PARAMETERS, is_measuring, 0.25))
    check_gradients(text, X, skip=STATISTICS, **options)

    blobs = harness.net.layers[-1].blobs
    for index, measure in ((2, np.mean), (3, np.var)):
        moved = 0.75 * PARAMETERS[index] + 0.25 * measure(X["x"], (0, 2, 3), keepdims=True)
        expected = moved if is_measuring else PARAMETERS[index]
        assert_close(harness.net.backend.read(blobs[index].data), expected)
    learns = [frozen == "false"] * 2 + [False] * 2
    assert [bool(x.lr_mult) for x in blobs] == [bool(x.decay_mult) for x in blobs] == learns


@pytest.mark.parametrize("backend", FAST_BACKENDS)
@pytest.mark.parametrize("phase", ["TRAIN", "TEST"])
def test_back_ends_agree_on_pspnets_bn(backend, phase):
    options = {"phase": phase, "parameters": {"layer": PARAMETERS}}
    check_backends_agree(layer("PSPNetBN"), X, [backend], **options)


@pytest.mark.parametrize(
    "settings", ["bn_param { bn_mode: INFERENCE }", "bn_param { frozen: true }", "phase: TRAIN"]
)
def test_folding_bn_into_a_convolution_changes_no_result(settings, folder):
    files = save_model(CONVOLUTION + layer("BN", settings, "a"), X)
    folded = caffe.dnn.readNetFromCaffe(*files)
    folded.setInput(X["x"])
    expected = caffe.Net(*files, caffe.TEST).forward(**X)["y"]
    assert_close(folded.forward(), expected)
    assert_close(folded.forward(), expected)


@pytest.mark.parametrize(("shape", "fits"), [((1, 4), True), ((4,), True), ((2, 2), False)])
def test_pspnets_bn_loads_the_shapes_that_other_forks_store(shape, fits, folder):
    Path("net.prototxt").write_text(input_layers({"x": X["x"].shape}) + layer("PSPNetBN"))
    blobs = [pb.BlobProto(shape={"dim": shape}, data=each.ravel()) for each in PARAMETERS]
    stored = pb.NetParameter(layer=[pb.LayerParameter(name="layer", type="BN", blobs=blobs)])
    Path("weights").write_bytes(stored.SerializeToString())
    if not fits:
        with pytest.raises(CupressoError, match="parameter 0 has shape"):
            caffe.Net("net.prototxt", "weights", caffe.TEST)
        return
    y = caffe.Net("net.prototxt", "weights", caffe.TEST).forward(**X)["y"]
    assert_close(y, batch_norm(PARAMETERS, False, 1e-5))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (layer("BN", "bn_param { shift_filler {} }"), "BN"),
        ('dialect: "segnet"' + layer("BN", "bn_param { slope_filler {} }"), "PSPNetBN"),
        ('dialect: "segnet"' + layer("BN"), "BN"),
        (layer("BN") + layer("BN", "bn_param { bn_mode: INFERENCE }"), "BN"),
        (layer("BN") + layer("Upsample", "", "a b"), "BN"),
        (layer("BN"), "PSPNetBN"),
    ],
)
def test_the_meaning_of_bn_follows_from_its_fields_or_else_its_net(text, expected):
    net = parse_net(text).message
    assert net.layer[0].type == expected
    assert parse_net(str(net)).message == net


def test_a_bn_with_the_fields_of_both_forks_is_refused():
    with pytest.raises(CupressoError, match="mixes SegNet's bn_mode with PSPNet's frozen"):
        parse_net(layer("BN", "bn_param { bn_mode: LEARN frozen: true }"))


def unpooling(window, size):
    pooling = layer("Pooling", f"pooling_param {{ {window} }}", "x", "pool places", "pool")
    upsample = layer("Upsample", f"upsample_param {{ {size} }}", "other places")
    return pooling + upsample + layer("Silence", "", "pool", "", "silence")


@pytest.mark.parametrize("backend", ["reference", *FAST_BACKENDS])
@pytest.mark.parametrize("kernel", [(2, 2), (3, 4)])
def test_unpooling_puts_values_where_the_maxima_were_with_no_host_step(kernel, backend):
    (height, width), pooled = kernel, (3, 4, -(-5 // kernel[0]), -(-6 // kernel[1]))
    inputs = {**X, "other": normal(*pooled)}
    window = f"kernel_h: {height} kernel_w: {width} stride_h: {height} stride_w: {width}"
    harness = LayerHarness(unpooling(window, "upsample_h: 5 upsample_w: 6"), inputs, backend)
    result, expected, gradient = harness.run(), np.zeros(X["x"].shape), np.zeros(pooled)
    for index in np.ndindex(pooled):
        n, c, row, column = index
        tile = np.s_[n, c, row * height : (row + 1) * height, column * width : (column + 1) * width]
        is_maximum = X["x"][tile] == X["x"][tile].max()
        expected[tile] = is_maximum * inputs["other"][index]
        gradient[index] = result.top_gradients["y"][tile][is_maximum].item()
    assert_close(result.tops["y"], expected)
    assert_close(result.gradients["other"], gradient)
    harness.net.layers[-2].record(ops := Program(), [Tensor.dense(pooled)] * 2)
    assert harness.net.layers[-2].spec.type == "Upsample"
    assert not any(isinstance(op, Host) for op in ops.operations)


def test_unpooling_to_another_width_than_was_pooled_is_an_error():
    inputs = {"x": normal(2, 3, 6, 5), "other": normal(2, 3, 3, 3)}
    with pytest.raises(CupressoError, match=r"outside its pooling window. Set upsample_h"):
        run_layers(unpooling("kernel_size: 2 stride: 2", "scale: 2"), inputs)


def test_overlapping_windows_put_a_shared_maximum_back_once():
    x = np.zeros((1, 1, 5, 5))
    x[0, 0, 2, 2] = 1
    text = unpooling("kernel_size: 3 stride: 2", "upsample_h: 5 upsample_w: 5")
    assert_close(run_layers(text, {"x": x, "other": np.ones((1, 1, 2, 2))}).tops["y"], x)


LABELS = np.random.RandomState(0).randint(0, 5, (3, 1, 5, 6))  # 4 is void
WEIGHTS = [0.5, 2.0, 3.0, 0.25]


@pytest.mark.parametrize("is_on", [True, False])
def test_class_weighting_scales_each_pixels_loss_once_it_is_turned_on(is_on, caplog):
    settings = f"weight_by_label_freqs: {is_on} class_weighting: {WEIGHTS} ignore_label: 4"
    text = layer("SoftmaxWithLoss", f"loss_param {{ {settings} }}", "x labels")
    result = check_gradients(text, {**X, "labels": LABELS}, skip=["labels"])
    n, _, row, column = np.nonzero(LABELS < 4)
    scores, labels = X["x"][n, :, row, column], LABELS[LABELS < 4]
    losses = np.log(np.exp(scores).sum(1)) - scores[range(len(labels)), labels]
    weights = np.take(WEIGHTS, labels) if is_on else 1
    assert result.loss == pytest.approx(np.mean(losses * weights), rel=1e-5)
    assert ("no effect without weight_by_label_freqs" in caplog.text) != is_on


def test_segnets_accuracy_counts_the_pixels_that_the_loss_ignores_as_misses():
    text = layer("SoftmaxWithLoss", "loss_param { ignore_label: 4 }", "x labels", "loss", "loss")
    text += layer("Accuracy", "", "x labels")
    inputs = {**X, "labels": LABELS}
    accuracy = run_layers('dialect: "segnet"' + text, inputs).tops["y"]
    assert accuracy == pytest.approx((X["x"].argmax(1) == LABELS[:, 0]).mean())
    with pytest.raises(CupressoError, match="label 4 is out of range"):
        run_layers(text, inputs)


def test_sample_weights_test_drops_elements_in_test_as_in_train():
    text = layer("Dropout", "dropout_param { dropout_ratio: 0.75 sample_weights_test: true }")
    x = {"x": np.ones((100, 100))}
    y = check_gradients(text, x, phase="TEST").tops["y"]
    assert set(np.unique(y)) == {0, 4}
    assert y.mean() == pytest.approx(1, abs=0.06)


def test_selu_follows_its_formula():
    expected = 1.050701 * np.where(X["x"] > 0, X["x"], 1.673263 * np.expm1(X["x"]))
    assert_close(run_layers(layer("SeLu"), X).tops["y"], expected)


def test_alpha_dropout_keeps_the_mean_and_the_variance():
    text, x = layer("SeLuDropout", "selu_dropout_param { dropout_ratio: 0.3 }"), normal(200, 200)
    y = run_layers(text, {"x": x}).tops["y"]
    assert np.unique(y, return_counts=True)[1].max() / y.size == pytest.approx(0.3, abs=0.01)
    assert (y.mean(), y.var()) == pytest.approx((0, 1), abs=0.03)
    assert_close(run_layers(text, {"x": x}, phase="TEST").tops["y"], x)


def seg_accuracies(pairs, classes):
    matrix = np.zeros((classes, classes))
    np.add.at(matrix, tuple(np.transpose(pairs)), 1)
    hits, labelled = matrix.diagonal(), matrix.sum(1)
    unions = labelled + matrix.sum(0) - hits
    overlaps = [hit / union if union else 1 for hit, union in zip(hits, unions, strict=True)]
    recalls = hits[labelled > 0] / labelled[labelled > 0]
    return [[[[hits.sum() / matrix.sum(), recalls.mean(), np.mean(overlaps)]]]]


@pytest.mark.parametrize("backend", ["reference", *FAST_BACKENDS])
@pytest.mark.parametrize("reset", [True, False])
def test_seg_accuracy_follows_the_confusion_matrix(reset, backend):
    settings = f"seg_accuracy_param {{ ignore_label: [4, 3] reset: {reset} }}"
    inputs = {**X, "labels": LABELS}
    harness, pairs = LayerHarness(layer("SegAccuracy", settings, "x labels"), inputs, backend), []
    for seed in range(2):
        harness.inputs["x"] = scores = normal(3, 4, 5, 6, seed=seed)
        scores[:, 3] -= 9 * seed  # The second pass never predicts the class that has no label.
        counted = LABELS[:, 0] < 3
        new = list(zip(LABELS[:, 0][counted], scores.argmax(1)[counted], strict=True))
        pairs = new if reset else pairs + new
        assert_close(harness.run().tops["y"], np.array(seg_accuracies(pairs, 4)))

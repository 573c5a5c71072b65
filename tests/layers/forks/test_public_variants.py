"""Small layers, spellings and settings that public deploy nets take from various forks."""

import numpy as np
import pytest

import caffe
from cupresso.layers.core.fillers import Filler, Generator
from cupresso.protos import caffe_pb2 as pb
from cupresso.protos.prototxt import parse_net

from support.forks import REFINED, SSD_SETTINGS, save_model
from support.nets import assert_close, layer, normal, run_layers


def test_refinedet_is_ssd_on_the_priors_and_objects_of_its_first_stage(folder):
    def detect(settings, inputs):
        block = f"detection_output_param {{ {SSD_SETTINGS} {settings} }}"
        files = save_model(layer("DetectionOutput", block, " ".join(inputs)), inputs)
        return caffe.Net(*files, caffe.TEST).forward(**inputs)["y"][0, 0]

    found = detect("objectness_score: 0.4", REFINED)
    boxes, variances = REFINED["priors"].reshape(2, -1, 4)
    sizes, centres = boxes[:, 2:] - boxes[:, :2], (boxes[:, 2:] + boxes[:, :2]) / 2
    for image in range(2):
        moves = REFINED["moves"][image].reshape(-1, 4) * variances
        moved, halves = centres + moves[:, :2] * sizes, sizes * np.exp(moves[:, 2:]) / 2
        priors = np.stack([np.hstack([moved - halves, moved + halves]), variances])
        is_object = np.repeat(REFINED["objectness"][image, 1::2] >= 0.4, 3)
        inputs = {
            "offsets": REFINED["offsets"][image, None],
            "scores": REFINED["scores"][image, None] * is_object,
            "priors": priors.reshape(1, 2, -1),
        }
        assert_close(found[found[:, 0] == image, 1:], detect("", inputs)[:, 1:])


def test_clustered_priors_are_not_clipped_by_default():
    text = layer("PriorBoxClustered", "prior_box_param { width: 30 height: 4 }", "x image")
    result = run_layers(text, {"x": normal(1, 1, 1, 1), "image": normal(1, 1, 10, 20)})
    assert_close(result.tops["y"][0, 0], [-0.25, 0.3, 1.25, 0.7])


def test_use_blob_size_goes_with_a_second_bottom():
    settings = "interp_param { use_blob_size: true }"
    inputs = {"x": normal(1, 1, 2, 2), "model": normal(1, 3, 5, 4)}
    assert run_layers(layer("Interp", settings, "x model"), inputs).tops["y"].shape == (1, 1, 5, 4)
    with pytest.raises(caffe.CupressoError, match="use_blob_size must be true with two bottoms"):
        run_layers(layer("Interp", settings), inputs)


def test_the_msra_filler_allows_for_the_slope_of_the_rectifier():
    filler = Filler(pb.FillerParameter(type="msra", alpha=0.75))
    assert filler.values((1000, 50), Generator(0)).std() == pytest.approx(0.2 / 1.25, rel=0.02)


def test_deeplabs_old_syntax_is_read():
    net = parse_net(
        "layers { type: CONVOLUTION convolution_param { hole: 2 } }"
        "layers { type: INTERP interp_param { zoom_factor: 8 } }"
    ).message
    assert list(net.layer[0].convolution_param.dilation) == [2]
    assert (net.layer[1].type, net.layer[1].interp_param.zoom_factor) == ("Interp", 8)


def test_a_crop_in_the_old_syntax_aligns_its_bottoms():
    net = parse_net(
        'input: "x" input_dim: [1, 1, 8, 8] layers { type: CONVOLUTION bottom: "x" top: "wide" '
        "convolution_param { num_output: 1 kernel_size: 5 pad: 3 } }"
        'layers { type: CROP bottom: "wide" bottom: "x" top: "y" }'
    ).message
    assert list(net.layer[-1].crop_param.offset) == [1, 1]


def test_settings_for_memory_and_precision_are_dropped(caplog):
    plain = layer("ReLU")
    tuned = "richness: 200 mem_param { optimize_test: true } " + layer(
        "ReLU", "quantization_param { bw_layer_in: 8 }"
    )
    assert parse_net(tuned).message == parse_net(plain).message
    assert "ignoring richness, mem_param, quantization_param" in caplog.text

"""DetectionEvaluate and average precision against the fork's recorded results, and result files."""

import json
from pathlib import Path

import numpy as np
import pytest

import caffe
from cupresso.errors import CupressoError
from cupresso.layers.forks.ssd.average_precision import (
    AP_VERSIONS,
    average_precision,
    average_precisions,
)

from support.nets import input_layers, layer
from support.ssd import EVALUATION_CASES, SIZES, evaluation_case, recorded

pytestmark = pytest.mark.usefixtures("folder")


def net_of(text, inputs):
    Path("net.prototxt").write_text(input_layers({k: v.shape for k, v in inputs.items()}) + text)
    return caffe.Net("net.prototxt", caffe.TEST)


def evaluate(text, inputs):
    return net_of(text, inputs).forward(**inputs)["y"][0, 0]


@pytest.mark.parametrize(("number", "settings"), list(enumerate(EVALUATION_CASES)))
def test_rows_and_precisions_are_the_forks(number, settings):
    Path("sizes.txt").write_text(SIZES)
    rows = evaluate(*evaluation_case(settings))
    np.testing.assert_array_equal(rows, recorded(f"evaluation {number}"))
    precisions = [list(average_precisions(rows, version).values()) for version in AP_VERSIONS]
    np.testing.assert_allclose(precisions, recorded(f"precisions {number}"), atol=1e-6)


@pytest.mark.parametrize(
    ("version", "expected"),
    [("Integral", (1 / 2 + 2 / 3) / 4), ("MaxIntegral", 1 / 3), ("11point", 6 / 11 * 2 / 3)],
)
def test_average_precision_by_its_formula(version, expected):
    assert average_precision(np.array([0, 1, 1, 0]), 4, version) == pytest.approx(expected)


def test_an_image_without_detections_does_not_shift_the_sizes():
    """The boxes overlap by 1/3, but by more than half in an image of 2 by 2 pixels."""
    Path("sizes.txt").write_text("a 900 900\nb 900 900\nc 2 2\nd 900 900\n")
    inputs = {
        "data": np.zeros((2, 1)),
        "found": np.array([[[[0, 1, 0.9, 0, 0, 0.2, 1]]]]),
        "label": np.array([[[[0, 1, 0, 0.1, 0, 0.3, 1, 0]]]]),
    }
    net = net_of(evaluation_case('name_size_file: "sizes.txt"')[0], inputs)
    assert [net.forward(**inputs)["y"][0, 0, -1, 3] for _ in range(4)] == [0, 1, 0, 1]


def test_a_list_of_sizes_as_windows_saves_it_reads_the_same():
    Path("sizes.txt").write_bytes(b"\xef\xbb\xbfmy a\t20\t24\r\n\r\nb 30  28\r\nc 12.0 12")
    np.testing.assert_array_equal(
        evaluate(*evaluation_case(EVALUATION_CASES[2])), recorded("evaluation 2")
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [("a 3 4\nb 3\n", "sizes.txt:2: expected a name"), ("a 0 4", "sizes.txt:1"), ("", "empty")],
)
def test_a_broken_list_of_sizes_is_refused(text, message):
    Path("sizes.txt").write_text(text)
    with pytest.raises(CupressoError, match=message):
        evaluate(*evaluation_case(EVALUATION_CASES[2]))


def test_a_label_past_the_classes_is_refused():
    text, inputs = evaluation_case("")
    inputs["label"][0, 0, 0, 1] = 9
    with pytest.raises(CupressoError, match="label 9, which is out of range for 4 classes"):
        evaluate(text, inputs)


def save(output_format, passes=2):
    """Detect one box of class 1 in each of two images."""
    Path("sizes.txt").write_text("0042 100 200\nb 10 10\nunused 5 5\n")
    names = enumerate(["none", "17", "dog"])
    Path("map.txt").write_text("".join(f'item {{ name: "{x}" label: {n} }}' for n, x in names))
    settings = f"""detection_output_param {{ num_classes: 3 confidence_threshold: 0.5
        save_output_param {{ output_directory: "out/put" output_name_prefix: "det" num_test_image: 2
        output_format: "{output_format}" label_map_file: "map.txt" name_size_file: "sizes.txt" }} }}
    """
    inputs = {
        "offsets": np.zeros((1, 4)),
        "scores": np.array([[0.25, 0.75, 0]]),
        "priors": np.array([[[0.125, -0.5, 0.5, 0.25], [1, 1, 1, 1]]]),
    }
    net = net_of(layer("DetectionOutput", settings, " ".join(inputs)), inputs)
    for _ in range(passes):
        net.forward(**inputs)
    return {path.name: path.read_text() for path in Path("out/put").glob("*")}


def test_results_are_saved_after_the_last_image_and_again_after_each_round():
    assert save("VOC", passes=1) == {}
    expected = {"det17.txt": "0042 0.75 25 0 100 25\nb 0.75 1 0 4 2\n", "detdog.txt": ""}
    assert save("VOC", passes=5) == expected


def test_results_for_ilsvrc_and_coco():
    assert save("ILSVRC") == {"det.txt": "0042 1 0.75 25 0 100 25\nb 1 0.75 1 0 4 2\n"}
    assert json.loads(save("COCO", passes=4)["det.json"]) == [
        {"image_id": 42, "category_id": 17, "bbox": [25, 0, 75, 25], "score": 0.75},
        {"image_id": "b", "category_id": 17, "bbox": [1.25, 0, 3.75, 2.5], "score": 0.75},
    ]


def test_results_replace_no_other_file():
    Path("out/put").mkdir(parents=True)
    Path("out/put/det.txt").write_text("notes\n")
    with pytest.raises(CupressoError, match="is not a file of detections"):
        save("ILSVRC")
    assert Path("out/put/det.txt").read_text() == "notes\n"


def test_a_net_that_cannot_save_says_why_and_still_runs(messages):
    assert save("YOLO") == {}
    assert any("detections are not saved. Set output_format" in line for line in messages())

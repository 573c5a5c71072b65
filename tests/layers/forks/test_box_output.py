"""MS-CNN's BoxOutput, against its definition written as loops."""

from math import exp, log

import numpy as np
import pytest

import caffe
from cupresso.errors import CupressoError
from cupresso.protos.prototxt import parse_net

from support.forks import BOX_OUTPUT_CASES, save_model
from support.nets import assert_close, normal

pytestmark = pytest.mark.usefixtures("folder")


def forward(text, inputs):
    return caffe.Net(*save_model(text, inputs), caffe.TEST).forward(**inputs)


def extent(spec, cell, axis, place, cells, field, rate):
    """The start and the length of a cell's box, across for axis 0 and down for axis 1."""
    param, moves = spec.box_output_param, cell[-4:]
    if spec.HasField("bbox_reg_param"):
        moves = moves * spec.bbox_reg_param.bbox_std + spec.bbox_reg_param.bbox_mean
    shift = np.clip(moves[axis], -1 / param.field_xyr, 1 / param.field_xyr)
    length = field * exp(np.clip(moves[2 + axis], -log(param.field_whr), log(param.field_whr)))
    start = max(shift * field + (place + 0.5) * rate - length / 2, 0)
    return start, min(length, cells * rate - start)


def overlap(a, b):
    shared = np.prod([max(min(a[n + 2], b[n + 2]) - max(a[n], b[n]), 0) for n in (0, 1)])
    return shared / (sum((x[2] - x[0]) * (x[3] - x[1]) for x in (a, b)) - shared)


def regions(spec, maps):
    param, boxes, kept = spec.box_output_param, [], []
    for x, w, h, rate in zip(
        maps, param.field_w, param.field_h, param.downsample_rate, strict=True
    ):
        for row, column in np.ndindex(x.shape[1:]):
            cell = x[:, row, column]
            left, width = extent(spec, cell, 0, column, x.shape[2], w, rate)
            top, height = extent(spec, cell, 1, row, x.shape[1], h, rate)
            score = max(cell[1:-4]) - cell[0]
            if score >= param.fg_thr and min(width, height) >= param.min_size:
                boxes.append([left, top, left + width, top + height, score])
    for box in sorted(boxes, key=lambda box: box[4])[::-1][: param.max_nms_num or None]:
        if all(overlap(box, other) <= param.iou_thr for other in kept):
            kept.append(box)
    return kept[: param.max_post_nms_num or None]


@pytest.mark.parametrize("case", BOX_OUTPUT_CASES[:-1], ids=lambda case: case.name)
def test_box_output_agrees_with_a_plain_loop(case):
    (spec,) = parse_net(case.text).message.layer
    images = enumerate(zip(*case.inputs.values(), strict=True))
    expected = np.array([[image, *box] for image, maps in images for box in regions(spec, maps)])
    assert set(expected[:, 0]) == {0, 1}
    tops = forward(case.text, case.inputs)
    assert_close(tops, {"y": expected[:, :5, None, None], "z": expected[:, :, None, None]})


def test_with_no_region_the_tops_hold_the_forks_placeholders():
    tops = forward(BOX_OUTPUT_CASES[-1].text, BOX_OUTPUT_CASES[-1].inputs)
    assert tops["y"].ravel().tolist() == [0, 1, 1, 10, 10]
    assert tops["z"].ravel().tolist() == [0] * 6


@pytest.mark.parametrize(
    ("old", "new", "channels", "message"),
    [
        ("[8, 16]", "8", 7, "give each bottom"),
        ("field_whr: 1.5", "field_whr: 0", 7, "field_whr at least 1"),
        ("min_size: 22", 'nms_type: "IOMU"', 7, "only nms_type"),
        ("[0.1, 0, -0.2, 0]", "0", 7, "give four"),
        ("", "", 6, "it takes maps of"),
    ],
)
def test_mistakes_are_named(old, new, channels, message):
    case = BOX_OUTPUT_CASES[1]
    with pytest.raises(CupressoError, match=message):
        forward(case.text.replace(old, new), case.inputs | {"x": normal(2, channels, 6, 8)})

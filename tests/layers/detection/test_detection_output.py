"""DetectionOutput beside its definition, written as plain loops."""

from itertools import product

import numpy as np
import pytest

import caffe

PRIORS, CLASSES, LEAST = 150, 4, 0.25


def overlap(a, b):
    sides = [max(min(a[n + 2], b[n + 2]) - max(a[n], b[n]), 0) for n in (0, 1)]
    areas = [(box[2] - box[0]) * (box[3] - box[1]) for box in (a, b)]
    return sides[0] * sides[1] / (sum(areas) - sides[0] * sides[1])


def by_definition(boxes, scores, limit, eta, top_k, keep_top_k):
    rows = []
    for label in range(1, CLASSES):
        order = sorted(range(PRIORS), key=lambda n: -scores[n][label])
        kept, threshold = [], limit
        for n in [n for n in order if scores[n][label] > LEAST][: top_k if top_k >= 0 else None]:
            if all(overlap(boxes[n], boxes[other]) <= threshold for other in kept):
                kept.append(n)
                threshold *= eta if threshold > 0.5 else 1
        rows += [[0, label, scores[n][label], *boxes[n]] for n in kept]
    return sorted(rows, key=lambda row: -row[2])[: keep_top_k if keep_top_k >= 0 else None]


@pytest.mark.parametrize(
    ("suppression", "top_k", "keep_top_k"),
    list(product([(0.11, 1), (0.61, 1), (0.71, 0.9)], [-1, 7], [-1, 5, 20, 200])),
)
def test_rows_follow_the_definition_however_many_are_suppressed(
    folder, suppression, top_k, keep_top_k
):
    generator, (limit, eta) = np.random.default_rng(0), suppression
    corners = generator.random((PRIORS, 2)) * 0.6
    boxes = np.hstack([corners, corners + generator.uniform(0.2, 0.4, (PRIORS, 2))]).astype("f4")
    scores = generator.integers(32, size=(PRIORS, CLASSES)) / 32  # Many are equal.
    inputs = {
        "offsets": np.zeros((1, 4 * PRIORS)),
        "scores": scores.reshape(1, -1),
        "priors": np.stack([boxes, np.ones_like(boxes)]).reshape(1, 2, -1),
    }
    spec = caffe.NetSpec()
    for name, array in inputs.items():
        spec[name] = caffe.layers.Input(shape={"dim": array.shape})
    settings = {"num_classes": CLASSES, "confidence_threshold": LEAST, "keep_top_k": keep_top_k}
    settings["nms_param"] = {"nms_threshold": limit, "eta": eta, "top_k": top_k}
    bottoms = (spec[name] for name in inputs)
    spec["rows"] = caffe.layers.DetectionOutput(*bottoms, detection_output_param=settings)
    (folder / "net.prototxt").write_text(str(spec.to_proto()))
    rows = caffe.Net(folder / "net.prototxt", caffe.TEST).forward(**inputs)["rows"][0, 0]
    expected = by_definition(boxes.tolist(), scores.tolist(), limit, eta, top_k, keep_top_k)
    np.testing.assert_array_equal(rows, expected)

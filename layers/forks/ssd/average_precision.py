"""The average precision of each class, from the rows that DetectionEvaluate writes."""

import numpy as np

from ...detection.boxes import Array

AP_VERSIONS = ("Integral", "MaxIntegral", "11point")


def average_precisions(rows: Array, version: str) -> dict[int, float | None]:
    """Return the average precision of each class, or None for a class that is never detected."""
    totals = rows[rows[:, 0] == -1]
    found = rows[(rows[:, 0] != -1) & rows[:, 3:].any(1)]
    found = found[np.argsort(-found[:, 2], kind="stable")]
    precisions: dict[int, float | None] = {}
    for label in np.unique(totals[:, 1]):
        hits, count = found[found[:, 1] == label, 3], totals[totals[:, 1] == label, 2].sum()
        precisions[int(label)] = average_precision(hits, int(count), version) if len(hits) else None
    return precisions


def average_precision(hits: Array, true_boxes: int, version: str) -> float:
    """`hits` has a 1 for each right detection and a 0 for each wrong one, best score first.

    "Integral" is the area under the curve of precision over recall. "MaxIntegral" (VOC 2012) first
    raises each precision to the best at any higher recall. "11point" (VOC 2007) averages that
    precision at the recalls 0, 0.1, ..., 1.
    """
    if not true_boxes:
        return 0.0
    right = np.cumsum(hits, dtype=float)
    precision = right / np.arange(1, len(hits) + 1)
    if version != "Integral":
        precision = np.maximum.accumulate(precision[::-1])[::-1]
    if version != "11point":
        return float(precision @ hits / true_boxes)
    # The fork's recall is a float32, so that 7 of 10 falls just short of 0.7.
    recall = (right / true_boxes).astype(np.float32).astype(float)
    return float(np.append(precision, 0)[np.searchsorted(recall, np.arange(11) / 10)].mean())

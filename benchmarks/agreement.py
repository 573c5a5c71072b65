"""Checks that a peer predicts what we do: output by output, and element by element."""

from collections.abc import Collection, Iterator, Mapping

import numpy as np
from numpy.typing import NDArray

Outputs = Mapping[str, NDArray[np.floating]]

# An element's tolerance is _RELATIVE times itself plus _OF_LARGEST times the output's largest.
_RELATIVE, _OF_LARGEST = 1e-3, 1e-4


def differences(ours: Outputs, theirs: Outputs, detections: Collection[str] = ()) -> Iterator[str]:
    """Yield a sentence for each output that differs.

    The outputs named in `detections` are those of DetectionOutput layers. Engines order their rows
    differently and some pad them with zeros, so each row is compared with its nearest.
    """
    if ours.keys() != theirs.keys():
        yield f"The outputs are {sorted(theirs)}, but ours are {sorted(ours)}."
        return
    for name in ours:
        expected, actual = np.squeeze(ours[name]), np.squeeze(theirs[name])
        if name in detections:
            expected, actual = _rows_with_a_score(expected), _rows_with_a_score(actual)
        if expected.shape != actual.shape:
            yield f'Output "{name}" has the shape {actual.shape}, but ours has {expected.shape}.'
            continue
        if not expected.any():
            yield f'Output "{name}" is empty or all zeros, so it shows nothing.'
            continue
        if name in detections:
            actual = _in_the_order_of(expected, actual)
        # In a detection, the largest element would be a class number.
        largest = 1 if name in detections else np.abs(expected).max()
        is_close = np.isclose(actual, expected, _RELATIVE, _OF_LARGEST * largest)
        if not is_close.all():
            yield (
                f'Output "{name}" differs in {np.sum(~is_close)} of {is_close.size} elements, '
                f"by up to {np.abs(actual - expected).max():.3g}."
            )


def _rows_with_a_score(detections: NDArray[np.floating]) -> NDArray[np.floating]:
    rows = detections.reshape(-1, 7)
    return rows[~(rows[:, 2] <= 0)]  # A NaN stays, and fails the comparison.


def _in_the_order_of(
    expected: NDArray[np.floating], actual: NDArray[np.floating]
) -> NDArray[np.floating]:
    """Return the rows of `actual`, each used once, in the order of the rows nearest to them."""
    unused, order = list(range(len(actual))), []
    for row in expected:
        order.append(unused.pop(np.abs(actual[unused] - row).max(1).argmin()))
    return actual[order]

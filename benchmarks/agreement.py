"""Checks that a peer predicts what we do: output by output, and element by element."""

from collections.abc import Collection, Iterable, Iterator, Mapping

import numpy as np
from numpy.typing import ArrayLike, NDArray
from results import Row, check

Outputs = Mapping[str, NDArray[np.floating]]

# An element's tolerance is _RELATIVE times itself plus _OF_LARGEST times the output's largest.
_RELATIVE, _OF_LARGEST = 1e-3, 1e-4
# Among so many detections one may differ, since rounding decides between nearly equal scores.
_ROWS_FOR_A_TIE = 500
_BF16_ERROR = 0.01  # A relative error that a few roundings to 8 bits explain
_CONFIDENT, _SAME_DETECTION = 0.3, 0.02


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
        spared = len(expected) // _ROWS_FOR_A_TIE if name in detections else 0
        if np.sum(~np.atleast_2d(is_close).all(-1)) > spared:
            yield (
                f'Output "{name}" differs in {np.sum(~is_close)} of {is_close.size} elements, '
                f"by up to {np.abs(actual - expected).max():.3g}."
            )


def relative_error(exact: Iterable[ArrayLike], rounded: Iterable[ArrayLike]) -> float:
    """Return the largest of the arrays' errors, each as a norm over that of the exact array."""
    pairs = ((np.ravel(x), np.ravel(y)) for x, y in zip(exact, rounded, strict=True))
    return float(np.max([np.linalg.norm(y - x) / np.linalg.norm(x) for x, y in pairs]))


def rounding_check(what: str, ours: float, theirs: float) -> Row:
    """Return the check that bf16 moves our result no more than twice as far as a peer's."""
    ratio = ours / max(theirs, _BF16_ERROR)
    return check(f"Our error in {what} in bf16 over the peer's", ratio, at_most=2)


def detections_kept(exact: NDArray[np.floating], rounded: NDArray[np.floating]) -> list[bool]:
    """Return whether `rounded` has each confident detection, and a False for each that it adds.

    Two are the same if their images and classes are, and their scores and corners nearly so.
    """

    def found(rows: NDArray[np.floating], among: NDArray[np.floating]) -> list[bool]:
        confident = rows[rows[:, 2] >= _CONFIDENT]
        return [bool((np.abs(among - row).max(1) <= _SAME_DETECTION).any()) for row in confident]

    before, after = _rows_with_a_score(exact), _rows_with_a_score(rounded)
    return found(before, after) + [False] * found(after, before).count(False)


def _rows_with_a_score(detections: NDArray[np.floating]) -> NDArray[np.floating]:
    rows = detections.reshape(-1, 7)
    return rows[~(rows[:, 2] <= 0)]  # A NaN stays, and fails the comparison.


def _in_the_order_of(
    expected: NDArray[np.floating], actual: NDArray[np.floating]
) -> NDArray[np.floating]:
    """Return the rows of `actual`, each used once, in the order of the rows nearest to them."""
    distances = np.array([np.abs(actual - row).max(1) for row in expected])
    order = np.empty(len(expected), int)
    unused = np.arange(len(actual))
    # The closest pairs go first, so that a row with no partner takes none from another.
    for place in distances.min(1).argsort():
        order[place] = unused[distances[place, unused].argmin()]
        unused = unused[unused != order[place]]
    return actual[order]

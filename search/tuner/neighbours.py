"""The baseline: nearest neighbours by Euclidean distance between raw series."""

import numpy as np
from numpy.typing import NDArray

from ...errors import CupressoError
from ..data.dataset import Examples
from ..data.series import Floats, Series, resampled
from ..data.targets import LabelEncoder

_BLOCK = 1 << 22  # values in memory at once


def predict(train: Examples, series: Series, encoder: LabelEncoder, k: int = 1) -> Floats:
    """Return each class's fraction of the `k` neighbours, or the mean of their targets."""
    if not 1 <= k <= len(train):
        raise CupressoError(f"k is {k}, but must lie between 1 and {len(train)}.")
    # Centring avoids cancellation when the series have large offsets.
    mean = train.series.moments()[0]
    size = max(1, min(_BLOCK // train.series.values[0].size, 2048))
    nearest = []
    for start in range(0, len(series), size):
        ours = _flat(series[start : start + size], mean)
        parts = (_flat(train.series[n : n + size], mean) for n in range(0, len(train), size))
        distances = np.hstack([np.square(part).sum(1) - 2 * ours @ part.T for part in parts])
        ranked = distances.argmin(1)[:, None] if k == 1 else distances.argsort(1, kind="stable")
        nearest.append(ranked[:, :k])
    targets = train.targets[np.vstack(nearest)]
    votes = np.equal.outer(targets, np.arange(encoder.outputs)) if encoder.labels else targets
    return np.asarray(votes.mean(1), np.float32)


def _flat(series: Series, mean: NDArray[np.float64]) -> NDArray[np.float64]:
    """Centre and flatten the series, after stretching shorter ones to the full length."""
    stretched = np.array([resampled(x, series.layout.steps) for x in series.each()])
    return np.reshape(stretched - mean, (len(series), -1))

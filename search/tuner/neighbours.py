"""The baseline: nearest neighbours by Euclidean distance between raw series."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...errors import CupressoError
from ..candidate.metrics import scores
from ..data.dataset import Examples
from ..data.series import Floats, Series, resampled
from ..data.targets import LabelEncoder

log = logging.getLogger(__name__)

_BLOCK = 1 << 21  # values in memory at once
# A baseline scores no more series than this, and takes no more multiplications.
_MAX_SCORED, _MAX_WORK = 2000, 10**10


def baseline(
    train: Examples, test: Examples, encoder: LabelEncoder, metrics: Sequence[str]
) -> dict[str, float]:
    """Return the scores of 1-NN. Large sets are sampled, so that it takes about a second."""
    generator, size = np.random.default_rng(0), train.series.values[0].size
    if len(train) * len(test) * size > _MAX_WORK:
        scored = int(np.clip(_MAX_WORK // (len(train) * size), _MAX_SCORED // 4, _MAX_SCORED))
        test = test[np.sort(generator.permutation(len(test))[:scored])]
        if (kept := max(_MAX_WORK // (len(test) * size), 100)) < len(train):
            train = train[np.sort(generator.permutation(len(train))[:kept])]
        log.info("1-NN is scored on a sample: %d series against %d.", len(test), len(train))
    found = scores(predict(train, test.series, encoder), test.targets, metrics)
    return {name: found[name] for name in metrics}


def predict(train: Examples, series: Series, encoder: LabelEncoder, k: int = 1) -> Floats:
    """Return each class's fraction of the `k` neighbours, or the mean of their targets."""
    if not 1 <= k <= len(train):
        raise CupressoError(f"k is {k}, but must lie between 1 and {len(train)}.")
    size = max(1, min(_BLOCK // train.series.values[0].size, 1024))
    # Centring avoids cancellation when the series have large offsets.
    mean = train.series[:size].moments()[0]
    nearest = []
    for start in range(0, len(series), size):
        ours = _flat(series[start : start + size], mean)
        distances: NDArray[Any] = np.empty((len(ours), 0))
        rows: NDArray[Any] = np.empty((len(ours), 0), np.intp)
        for first in range(0, len(train), size):
            part = _flat(train.series[first : first + size], mean)
            numbers = np.broadcast_to(np.arange(len(part)) + first, (len(ours), len(part)))
            distances = np.hstack([distances, np.square(part).sum(1) - 2 * ours @ part.T])
            ranked = distances.argmin(1)[:, None] if k == 1 else distances.argsort(1, kind="stable")
            distances, rows = (
                np.take_along_axis(x, ranked[:, :k], 1)
                for x in (distances, np.hstack([rows, numbers]))
            )
        nearest.append(rows)
    targets = train.targets[np.vstack(nearest)]
    votes = np.equal.outer(targets, np.arange(encoder.outputs)) if encoder.labels else targets
    return np.asarray(votes.mean(1), np.float32)


def _flat(series: Series, mean: NDArray[np.float64]) -> NDArray[np.float64]:
    """Centre and flatten the series, after stretching shorter ones to the full length."""
    layout, stretched = series.layout, series.values
    if layout.is_masked:
        stretched = np.array([resampled(x, layout.steps) for x in series.each()])
    return np.reshape(stretched - mean, (len(series), -1))

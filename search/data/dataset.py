"""Series together with their targets, and stratified samples of them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...errors import CupressoError
from .series import Floats, Layout, Rows, Series, as_series
from .targets import LabelEncoder


@dataclass(frozen=True)
class Examples:
    series: Series
    targets: Floats  # as `LabelEncoder.encode` gives them

    @staticmethod
    def of(
        x: Any, y: Any, encoder: LabelEncoder, layout: Layout, names: tuple[str, str]
    ) -> "Examples":
        series, targets = as_series(x, names[0]), encoder.encode(y, names[1])
        if len(series) != len(targets):
            raise CupressoError(
                f"{names[0]} has {len(series)} series, but {names[1]} has {len(targets)} labels. "
                "Their lengths must be equal."
            )
        return Examples(series.fitted_to(layout, names[0]), targets)

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, rows: Rows | slice) -> "Examples":
        return Examples(self.series[rows], self.targets[rows])

    def split(self, count: int, generator: np.random.Generator) -> tuple["Examples", "Examples"]:
        """Return a stratified sample of `count`, and the rest. No class repeats until all occur."""
        order = _stratified_order(self.targets, generator)
        return self[np.sort(order[:count])], self[np.sort(order[count:])]


def unbatched(x: Any, y: Any, name: str) -> tuple[Any, Any]:
    """Return (x, y). If `y` is None, join the batches in `x`, each a pair of series and labels."""
    if y is not None:
        return x, y
    try:
        batches = x if hasattr(x, "__iter__") else map(x.__getitem__, range(len(x)))
        pairs = [(part, labels) for _, (part, labels) in zip(range(len(x)), batches, strict=False)]
        series = [one for part, _ in pairs for one in part]
        return series, np.concatenate([labels for _, labels in pairs])
    except (AttributeError, TypeError, ValueError) as error:
        raise CupressoError(
            f"With no labels, {name} must be a sequence of (X, y) batches that has a length."
        ) from error


def _stratified_order(targets: Floats, generator: np.random.Generator) -> Rows:
    """Return an order in which every prefix is stratified by class, or by the first target."""
    strata: NDArray[Any] = targets
    if targets.ndim == 2:
        ranks = targets[:, 0].argsort(kind="stable").argsort()
        strata = ranks // max(4, len(ranks) // 10)
    shuffled, keys = generator.permutation(len(targets)), np.empty(len(targets))
    for stratum in np.unique(strata):
        rows = np.flatnonzero(strata[shuffled] == stratum)
        keys[rows] = np.arange(len(rows)) / len(rows)
    return shuffled[keys.argsort(kind="stable")]

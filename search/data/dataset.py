"""Series together with their targets, and stratified samples of them."""

from dataclasses import dataclass, replace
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
    weights: Floats | None = None  # a factor for the loss of each series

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
        weights = None if self.weights is None else self.weights[rows]
        return Examples(self.series[rows], self.targets[rows], weights)

    def weighted(self, given: Any, name: str) -> "Examples":
        """Return the examples with these sample weights, unless they are None."""
        if given is None:
            return self
        weights = np.ravel(given)
        is_numbers = weights.dtype.kind in "fiub" and len(weights) == len(self)
        if not (is_numbers and np.isfinite(weights).all() and weights.min() >= 0 and weights.any()):
            raise CupressoError(
                f"The sample weights of {name} must be {len(self)} finite numbers of at least 0, "
                "one for each series, and not all 0."
            )
        return replace(self, weights=weights.astype(np.float32))

    def split(self, count: int, generator: np.random.Generator) -> tuple["Examples", "Examples"]:
        """Return a stratified sample of `count`, and the rest. No class repeats until all occur."""
        order = _stratified_order(self.targets, generator)
        return self[np.sort(order[:count])], self[np.sort(order[count:])]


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

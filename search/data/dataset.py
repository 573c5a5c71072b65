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
    groups: Rows | None = None  # Series of one group, such as a subject, are never split up.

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
        groups = None if self.groups is None else self.groups[rows]
        return Examples(self.series[rows], self.targets[rows], weights, groups)

    def grouped(self, given: Any) -> "Examples":
        """Return the examples with these groups, a number or a name for each, unless None."""
        if given is None:
            return self
        names = np.ravel(given)
        if len(names) != len(self):
            raise CupressoError(
                f"groups has {len(names)} values, but must have one for each of {len(self)} series."
            )
        found, numbers = np.unique(names.astype(str), return_inverse=True)
        if len(found) < 2:
            raise CupressoError(
                f'Every series is in the group "{found[0]}", so none can be held out. '
                "Give at least two groups, or validation data."
            )
        return replace(self, groups=numbers)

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
        if self.groups is not None:
            folds = self.folds(max(2, round(len(self) / max(len(self) - count, 1))), generator)
            return self[np.flatnonzero(folds != 0)], self[np.flatnonzero(folds == 0)]
        return self[np.sort(order[:count])], self[np.sort(order[count:])]

    def folds(self, count: int, generator: np.random.Generator) -> Rows:
        """Return the fold of each series, for stratified cross-validation over whole groups."""
        strata = np.unique(_strata(self.targets), return_inverse=True)[1]
        groups = np.arange(len(self)) if self.groups is None else self.groups
        groups = np.unique(groups, return_inverse=True)[1]
        held = np.zeros((count, strata.max() + 1))
        folds, shares = np.empty(len(self), np.intp), 1 / np.bincount(strata)
        members = np.split(groups.argsort(kind="stable"), np.bincount(groups).cumsum()[:-1])
        shuffled = [members[n] for n in generator.permutation(len(members))]
        # Each group, largest first, goes to the fold that has the least of its classes so far.
        for rows in sorted(shuffled, key=len, reverse=True):
            own = np.bincount(strata[rows], shares[strata[rows]], len(shares))
            fold = np.lexsort((held.sum(1), held @ own))[0]
            held[fold] += own
            folds[rows] = fold
        return folds


def _strata(targets: Floats) -> NDArray[Any]:
    """Return each series' class or, in regression, the quantile of its first target."""
    if targets.ndim == 1:
        return targets
    ranks = targets[:, 0].argsort(kind="stable").argsort()
    return np.asarray(ranks // max(4, len(ranks) // 10))


def _stratified_order(targets: Floats, generator: np.random.Generator) -> Rows:
    """Return an order in which every prefix is stratified by class, or by the first target."""
    strata = _strata(targets)
    shuffled, keys = generator.permutation(len(targets)), np.empty(len(targets))
    for stratum in np.unique(strata):
        rows = np.flatnonzero(strata[shuffled] == stratum)
        keys[rows] = np.arange(len(rows)) / len(rows)
    return shuffled[keys.argsort(kind="stable")]

"""Series together with their targets, and stratified samples of them."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...errors import CupressoError
from .series import Floats, Layout, Rows, Series, as_series
from .targets import LabelEncoder

_FOLDS, _MAX_HELD_OUT = 4, 1000


@dataclass(frozen=True)
class Fold:
    """Rows to train on and rows to score. The rest of a large held-out group is in neither."""

    training: Rows
    held_out: Rows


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
        return self[np.sort(order[:count])], self[np.sort(order[count:])]

    def folds(self, generator: np.random.Generator) -> list[Fold]:
        """Return up to four folds for cross-validation. Each is stratified, or has whole groups."""
        size = min(max(round(len(self) / _FOLDS), 1), _MAX_HELD_OUT)
        if self.groups is None:
            # The first fold's training part must have room for every class.
            classes = len(np.unique(self.targets)) if self.targets.ndim == 1 else 0
            size = len(self) - max(len(self) - size, classes, 2)
            if size < 1:
                raise CupressoError(f"{len(self)} series are too few to keep any for validation.")
            order = _stratified_order(self.targets, generator)[::-1]
            parts = np.split(order, range(size, len(order), size))[:_FOLDS]
        else:
            parts = [generator.permutation(x) for x in self._group_folds(generator) if len(x)]
        everything = np.arange(len(self))
        return [Fold(np.setdiff1d(everything, x), np.sort(x[:_MAX_HELD_OUT])) for x in parts]

    def _group_folds(self, generator: np.random.Generator) -> list[Rows]:
        """Deal each group, largest first, to the fold that has the least of its classes so far."""
        strata = np.unique(_strata(self.targets), return_inverse=True)[1]
        groups = np.unique(np.asarray(self.groups), return_inverse=True)[1]
        members = np.split(groups.argsort(kind="stable"), np.bincount(groups).cumsum()[:-1])
        shuffled = [members[n] for n in generator.permutation(len(members))]
        folds, shares = np.empty(len(self), np.intp), 1 / np.bincount(strata)
        held = np.zeros((_FOLDS, len(shares)))
        for rows in sorted(shuffled, key=len, reverse=True):
            own = np.bincount(strata[rows], shares[strata[rows]], len(shares))
            folds[rows] = fold = np.lexsort((held.sum(1), held @ own))[0]
            held[fold] += own
        # A fold that takes all of a class leaves none to learn it from, so it comes last.
        order = (held > 1 - 1e-9).sum(1).argsort(kind="stable")
        return [np.flatnonzero(folds == fold) for fold in order]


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

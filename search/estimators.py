"""A classifier and a regressor for scikit-learn. Each runs `tune` when it is fitted."""

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ..errors import CupressoError
from ..extras import import_optional
from .data.arguments import check_count
from .data.collection import read_collection
from .data.series import Floats, Source
from .models import FAMILIES
from .task import Task
from .tuner.space import ModelTypes
from .tuning import DEFAULT_ENSEMBLE, tune

import_optional("sklearn", "sklearn", "An estimator")

from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin  # noqa: E402
from sklearn.utils import check_random_state  # noqa: E402
from sklearn.utils.class_weight import compute_class_weight  # noqa: E402
from sklearn.utils.multiclass import check_classification_targets  # noqa: E402
from sklearn.utils.validation import check_is_fitted, column_or_1d  # noqa: E402


# scikit-learn reads the parameters from the `__init__` that the dataclass writes.
@dataclass(kw_only=True, repr=False, eq=False)
class _Estimator(BaseEstimator):  # type: ignore[misc]
    budget: float | None = None
    trials: int | None = None
    sampler: str = "tpe"
    ensemble: int = DEFAULT_ENSEMBLE
    model_types: ModelTypes = tuple(FAMILIES)
    ranges: Mapping[str, Any] | None = None
    channels_first: bool | None = None
    random_state: int | np.random.RandomState | None = 0
    gpu: int | None = None

    def _fit(self, X: Any, y: Any, task: Task, keywords: Mapping[str, Any]) -> None:
        collection, seed = read_collection(X, self.channels_first), self.random_state
        if not isinstance(seed, Integral):
            seed = check_random_state(seed).randint(2**31 - 1)
        tuned = tune(
            collection.series,
            y,
            budget=self.budget,
            trials=self.trials,
            sampler=self.sampler,
            seed=check_count(seed, "random_state", least=0),
            ensemble=check_count(self.ensemble, "ensemble"),
            task=task,
            model_types=self.model_types,
            gpu=self.gpu,
            **(self.ranges or {}),
            **keywords,
        )
        assert tuned.model is not None
        self.model_, self.results_ = tuned.model, tuned.results
        self.columns_ = collection.columns
        if collection.has_named_channels:
            self.model_.source = Source(collection.columns)

    def _outputs(self, X: Any) -> Floats:
        check_is_fitted(self)
        collection = read_collection(X, self.channels_first is not False, self.columns_)
        found, wanted = collection.series.layout.channels, self.model_.design.layout.channels
        if found != wanted:
            raise CupressoError(
                f"X is read as {found} channel(s), but had {wanted} in fit. Give the same layout."
            )
        return self.model_.predict(collection.series)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.three_d_array = True
        tags.non_deterministic = self.trials is None or self.budget is not None
        return tags


@dataclass(kw_only=True, repr=False, eq=False)
class TimeSeriesClassifier(ClassifierMixin, _Estimator):  # type: ignore[misc]
    """A scikit-learn classifier whose `fit` runs `tune`.

    `budget`, `trials`, `sampler`, `ensemble`, `model_types` and `gpu` are as in `tune`. `ranges` is
    a dict of its ranges, `random_state` is its seed, and `class_weight` is a dict or "balanced".
    Arrays are (series, channels, steps) unless `channels_first` is False.

    Attributes:
        model_: The trained `Model`.
        results_: A dict for each candidate.
        classes_: The labels, in the order of the columns of `predict_proba`.
    """

    class_weight: Mapping[Any, float] | str | None = None

    def fit(self, X: Any, y: Any, **keywords: Any) -> Self:
        """Search, and train the best candidates on all of the data.

        Args:
            X: (series, channels, steps), (series, steps), a list of series, or a DataFrame.
            y: The labels, in the shape (series,).
            **keywords: Further arguments of `tune`, such as `groups`.

        Raises:
            CupressoError: The data or a parameter are wrong.
        """
        y = column_or_1d(y, warn=True)
        check_classification_targets(y)
        classes, weights = np.unique(y), None
        if self.class_weight is not None:
            factors = compute_class_weight(self.class_weight, classes=classes, y=y)
            weights = dict(zip(classes.tolist(), factors, strict=True))
        self._fit(X, y, Task.classification, {"class_weight": weights, **keywords})
        self.classes_ = classes
        return self

    def predict_proba(self, X: Any) -> Floats:
        """Return the probabilities for `X` as (series, classes), in the order of `classes_`."""
        outputs = self._outputs(X)
        return outputs[:, self.model_.design.coding.encode(self.classes_, "y").astype(int)]

    def predict(self, X: Any) -> NDArray[Any]:
        """Return the most probable label of each series in `X`, in the shape (series,)."""
        best = self.predict_proba(X).argmax(1)
        return np.asarray(self.classes_[best])


class TimeSeriesRegressor(RegressorMixin, _Estimator):  # type: ignore[misc]
    """A scikit-learn regressor whose `fit` runs `tune`.

    It has the parameters of `TimeSeriesClassifier`, except `class_weight`.

    Attributes:
        model_: The trained `Model`.
        results_: A dict for each candidate.
    """

    def fit(self, X: Any, y: Any, **keywords: Any) -> Self:
        """Search, and train the best candidates on all of the data.

        Args:
            X: (series, channels, steps), (series, steps), a list of series, or a DataFrame.
            y: The targets, in the shape (series,) or (series, targets).
            **keywords: Further arguments of `tune`, such as `groups`.

        Raises:
            CupressoError: The data or a parameter are wrong.
        """
        if y is None:
            raise CupressoError("y is None. Give one target, or a row of them, for each series.")
        self._fit(X, y, Task.regression, keywords)
        self.target_shape_ = np.asarray(y).shape[1:]
        return self

    def predict(self, X: Any) -> Floats:
        """Return the predictions for `X`, as (series,) or (series, targets) like `y` in `fit`."""
        return self._outputs(X).reshape(-1, *self.target_shape_)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

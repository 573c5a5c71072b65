"""Scores of a model's outputs, under Keras's names."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from ...errors import CupressoError
from ...spelling import did_you_mean
from ..data.series import Floats
from ..task import Task

Matrix = NDArray[np.float64]
_MIN_PROBABILITY = 1e-7


def _accuracy(outputs: Matrix, wanted: Matrix) -> float:
    return float(wanted[np.arange(len(wanted)), outputs.argmax(1)].mean())


def _squared(outputs: Matrix, wanted: Matrix) -> float:
    return float(np.square(outputs - wanted).mean())


def _absolute(outputs: Matrix, wanted: Matrix) -> float:
    return float(np.abs(outputs - wanted).mean())


_METRICS: dict[str, Callable[[Matrix, Matrix], float]] = {
    **dict.fromkeys(("accuracy", "categorical_accuracy"), _accuracy),
    **dict.fromkeys(("mean_squared_error", "mse"), _squared),
    **dict.fromkeys(("mean_absolute_error", "mae"), _absolute),
    "root_mean_squared_error": lambda outputs, wanted: float(np.sqrt(_squared(outputs, wanted))),
}


def metric_names(given: str | Sequence[str] | None, task: Task) -> list[str]:
    if not given:
        return ["accuracy" if task is Task.classification else "mean_squared_error"]
    names = [
        "accuracy" if x == "acc" else x for x in ([given] if isinstance(given, str) else given)
    ]
    for name in names:
        if name not in _METRICS:
            hint = did_you_mean(str(name), _METRICS) or f" Use one of {', '.join(_METRICS)}."
            raise CupressoError(f'Unknown metric "{name}".{hint}')
        if task is Task.regression and higher_is_better(name):
            raise CupressoError(f"The metric {name} has no meaning in regression.")
    return names


def higher_is_better(name: str) -> bool:
    """Return whether a higher value of the metric is better."""
    return _METRICS.get(name) is _accuracy


def error_of_mean(known: Floats, targets: Floats, name: str = "mean_squared_error") -> float:
    """Return a regression's metric if the mean of the `known` targets is predicted every time."""
    return _METRICS[name](known.mean(0, np.float64), targets.astype(np.float64))


def scores(
    outputs: Floats,
    targets: Floats,
    names: Sequence[str],
    class_weights: Sequence[float] = (),
    weights: Floats | None = None,
) -> dict[str, float]:
    """Return the loss (cross-entropy or mean squared error), followed by each metric.

    As in Keras, the weights of classes and of samples scale only the loss.
    """
    found = outputs.astype(np.float64)
    if targets.ndim == 2:
        wanted = targets.astype(np.float64)
        losses = np.square(found - wanted).mean(1)
    else:
        wanted = np.equal.outer(targets, np.arange(found.shape[1])).astype(np.float64)
        losses = -np.log(np.maximum((found * wanted).sum(1), _MIN_PROBABILITY))
        losses *= wanted @ class_weights if class_weights else 1
    loss = float(np.mean(losses if weights is None else losses * weights))
    return {"loss": loss} | {name: _METRICS[name](found, wanted) for name in names}

"""Architecture search for time series, with mcfly's interface. See docs/search.md."""

from typing import Any

from ..errors import CupressoError, Diverged
from . import find_architecture, modelgen, models, task
from .find_architecture import (
    find_best_architecture,
    findBestArchitecture,
    kNN_accuracy,
    kNN_performance,
    train_models_on_samples,
)
from .model import History, Model, load_model
from .modelgen import generate_models
from .old_pickles import register_former_names
from .reading import SeriesData, read_series
from .task import Task
from .tuner.results import write_report
from .tuning import Tuned, tune

__all__ = [
    "CupressoError",
    "Diverged",
    "History",
    "Model",
    "SeriesData",
    "Task",
    "Tuned",
    "findBestArchitecture",
    "find_architecture",
    "find_best_architecture",
    "generate_models",
    "kNN_accuracy",
    "kNN_performance",
    "load_model",
    "modelgen",
    "models",
    "read_series",
    "task",
    "train_models_on_samples",
    "tune",
    "write_report",
]

register_former_names()


def __getattr__(name: str) -> Any:
    """Import the estimators only when they are used, since they need scikit-learn."""
    if name not in ("TimeSeriesClassifier", "TimeSeriesRegressor"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from . import estimators

    return getattr(estimators, name)

"""A random search over a fixed number of candidates, as in mcfly's module of this name."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import isnan, nan
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import CupressoError, Diverged
from ..files import StrPath
from .candidate.metrics import error_of_mean, higher_is_better, metric_names, scores
from .candidate.storage import make_folder
from .data.arguments import check_count, new_seed
from .data.batches import labelled
from .data.dataset import Examples
from .data.series import Layout, Source, common_layout, warn_of_swapped_axes
from .data.targets import LabelEncoder, encoder_for
from .model import History, Model
from .modelgen import generate_models
from .models.family import Hyperparameters
from .tuner import neighbours
from .tuner.results import append_results, result_of

_MAX_PATIENCE = 5


@dataclass(frozen=True)
class _Splits:
    train: Examples
    validation: Examples
    encoder: LabelEncoder
    layout: Layout

    @staticmethod
    def of(
        given: Sequence[Any],
        task: str | None,
        outputs: int | None = None,
        channels_first: bool | None = False,
    ) -> "_Splits":
        source = Source(channels_first=bool(channels_first))
        first = labelled(given[0], given[1], "X_train", source=source)
        second = labelled(given[2], given[3], "X_val", source=first.series.source)
        if channels_first is None:
            warn_of_swapped_axes(first.series, "X_train")
        encoder = encoder_for(first.y, "y_train", task, outputs)
        layout = common_layout(first.series, second.series)
        train = first.examples(encoder, layout, ("X_train", "y_train"))
        validation = second.examples(encoder, layout, ("X_val", "y_val"))
        return _Splits(train, validation, encoder, layout)

    def subset(self, size: int | None, seed: int) -> "_Splits":
        if (
            size is None
            or size == -1
            or check_count(size, "subset_size", least=2) >= len(self.train)
        ):
            return self
        return replace(self, train=self.train.split(size, np.random.default_rng(seed))[0])

    def nearest(self, metric: str, k: int = 1) -> float:
        outputs = neighbours.predict(self.train, self.validation.series, self.encoder, k)
        return scores(outputs, self.validation.targets, [metric])[metric]


def train_models_on_samples(
    X_train: Any,
    y_train: Any,
    X_val: Any,
    y_val: Any,
    models: Sequence[tuple[Model, Hyperparameters, str]],
    nr_epochs: int = 5,
    subset_size: int | None = 100,
    verbose: bool = True,
    outputfile: StrPath | None = None,
    model_path: StrPath | None = None,
    early_stopping_patience: int | str | None = "auto",
    batch_size: int = 20,
    metric: str | None = None,
    class_weight: Mapping[Any, float] | None = None,
    *,
    early_stopping: bool | None = None,
) -> tuple[list[History], dict[str, list[float]], list[float]]:
    """Train each candidate on a subset of the data, and score it on the validation data.

    Args:
        X_train: The series: (series, steps, channels), (series, steps), or a list of any lengths.
        y_train: A label, a one-hot row, a number or a row of numbers for each series.
        X_val: The validation series.
        y_val: Their labels or targets.
        models: The candidates, as `generate_models` returns them.
        nr_epochs: The number of epochs for each candidate.
        subset_size: The number of training series to use, or None for all.
        verbose: Whether to print the progress.
        outputfile: A JSON file to which each candidate's results are appended.
        model_path: A folder in which each candidate is saved.
        early_stopping_patience: Stop after this many epochs with no lower validation loss. "auto"
            is a tenth of `nr_epochs` and at most 5, and None never stops early.
        batch_size: The largest batch size.
        metric: The name of a further metric to report.
        class_weight: A weight in the loss for each class, by label.
        early_stopping: False turns early stopping off.

    Returns:
        The histories, each metric's last validation values, and the validation losses, all in the
            order of `models`. The values of a candidate that diverges are NaN.

    Raises:
        CupressoError: The data or an argument are wrong.
    """
    if not models:
        raise CupressoError("There are no models to train.")
    first = models[0][0]
    splits = _Splits.of((X_train, y_train, X_val, y_val), first.task, first.outputs)
    patience = None if early_stopping is False else early_stopping_patience
    for model, _, _ in models:
        model.metrics = list(
            dict.fromkeys(metric_names(metric or model.metrics, model.task) + model.metrics)
        )
    trainer = _Trainer(
        nr_epochs, patience, batch_size, class_weight, verbose, outputfile, model_path
    )
    return trainer.train(models, splits.subset(subset_size, first.seed))


def find_best_architecture(
    X_train: Any,
    y_train: Any,
    X_val: Any,
    y_val: Any,
    verbose: bool = True,
    number_of_models: int = 5,
    nr_epochs: int = 5,
    subset_size: int | None = 100,
    outputpath: StrPath | None = None,
    model_path: StrPath | None = None,
    metric: str | None = None,
    class_weight: Mapping[Any, float] | None = None,
    *,
    task: str | None = None,
    seed: int | None = None,
    batch_size: int = 20,
    early_stopping_patience: int | str | None = "auto",
    channels_first: bool | None = None,
    **kwargs: Any,
) -> tuple[Model, Hyperparameters, str, float]:
    """Run mcfly's random search: generate candidates, train each briefly, and return the best.

    Args:
        X_train: The series: (series, steps, channels), (series, steps), or a list of any lengths.
        y_train: A label, a one-hot row, a number or a row of numbers for each series.
        X_val: The validation series.
        y_val: Their labels or targets.
        verbose: Whether to print the progress.
        number_of_models: The number of candidates.
        nr_epochs: The number of epochs for each candidate.
        subset_size: The number of training series to use, or None for all.
        outputpath: A JSON file to which each candidate's results are appended.
        model_path: A folder in which each candidate is saved.
        metric: The metric that ranks the candidates. By default it is the accuracy or the mean
            squared error.
        class_weight: A weight in the loss for each class, by label.
        task: "classification" or "regression". By default it is inferred from `y_train`.
        seed: The seed of the subset, the candidates and their training.
        batch_size: The largest batch size.
        early_stopping_patience: As in `train_models_on_samples`.
        channels_first: Whether arrays are (series, channels, steps).
        **kwargs: Further arguments of `generate_models`, such as `model_types` or `gpu`.

    Returns:
        The best model, its hyperparameters, the name of its family, and the validation score of the
            nearest-neighbour baseline (1-NN).

    Raises:
        CupressoError: The data or an argument are wrong.
        Diverged: Every candidate has diverged.
    """
    seed = new_seed() if seed is None else seed
    splits = _Splits.of((X_train, y_train, X_val, y_val), task, channels_first=channels_first)
    splits = splits.subset(subset_size, new_seed(seed))
    encoder, layout = splits.encoder, splits.layout
    metrics = metric_names(metric, encoder.task) + metric_names(
        kwargs.pop("metrics", metric), encoder.task
    )
    shape, metric = (len(splits.train), layout.steps, layout.channels), metrics[0]
    kwargs |= {"task": encoder.task, "metrics": list(dict.fromkeys(metrics)), "seed": seed}
    models = generate_models(shape, encoder.outputs, number_of_models, **kwargs)
    settings = nr_epochs, early_stopping_patience, batch_size, class_weight, verbose
    _, found, losses = _Trainer(*settings, outputpath, model_path).train(models, splits)

    sign = -1 if higher_is_better(metric) else 1
    ranks = [(sign * found[metric][n], loss, n) for n, loss in enumerate(losses) if not isnan(loss)]
    if not ranks:
        raise Diverged("Every candidate has diverged. Lower the range of the learning rate.")
    best, baseline = min(ranks)[-1], splits.nearest(metric)
    model, hyperparameters, model_type = models[best]
    if verbose:
        print(f"The best is model {best}, {model_type} with {hyperparameters}")
        print(f"Validation {metric}: {found[metric][best]:.4g}, and {baseline:.4g} for 1-NN")
    if sign * baseline < sign * found[metric][best]:
        warnings.warn(
            f"1-NN beats the best model: its {metric} is {baseline:.4g}, and the model's "
            f"{found[metric][best]:.4g}. Try more epochs, more models or a larger subset.",
            stacklevel=2,
        )
    if not encoder.labels:
        _compare_with_mean(splits, metric, found[metric][best], verbose)
    return model, hyperparameters, model_type, baseline


def _compare_with_mean(splits: _Splits, metric: str, error: float, verbose: bool) -> None:
    mean = error_of_mean(splits.train.targets, splits.validation.targets, metric)
    if verbose:
        print(f"Validation {metric} of always predicting the mean: {mean:.4g}")
    if mean <= error:
        warnings.warn(
            f"The best model is no better than always predicting the mean: its {metric} is "
            f"{error:.4g}, and the mean's {mean:.4g}.",
            stacklevel=3,
        )


def kNN_performance(
    X_train: Any, y_train: Any, X_val: Any, y_val: Any, k: int = 1, task: str | None = None
) -> float:
    """Return the validation accuracy, or mean squared error, of k-nearest neighbours.

    Args:
        X_train: The series: (series, steps, channels), (series, steps), or a list of any lengths.
        y_train: A label or target for each series.
        X_val: The validation series.
        y_val: Their labels or targets.
        k: The number of neighbours.
        task: "classification" or "regression". By default it is inferred from `y_train`.
    """
    splits = _Splits.of((X_train, y_train, X_val, y_val), task)
    return splits.nearest(metric_names(None, splits.encoder.task)[0], check_count(k, "k"))


findBestArchitecture = find_best_architecture
kNN_accuracy = kNN_performance


@dataclass(frozen=True)
class _Trainer:
    epochs: int
    patience: int | str | None
    batch_size: int
    class_weight: Mapping[Any, float] | None
    verbose: bool
    results: StrPath | None
    folder: StrPath | None

    def train(
        self, models: Sequence[tuple[Model, Hyperparameters, str]], splits: _Splits
    ) -> tuple[list[History], dict[str, list[float]], list[float]]:
        patience = self._patience()
        settings: dict[str, Any] = {
            "class_weights": splits.encoder.class_weights(self.class_weight)
        }
        settings["batch_size"] = check_count(self.batch_size, "batch_size")
        if self.results is not None:  # Find an unwritable file before training starts.
            append_results(self.results, [])
        folder = None if self.folder is None else make_folder(self.folder)
        last: dict[str, list[float]] = {name: [] for name in models[0][0].metrics_names}
        for number, (model, hyperparameters, model_type) in enumerate(models):
            if self.verbose:
                print(f"Training model {number}, {model_type}", flush=True)
            model.build(splits.layout, splits.encoder, splits.train)
            model.recipe = replace(model.recipe, **settings)
            is_finite = self._train_one(model, splits, patience)
            for name, values in last.items():
                values.append(model.history.history.get(f"val_{name}", [nan])[-1])
            if self.results is not None:
                result = result_of(model_type, hyperparameters, model.history, is_finite)
                append_results(self.results, [result])
            if folder and is_finite:
                model.save(Path(folder, f"model_{number}"))
        return [model.history for model, _, _ in models], last, last["loss"]

    def _train_one(self, model: Model, splits: _Splits, patience: int | None) -> bool:
        if (model.design.coding, model.design.layout.steps) != (
            splits.encoder,
            splits.layout.steps,
        ):
            raise CupressoError("A model has been trained on other classes or lengths before.")
        try:
            model.train(splits.train, splits.validation, self.epochs, patience, self.verbose)
        except Diverged:
            nothing = dict.fromkeys(model.metrics_names, nan)
            model.history.add(len(model.history.epoch), nothing, nothing)
            if self.verbose:
                print("It has diverged.")
            return False
        return True

    def _patience(self) -> int | None:
        if self.patience == "auto":
            return min(check_count(self.epochs, "nr_epochs") // 10, _MAX_PATIENCE)
        return None if self.patience is None else check_count(self.patience, "The patience", 0)

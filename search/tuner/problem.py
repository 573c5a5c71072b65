"""The data of one search, with the folds and the score by which candidates are compared."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from ...export.reports.search_report import Confusion
from ..candidate.metrics import metric_names, scores
from ..data.arguments import new_seed
from ..data.dataset import Examples, Fold
from ..data.series import Floats
from ..data.targets import LabelEncoder
from ..model import Model
from ..ridge.model import RidgeModel
from .results import Result
from .space import SearchSpace

_SAMPLE_VALUES, _MIN_SAMPLE = 1 << 22, 256  # from which a net's standardisation is measured


@dataclass(frozen=True)
class Problem:
    """The validation set is `given_validation` if there is one, and else the first fold."""

    examples: Examples
    given_validation: Examples | None
    encoder: LabelEncoder
    space: SearchSpace
    seed: int
    class_weights: tuple[float, ...]
    gpu: int | None

    @cached_property
    def metrics(self) -> list[str]:
        return metric_names(None, self.encoder.task)

    @cached_property
    def folds(self) -> list[Fold]:
        return self.examples.folds(np.random.default_rng(new_seed(self.seed)))

    @cached_property
    def held_out(self) -> list[Examples]:
        """The series on which each fold is scored."""
        if self.given_validation:
            return [self.given_validation]
        return [self.examples[fold.held_out] for fold in self.folds]

    @property
    def validation(self) -> Examples:
        return self.held_out[0]

    @cached_property
    def train(self) -> Examples:
        return self.examples if self.given_validation else self.examples[self.folds[0].training]

    def training_part(self, fold: int) -> Examples:
        return self.examples[self.folds[fold].training] if fold else self.train

    @property
    def batch(self) -> int:
        return 16 if len(self.examples) < 400 else 32 if len(self.examples) < 4000 else 64

    def steps(self, count: int, epochs: int, least: int) -> int:
        return max(epochs * count // self.batch, least)

    def model(self, name: str, drawn: dict[str, Any], seed: int) -> Model:
        model = self.space.candidate(name, drawn, self.encoder.task, seed).model
        series = self.examples.series
        most = max(_SAMPLE_VALUES // series.values[0].size, _MIN_SAMPLE)
        model.build(series.layout, self.encoder, self.examples[:: -(-len(series) // most)])
        model.recipe = replace(
            model.recipe, batch_size=self.batch, class_weights=self.class_weights
        )
        model.metrics, model.gpu = self.metrics, self.gpu
        return model

    def model_of(self, result: Result, seed: int) -> Model:
        drawn = {key: result[key] for key in result["hyperparameters"]}
        return self.model(result["modeltype"], drawn, seed)

    def solve(self, model: RidgeModel, deadline: float) -> tuple[dict[str, float], list[Floats]]:
        """Fit to all the data. Return the training scores, and the outputs for `held_out`."""
        own = model.solve(self.examples, self.folds, deadline)
        given = self.given_validation
        outputs = [model.predict(given.series)] if given else model.held_out
        model.free_net()
        return own, outputs

    def errors(self, outputs: Sequence[Floats]) -> Floats:
        """Return the errors of the first folds' outputs, scaled by the class weights' roots."""
        found = np.vstack(outputs)
        targets = np.concatenate([each.targets for each in self.held_out[: len(outputs)]])
        if not self.encoder.labels:
            return np.asarray(found - targets)
        errors = found - np.equal.outer(targets, np.arange(self.encoder.outputs))
        if self.class_weights:
            weights = np.take(self.class_weights, targets.astype(int))
            errors *= np.sqrt(weights / weights.mean())[:, None]
        return np.asarray(errors)

    def score(self, outputs: Sequence[Floats]) -> float:
        """Return the MSE, or the Brier score: accuracy often ties, and outliers swamp the loss."""
        return float(np.square(self.errors(outputs), dtype=np.float64).mean())

    def validation_scores(self, outputs: Floats) -> dict[str, float]:
        return scores(outputs, self.validation.targets, self.metrics)

    def facts(self, outputs: Floats) -> dict[str, Any]:
        """Return the score, and the count of each pair of true and predicted class that occurs."""
        facts: dict[str, Any] = {"score": self.score([outputs])}
        if labels := self.encoder.labels:
            confusion = Confusion.of("", labels, self.validation.targets, outputs.argmax(1))
            facts["confusion"] = confusion.counts
        return facts

"""A search under a time budget, and the training of its best candidates on all the data."""

import hashlib
import logging
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import inf
from numbers import Real
from typing import Any

import numpy as np

from ..engine.log import progress_bar
from ..errors import CupressoError, Diverged
from ..files import StrPath
from .candidate.metrics import error_of_mean, metric_names, scores
from .data.arguments import check_count, new_seed
from .data.dataset import Examples
from .data.series import Floats, as_series
from .data.targets import LabelEncoder, encoder_for
from .model import History, Model
from .models import FAMILIES
from .tuner import ensemble as ensembles
from .tuner import neighbours
from .tuner.annealing import ROUNDS, anneal
from .tuner.results import Result, plain, result_of
from .tuner.space import ModelTypes, SearchSpace
from .tuner.study import Study

log = logging.getLogger(__name__)

DEFAULT_BUDGET = 150
# Fractions of the budget. The rest is for saving and scoring.
_SEARCHING, _FINISHING = 0.35, 0.6
_MIN_TRIALS = 8  # No trial takes more than this fraction (1 / 8) of the search's time.
# (epochs, minimum steps) of a training, if time allows.
_TRIAL_LENGTH, _FINAL_LENGTH = (20, 300), (100, 1500)
_VALIDATION, _MAX_VALIDATED = 0.25, 1000


@dataclass(frozen=True)
class Tuned:
    """`best` and `baseline` are the validation scores of the best candidate and of 1-NN."""

    model: Model | None  # None with `ensemble=0`
    results: list[Result]
    best: dict[str, float]
    baseline: dict[str, float]
    mean_baseline: float | None = None  # in regression, the MSE of predicting the training mean


def tune(
    X: Any,
    y: Any,
    *,
    budget: float | None = None,
    trials: int | None = None,
    sampler: str = "tpe",
    storage: StrPath | None = None,
    seed: int = 0,
    ensemble: int = 5,
    task: str | None = None,
    model_types: ModelTypes = tuple(FAMILIES),
    class_weight: Mapping[Any, float] | None = None,
    gpu: int | None = None,
    groups: Any = None,
    validation_data: tuple[Any, Any] | None = None,
    channels_first: bool | None = None,
    **ranges: Any,
) -> Tuned:
    """Search for `budget` seconds or for a number of `trials`, then train the best on all of X."""
    if budget is not None and not (isinstance(budget, Real) and budget > 0):
        raise CupressoError(f"The budget is {budget}, but must be a number of seconds above 0.")
    seconds = budget or (DEFAULT_BUDGET if trials is None else inf)
    most_trials = inf if trials is None else check_count(trials, "The number of trials")
    check_count(ensemble, "The ensemble's size", least=0)
    series, encoder = as_series(X, "X"), encoder_for(y, "y", task)
    examples = Examples.of(series, y, encoder, series.layout, ("X", "y")).grouped(groups)
    validation = None
    if validation_data is not None:
        names = "The validation data", "The validation y"
        validation = Examples.of(*validation_data, encoder, series.layout, names)
    shapes = (len(series), series.layout.steps, series.layout.channels), encoder.outputs
    space = SearchSpace(
        model_types, shapes, metric_names(None, encoder.task), ranges, is_quick=True
    )
    tuner = _Tuner(examples, encoder, space, seed, encoder.class_weights(class_weight), gpu)
    if validation:
        tuner.train, tuner.validation = examples, validation
    identity = {
        "data": digest_of(examples),
        "labels": encoder.labels,
        "seed": seed,
        "ranges": ranges,
    }
    identity |= {"model types": [*space.families], "class weights": tuner.class_weights}
    study = Study(storage, sampler, seed, plain(identity))

    tuner.search(study, _SEARCHING * seconds, most_trials)
    results = study.results()
    margin = 1 / len(tuner.validation) / encoder.outputs if encoder.labels else 0
    chosen = ensembles.choose(results, max(ensemble, 1), margin)
    if not chosen:
        raise Diverged("Every candidate has diverged. Lower the range of the learning rate.")
    model = tuner.finish(chosen, _FINISHING * seconds) if ensemble else None
    best = {name: chosen[0]["metrics"][f"val_{name}"][-1] for name in tuner.metrics}
    members = [tuner.trained.count(result["number"]) for result in results]
    marked = [x | {"chosen": n > 0, "members": n} for x, n in zip(results, members, strict=True)]
    mean = None if encoder.labels else error_of_mean(tuner.train.targets, tuner.validation.targets)
    return Tuned(model, marked, best, tuner.baseline(), mean)


class _Tuner:
    def __init__(
        self,
        examples: Examples,
        encoder: LabelEncoder,
        space: SearchSpace,
        seed: int,
        class_weights: Sequence[float],
        gpu: int | None,
    ) -> None:
        self.examples, self.encoder, self.space, self.seed = examples, encoder, space, seed
        self.class_weights, self.gpu = tuple(class_weights), gpu
        self.metrics = metric_names(None, encoder.task)
        self.trained: list[int] = []
        held = min(max(round(_VALIDATION * len(examples)), 1), _MAX_VALIDATED)
        # The training sample must have room for every class.
        kept = max(len(examples) - held, len(encoder.labels), 2)
        if kept >= len(examples):
            raise CupressoError(f"{len(examples)} series are too few to keep any for validation.")
        self.train, self.validation = examples.split(kept, np.random.default_rng(new_seed(seed)))
        self.batch = 16 if len(examples) < 400 else 32 if len(examples) < 4000 else 64

    def search(self, study: Study, seconds: float, most_trials: float) -> None:
        start = time.monotonic() - study.seconds()  # A resumed search gets only the remaining time.
        if done := len(study.results()):
            log.info("Resuming after %d candidates", done)
        is_timed = most_trials == inf
        with progress_bar(
            int(seconds if is_timed else most_trials), unit="s" if is_timed else ""
        ) as bar:
            shown = 0
            while len(results := study.results()) < most_trials:
                spent, time_limit = (
                    time.monotonic() - start,
                    seconds / min(_MIN_TRIALS, most_trials),
                )
                bar.update((reached := int(spent) if is_timed else len(results)) - shown)
                shown = reached
                if spent > seconds - time_limit / 2 and results:
                    break
                self._try(study, time_limit)

    def finish(self, chosen: Sequence[Result], seconds: float) -> Model:
        deadline, members = time.monotonic() + seconds, list[Model]()
        steps = self._steps(len(self.examples), *_FINAL_LENGTH)
        # A few members that are trained well beat many that are not.
        costs = np.cumsum([steps / 2 * each["seconds"] / each["steps"] for each in chosen])
        chosen = chosen[: max(1, int(costs.searchsorted(seconds)))]
        with progress_bar(len(chosen) * ROUNDS, unit="") as bar:
            for place, result in enumerate(chosen):
                name, number = result["modeltype"], result["number"]
                log.info("Training candidate %d (%s) on all the data", number, name)
                paces = [each["seconds"] / each["steps"] for each in chosen[place:]]
                time_limit = (deadline - time.monotonic()) * paces[0] / sum(paces)
                drawn = {key: result[key] for key in result["hyperparameters"]}
                model = self._model(name, drawn, new_seed(self.seed, place, 3), self.examples)
                try:
                    # `map` drops each yielded solver, which a loop variable would keep alive.
                    for _ in map(bool, anneal(model, self.examples, steps, time_limit)):
                        bar.update(1)
                except Diverged:
                    log.warning("Candidate %d has diverged, and is left out.", number)
                else:
                    members.append(model)
                    self.trained.append(number)
        if not members:
            raise Diverged(
                "The best candidates have diverged. Lower the range of the learning rate."
            )
        return ensembles.merged(members)

    def baseline(self) -> dict[str, float]:
        outputs = neighbours.predict(self.train, self.validation.series, self.encoder)
        found = scores(outputs, self.validation.targets, self.metrics)
        return {name: found[name] for name in self.metrics}

    def _try(self, study: Study, seconds: float) -> None:
        started, start = time.time(), time.monotonic()
        trial, name = study.ask(self.space)
        drawn = self.space.hyperparameters(name, new_seed(self.seed, trial.number, 1), trial)
        model = self._model(name, drawn, new_seed(self.seed, trial.number, 2), self.train)
        history, facts = History(), dict[str, Any](status="complete", score=None, steps=0)
        steps = self._steps(len(self.train), *_TRIAL_LENGTH)
        try:
            for training, own in anneal(model, self.train, steps, seconds):
                outputs = training.predict(self.validation.series)
                found = scores(outputs, self.validation.targets, self.metrics)
                history.add(training.steps / training.epoch_steps, own, found)
                facts |= {"score": self._score(outputs), "steps": training.steps}
                facts |= self._confusion(outputs)
                trial.report(facts["score"], len(history.epoch))
                if len(history.epoch) < ROUNDS - 1 and trial.should_prune():
                    facts["status"] = "pruned"
                    break
        except Diverged:
            facts |= {"status": "diverged", "score": None}
        facts |= {"number": trial.number, "hyperparameters": [*drawn], "epochs": history.epoch}
        facts |= {"started": started, "seconds": time.monotonic() - start}
        study.tell(trial, result_of(name, drawn, history) | plain(facts))
        outcome = history.latest() if facts["status"] == "complete" else facts["status"]
        log.info("Candidate %d (%s), %.1f s: %s", trial.number, name, facts["seconds"], outcome)

    def _model(self, name: str, drawn: dict[str, Any], seed: int, train: Examples) -> Model:
        model = self.space.candidate(name, drawn, self.encoder.task, seed).model
        model.build(self.examples.series.layout, self.encoder, train)
        model.recipe = replace(
            model.recipe, batch_size=self.batch, class_weights=self.class_weights
        )
        model.metrics, model.gpu = self.metrics, self.gpu
        return model

    def _steps(self, count: int, epochs: int, least: int) -> int:
        return max(epochs * count // self.batch, least)

    def _score(self, outputs: Floats) -> float:
        """Return the MSE, or the Brier score: accuracy often ties, and outliers swamp the loss."""
        targets = self.validation.targets
        if not self.encoder.labels:
            return scores(outputs, targets, [])["loss"]
        errors = np.square(outputs - np.equal.outer(targets, np.arange(self.encoder.outputs)))
        weights = np.take(self.class_weights, targets.astype(int)) if self.class_weights else 1
        return float(np.mean(errors.mean(1) * weights) / np.mean(weights))

    def _confusion(self, outputs: Floats) -> dict[str, Any]:
        """Count each pair of true and predicted class that occurs."""
        if not self.encoder.labels:
            return {}
        pairs = np.stack([self.validation.targets.astype(int), outputs.argmax(1)], 1)
        return {"confusion": np.column_stack(np.unique(pairs, axis=0, return_counts=True))}


def digest_of(examples: Examples) -> str:
    digest = hashlib.sha256(str(examples.series.values.shape).encode())
    for array in (*examples.series.each(), examples.targets):
        digest.update(array.tobytes())
    return digest.hexdigest()

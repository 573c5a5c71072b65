"""A search under a time budget, from its trials to an ensemble of the best candidates."""

import hashlib
import logging
import time
from collections.abc import Mapping
from dataclasses import dataclass
from math import inf
from numbers import Real
from typing import Any

from ..errors import CupressoError, Diverged
from ..files import StrPath
from .candidate.metrics import error_of_mean, metric_names
from .data.arguments import check_count, new_seed
from .data.dataset import Examples
from .data.series import as_series, as_series_like
from .data.targets import encoder_for
from .model import Model
from .models import FAMILIES, Rocket
from .tuner import finals, neighbours
from .tuner.ensemble import Member, merged, weigh
from .tuner.problem import Problem
from .tuner.results import Result, plain
from .tuner.space import ModelTypes, SearchSpace
from .tuner.study import Study
from .tuner.trials import Trials, is_rocket, with_batch_that_fits

log = logging.getLogger(__name__)

DEFAULT_BUDGET, DEFAULT_ENSEMBLE = 150, 8
# Fractions of the budget. What is not used is for saving and scoring.
_USED, _ROCKETS = 0.92, 0.6
_LONG_ROCKETS = 0.3, 10  # With nets to train, they get this fraction, or this many seconds.
# Fractions of the time that the Rocket candidates leave. The final training gets the rest.
_TRIALS, _ONE_FOLD, _SEVERAL_FOLDS = 0.22, 0.38, 0.5
_MIN_NET_SECONDS = 8  # In less time, no net would earn a place beside the Rocket candidates.
_NETS_BESIDE_ROCKETS = 2


@dataclass(frozen=True)
class Tuned:
    """The result of `tune`.

    Attributes:
        model: The trained ensemble, or None with `ensemble=0`.
        results: A dict for each candidate, with its hyperparameters, curves and score.
        best: The validation metrics of the best candidate, by name.
        baseline: The same metrics for the nearest-neighbour baseline (1-NN).
        mean_baseline: In regression, the mean squared error of always predicting the training mean.
    """

    model: Model | None
    results: list[Result]
    best: dict[str, float]
    baseline: dict[str, float]
    mean_baseline: float | None = None


def tune(
    X: Any,
    y: Any,
    *,
    budget: float | None = None,
    trials: int | None = None,
    sampler: str = "tpe",
    storage: StrPath | None = None,
    seed: int = 0,
    ensemble: int = DEFAULT_ENSEMBLE,
    task: str | None = None,
    model_types: ModelTypes = tuple(FAMILIES),
    class_weight: Mapping[Any, float] | None = None,
    gpu: int | None = None,
    groups: Any = None,
    validation_data: tuple[Any, Any] | None = None,
    channels_first: bool | None = None,
    **ranges: Any,
) -> Tuned:
    """Search for the best models, and train an ensemble of them on all of the data.

    This is the search that `caffe search` runs. It needs the extra `search`.

    Args:
        X: The series: (series, steps, channels), (series, steps), or a list of any lengths.
        y: A label, a one-hot row, a number or a row of numbers for each series.
        budget: The seconds for the search and the final training. With no `trials`, the default is
            150.
        trials: The number of candidates. With no `budget`, the result repeats bit for bit.
        sampler: "tpe" or "random".
        storage: A file or a database URL that keeps the trials, so that a search can be resumed or
            shared between processes.
        seed: The seed of the validation split, the candidates and their training.
        ensemble: The largest number of members, by default 8. With 0, no final model is trained.
        task: "classification" or "regression". By default it is inferred from `y`.
        model_types: The families to try, as names or classes. By default all are tried.
        class_weight: A weight in the loss for each class, by label.
        gpu: The number of a GPU. By default the CPU is used.
        groups: A group for each series, such as its subject. Validation holds out whole groups.
        validation_data: A pair (X, y) to compare the candidates on, instead of a split.
        channels_first: Whether arrays are (series, channels, steps).
        **ranges: Ranges of hyperparameters, such as `cnn_max_layers=3`.

    Raises:
        CupressoError: The data or an argument are wrong, or `storage` holds another search.
        Diverged: Every candidate has diverged.
    """
    start = time.monotonic()
    if budget is not None and not (isinstance(budget, Real) and budget > 0):
        raise CupressoError(f"The budget is {budget}, but must be a number of seconds above 0.")
    seconds = budget or (DEFAULT_BUDGET if trials is None else inf)
    most_trials = inf if trials is None else check_count(trials, "The number of trials")
    check_count(ensemble, "The ensemble's size", least=0)
    series, encoder = as_series(X, "X", channels_first), encoder_for(y, "y", task)
    examples = Examples.of(series, y, encoder, series.layout, ("X", "y")).grouped(groups)
    validation = None
    if validation_data is not None:
        if not isinstance(validation_data, tuple | list) or len(validation_data) != 2:
            raise CupressoError("validation_data must be a pair of X and y.")
        names = "The validation data", "The validation y"
        held = as_series_like(validation_data[0], names[0], series.source)
        validation = Examples.of(held, validation_data[1], encoder, series.layout, names)
    shapes = (len(series), series.layout.steps, series.layout.channels), encoder.outputs
    space = SearchSpace(
        model_types, shapes, metric_names(None, encoder.task), ranges, is_quick=True
    )
    weights = encoder.class_weights(class_weight)
    problem = Problem(examples, validation, encoder, space, seed, weights, gpu)
    identity = {
        "data": digest_of(examples),
        "labels": encoder.labels,
        "seed": seed,
        "ranges": ranges,
        # Rocket's candidates are not sampled, so a search may gain them when it is resumed.
        "model types": [name for name in space.families if name != Rocket.model_name],
        "class weights": weights,
        "groups": None if examples.groups is None else _digest(examples.groups.astype("<i8")),
        "validation data": validation and digest_of(validation),
    }
    baseline = neighbours.baseline(problem.train, problem.validation, encoder, problem.metrics)
    study = Study(storage, sampler, seed, plain(identity))
    search = Trials(problem, study, most_trials)
    left = _search(search, seconds, time.monotonic() - start)

    results = [x for x in study.results() if x["modeltype"] in space.families]
    complete = [x for x in results if x["status"] == "complete"]
    if not complete:
        raise Diverged("Every candidate has diverged. Lower the range of the learning rate.")
    winner = min(complete, key=lambda x: x["score"])
    left = min(left, start + _USED * seconds - time.monotonic())
    model, facts = None, dict[int, dict[str, float]]()
    if ensemble:
        members, facts = _ensemble(
            problem, search, results if ensemble > 1 else [winner], ensemble, left
        )
        model = merged([x.model for x in members], [x.weight for x in members])
    marked = [x | facts.get(x["number"], {}) for x in results]
    marked = [x | {"chosen": x.get("weight", 0) > 0} for x in marked]
    best = {name: winner["metrics"][f"val_{name}"][-1] for name in problem.metrics}
    targets = problem.train.targets, problem.validation.targets
    return Tuned(model, marked, best, baseline, None if encoder.labels else error_of_mean(*targets))


def _search(search: Trials, seconds: float, spent: float) -> float:
    """Run the trials, and return the seconds that are meant for the later stages."""
    fraction, least = _LONG_ROCKETS
    allowed = min(_ROCKETS * seconds, max(fraction * seconds, least) if search.has_nets else inf)
    search.try_rockets(min(allowed, max(_USED * seconds - spent, 0)))
    left = _USED * seconds - search.rocket_seconds() - spent
    if search.has_nets and (left >= _MIN_NET_SECONDS or not search.rocket_seconds()):
        search.try_nets(_TRIALS * left)
    return (1 - _TRIALS) * left


def _ensemble(
    problem: Problem, search: Trials, results: list[Result], most: int, seconds: float
) -> tuple[list[Member], dict[int, dict[str, float]]]:
    """Return the trained members, and by candidate the cross-validated score and the weight."""
    deadline = time.monotonic() + seconds
    solved = {x["transform"]: x for x in results if is_rocket(x) and x["status"] == "complete"}
    rockets = [search.rocket_member(result) for result in solved.values()]
    chosen = finals.finalists(results, finals.FINALISTS)
    if len(chosen) == 1 and not rockets:
        model = problem.model_of(chosen[0], new_seed(problem.seed, 0, 3))
        nets = [Member(chosen[0]["number"], with_batch_that_fits(model), [])]
    else:
        share = _ONE_FOLD if finals.fold_count(problem) == 1 else _SEVERAL_FOLDS
        limit = share / (1 - _TRIALS) * (deadline - time.monotonic())
        survivors = _NETS_BESIDE_ROCKETS if rockets else most
        nets = finals.cross_validate(problem, chosen, survivors, limit)
    pool, facts = [*nets, *rockets], dict[int, dict[str, float]]()
    if folds := min((len(member.outputs) for member in pool), default=0):
        errors = [problem.errors(member.outputs[:folds]) for member in pool]
        for member, weight in zip(
            pool, weigh(errors, most, not problem.encoder.labels), strict=True
        ):
            member.weight = float(weight)
            facts[member.number] = {"cv_score": problem.score(member.outputs[:folds])}
    nets, rockets = ([x for x in members if x.weight] for members in (nets, rockets))
    members = [*finals.train_on_all(problem, nets, deadline - time.monotonic()), *rockets]
    if not members:
        raise Diverged("The best candidates have diverged. Lower the range of the learning rate.")
    total = sum(member.weight for member in members)
    for member in members:
        facts.setdefault(member.number, {})["weight"] = member.weight / total
    shares = (f"{x.number} ({x.weight / total:.0%})" for x in members)
    log.info("The model is made of these candidates: %s", ", ".join(shares))
    return members, facts


def _digest(array: Any) -> str:
    return hashlib.sha256(array.tobytes()).hexdigest()


def digest_of(examples: Examples) -> str:
    digest = hashlib.sha256(str(examples.series.values.shape).encode())
    for array in (*examples.series.each(), examples.targets):
        digest.update(array.tobytes())
    return digest.hexdigest()

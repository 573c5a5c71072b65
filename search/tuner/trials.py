"""The first stage of a search: the Rocket transforms, and then short trainings of many nets."""

import logging
import time
from dataclasses import replace
from math import ceil, inf
from typing import Any

from ...engine.log import progress_bar
from ...errors import Diverged
from ..candidate.predictor import activation_bytes
from ..data.arguments import new_seed
from ..model import History, Model
from ..models import Rocket
from ..ridge.model import RidgeModel, most_features
from ..ridge.transforms import TRANSFORMS
from .annealing import ROUNDS, TooSlow, anneal
from .ensemble import Member
from .problem import Problem
from .results import Result, plain, result_of
from .study import Study

log = logging.getLogger(__name__)

TRIAL_LENGTH = 20, 300  # epochs, and the least steps, if time allows
_MIN_TRIALS = 10  # No net takes more than this fraction (1 / 10) of the time for trials.
_MAX_ACTIVATIONS, _MIN_BATCH = 96 << 20, 4  # bytes in a net's forward pass; series


def is_rocket(result: Result) -> bool:
    return bool(result["modeltype"] == Rocket.model_name)


def with_batch_that_fits(model: Model) -> Model:
    """Lower the batch size of a net whose activations would take too much memory."""
    most = max(_MAX_ACTIVATIONS // activation_bytes(model.design), _MIN_BATCH)
    model.recipe = replace(model.recipe, batch_size=min(model.recipe.batch_size, most))
    return model


class Trials:
    def __init__(self, problem: Problem, study: Study, most: float) -> None:
        self._problem, self._study, self._most = problem, study, most
        self._nets = problem.space.without(Rocket.model_name)
        self._solved: dict[int, Member] = {}
        if done := len(study.results()):
            log.info("Resuming after %d candidates", done)

    @property
    def has_nets(self) -> bool:
        return bool(self._nets.families)

    def rocket_seconds(self) -> float:
        return float(sum(x["seconds"] for x in self._study.results() if is_rocket(x)))

    def try_rockets(self, seconds: float) -> None:
        """Fit each transform once, for as long as there is time. Nets keep half of the trials."""
        if Rocket.model_name not in self._problem.space.families:
            return
        most = ceil(self._most / 2) if self.has_nets and self._most < inf else self._most
        pace = 0.0  # the seconds for a transform as costly as MiniRocket
        for transform in TRANSFORMS:
            results = self._study.results()
            done = [x["transform"] for x in results if is_rocket(x)]
            left = seconds - self.rocket_seconds()
            if len(results) >= self._most or len(done) >= most:
                break
            if transform not in done and (not done or left > pace * TRANSFORMS[transform].time):
                started = time.monotonic()
                self._try_rocket(transform, left * (0.6 if not done else 0.8))
                # The first fit also compiles most of the kernels.
                took = (time.monotonic() - started) / TRANSFORMS[transform].time
                pace = min(pace or inf, took)

    def try_nets(self, seconds: float) -> None:
        """Train nets until the study has taken `seconds` beyond its Rocket candidates."""
        is_timed, shown = self._most == inf, 0
        start = time.monotonic() - self._study.seconds() + self.rocket_seconds()
        time_limit = seconds / min(_MIN_TRIALS, self._most)
        total = int(seconds if is_timed else self._most)
        with progress_bar(total, unit="s" if is_timed else "") as bar:
            while len(results := self._study.results()) < self._most:
                spent = time.monotonic() - start
                bar.update((reached := int(spent) if is_timed else len(results)) - shown)
                shown = reached
                has_one = any(x["status"] == "complete" for x in results)
                if spent > seconds - time_limit / 2 and results:
                    break
                self._try_net(time_limit, may_skip=has_one)

    def rocket_member(self, result: Result) -> Member:
        """Return a Rocket candidate, fitted again if another run of the search had tried it."""
        number = result["number"]
        if number not in self._solved:
            model = self._problem.model_of(result, self._model_seed(number))
            assert isinstance(model, RidgeModel)
            _, outputs = self._problem.solve(model, time.monotonic() + result.get("limit", inf))
            self._solved[number] = Member(number, model, outputs)
        return self._solved[number]

    def _try_rocket(self, transform: str, seconds: float) -> None:
        problem, clock = self._problem, (time.time(), time.monotonic())
        trial, values = self._study.ask_fixed(), problem.examples.series.values
        features = most_features(transform, len(values), values.shape[1], seconds)
        drawn = {"transform": transform, "number_of_features": features}
        model = problem.model(Rocket.model_name, drawn, self._model_seed(trial.number))
        assert isinstance(model, RidgeModel)
        history, facts = History(), dict[str, Any](status="complete", score=None, steps=1)
        try:
            own, outputs = problem.solve(model, clock[1] + seconds)
        except Diverged:
            facts["status"] = "diverged"
        else:
            history.add(1, own, problem.validation_scores(outputs[0]))
            facts |= problem.facts(outputs[0]) | {"regularization_rate": model.penalty}
            facts |= {"limit": seconds} if seconds < inf else {}
            self._solved[trial.number] = Member(trial.number, model, outputs)
        self._record(trial, Rocket.model_name, drawn, history, facts, clock)

    def _try_net(self, seconds: float, may_skip: bool) -> None:
        problem, clock = self._problem, (time.time(), time.monotonic())
        trial, name = self._study.ask(self._nets)
        drawn = self._nets.hyperparameters(name, new_seed(problem.seed, trial.number, 1), trial)
        model = with_batch_that_fits(problem.model(name, drawn, self._model_seed(trial.number)))
        history, facts = History(), dict[str, Any](status="complete", score=None, steps=0)
        steps = problem.steps(len(problem.train), *TRIAL_LENGTH)
        try:
            for training, own in anneal(model, problem.train, steps, seconds, may_skip):
                outputs = training.predict(problem.validation.series)
                epoch = training.steps / training.epoch_steps
                history.add(epoch, own, problem.validation_scores(outputs))
                facts |= problem.facts(outputs) | {"steps": training.steps}
                trial.report(facts["score"], len(history.epoch))
                if len(history.epoch) < ROUNDS - 1 and trial.should_prune():
                    facts["status"] = "pruned"
                    break
        except Diverged:
            facts |= {"status": "diverged", "score": None}
        except TooSlow:
            facts |= {"status": "too slow", "score": None}
        self._record(trial, name, drawn, history, facts, clock)

    def _record(
        self,
        trial: Any,
        family: str,
        drawn: dict[str, Any],
        history: History,
        facts: dict[str, Any],
        clock: tuple[float, float],
    ) -> None:
        facts |= {"number": trial.number, "hyperparameters": [*drawn], "epochs": history.epoch}
        facts |= {"started": clock[0], "seconds": time.monotonic() - clock[1]}
        self._study.tell(trial, result_of(family, drawn, history) | plain(facts))
        outcome = history.latest() if facts["status"] == "complete" else facts["status"]
        name = drawn.get("transform", family)
        log.info("Candidate %d (%s), %.1f s: %s", trial.number, name, facts["seconds"], outcome)

    def _model_seed(self, number: int) -> int:
        return new_seed(self._problem.seed, number, 2)

"""The last stages of a search: longer trainings of the best nets, and then the final ones."""

import logging
import time
from collections import Counter
from collections.abc import Sequence
from math import inf

from ...engine.log import progress_bar
from ...errors import Diverged
from ..data.arguments import new_seed
from ..data.dataset import Examples
from ..model import Model
from . import trials
from .annealing import ROUNDS, anneal
from .ensemble import Member
from .problem import Problem
from .results import Result
from .trials import is_rocket, with_batch_that_fits

log = logging.getLogger(__name__)

# Epochs, and the least steps. Under a budget, time nearly always ends a training first.
FINAL_LENGTH, TIMED_LENGTH = (100, 1500), (1000, 10000)
FINALISTS = 4
ENOUGH_HELD_OUT = 90  # series, to weigh a net in the ensemble


def finalists(results: Sequence[Result], count: int) -> list[Result]:
    """Return the best net of each family, and then the second best of each, and so on.

    A short trial underrates a family that starts slowly, and different families make different
    errors. So a family's best counts even if it was pruned.
    """
    nets = [x for x in results if not is_rocket(x) and x["score"] is not None]
    seen, places = Counter[str](), {}
    for result in sorted(nets, key=lambda x: (x["status"] != "complete", x["score"])):
        places[result["number"]] = seen[result["modeltype"]], result["score"]
        seen[result["modeltype"]] += 1
    return sorted(nets, key=lambda x: places[x["number"]])[:count]


def fold_count(problem: Problem) -> int:
    return min(-(-ENOUGH_HELD_OUT // len(problem.validation)), len(problem.held_out))


def cross_validate(
    problem: Problem, chosen: Sequence[Result], survivors: int, seconds: float
) -> list[Member]:
    """Train each net on the first fold, and the best `survivors` on more folds of a small set."""
    deadline, folds = time.monotonic() + seconds, fold_count(problem)
    left = len(chosen) + min(survivors, len(chosen)) * (folds - 1)
    length = trials.TRIAL_LENGTH if seconds == inf else TIMED_LENGTH
    steps, by_number = problem.steps(len(problem.train), *length), {x["number"]: x for x in chosen}

    def trained(number: int, fold: int) -> Member | None:
        nonlocal left
        seed, limit = new_seed(problem.seed, number, 3, fold), (deadline - time.monotonic()) / left
        model, left = with_batch_that_fits(problem.model_of(by_number[number], seed)), left - 1
        # The rest of its time is for the predictions.
        if not _train(model, problem.training_part(fold), steps, 0.9 * limit, number):
            return None
        outputs = model.predict(problem.held_out[fold].series)
        model.free_net()
        return Member(number, model, [outputs])

    if chosen:
        names = ", ".join(f"{x['number']} ({x['modeltype']})" for x in chosen)
        log.info("Training these candidates for longer, on up to %d fold(s): %s", folds, names)
    first = [member for number in by_number if (member := trained(number, 0))]
    members = []
    for member in sorted(first, key=lambda x: problem.score(x.outputs))[:survivors]:
        others = [trained(member.number, fold) for fold in range(1, folds)]
        if all(others):
            member.outputs += [other.outputs[0] for other in others if other]
            members.append(member)
    return members


def train_on_all(problem: Problem, members: Sequence[Member], seconds: float) -> list[Member]:
    """Train the nets further on all the data, with time in proportion to their weights.

    Return those that have not diverged.
    """
    deadline, trained = time.monotonic() + seconds, []
    length = FINAL_LENGTH if seconds == inf else TIMED_LENGTH
    steps = problem.steps(len(problem.examples), *length)
    for place, member in enumerate(members):
        share = member.weight / sum(each.weight for each in members[place:])
        log.info("Training candidate %d on all the data", member.number)
        limit = share * (deadline - time.monotonic())
        # With no time left, the weights from a fold are better than a few steps at a high rate.
        is_late = limit <= 0 and bool(member.outputs)
        if is_late or _train(member.model, problem.examples, steps, limit, member.number):
            trained.append(member)
    return trained


def _train(model: Model, examples: Examples, steps: int, seconds: float, number: int) -> bool:
    """Train the model, and return whether it has stayed finite."""
    try:
        with progress_bar(ROUNDS, unit="") as bar:
            # `map` drops each yielded solver, which a loop variable would keep alive.
            for _ in map(bool, anneal(model, examples, steps, seconds)):
                bar.update(1)
    except Diverged:
        log.warning("Candidate %d has diverged, and is left out.", number)
        return False
    return True

"""Trains with a learning rate that anneals to zero within a time limit."""

import time
from collections.abc import Iterator
from dataclasses import replace
from math import ceil

import numpy as np

from ..candidate.metrics import scores
from ..candidate.training import Training
from ..data.dataset import Examples
from ..data.series import Floats
from ..model import Model

ROUNDS = 10
_MIN_STEPS = 4
_USEFUL_STEPS = 24  # Fewer teach a net next to nothing, and take less time than a validation.


class TooSlow(Exception):
    """A net cannot take a useful number of steps in its time."""


def anneal(
    model: Model, train: Examples, steps: int, seconds: float, may_skip: bool = False
) -> Iterator[tuple[Training, dict[str, float]]]:
    """Train, and yield the scores of the batches after each tenth. Finally store the weights.

    Fewer than `steps` are taken if they would exceed `seconds`, which includes the caller's work.
    If they would be too few to be useful, and `may_skip` is set, this raises TooSlow.
    """
    deadline = time.monotonic() + seconds
    model.recipe = replace(model.recipe, decay_steps=steps)
    training, batches = model.start(train), list[tuple[Floats, Floats]]()
    end, paced_from = steps, (0, 0.0)
    for done in range(1, ROUNDS + 1):
        while not batches or training.steps < ceil(end * done / ROUNDS):
            batches.append(training.step())
            now = time.monotonic()
            if training.steps == 1:  # The first step compiles kernels, so it is not timed.
                paced_from = (1, now)
            elif training.steps == 2 and may_skip:
                if (now - paced_from[1]) * min(steps, _USEFUL_STEPS) > seconds:
                    raise TooSlow
            elif training.steps >= _MIN_STEPS:
                pace = (now - paced_from[1]) / (training.steps - paced_from[0])
                end = int(min(steps, training.steps + max(deadline - now, 0) / max(pace, 1e-9)))
                training.end_decay_at(max(end, training.steps + 1))
        outputs, targets = map(np.concatenate, zip(*batches, strict=True))
        yield training, scores(outputs, targets, model.metrics, model.recipe.class_weights)
        batches = []
        if training.steps >= end:
            break
    model.finish(training)

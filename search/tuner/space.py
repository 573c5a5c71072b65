"""The search space: the model families of one search, users' own included."""

import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from inspect import signature
from typing import Any, NamedTuple

import numpy as np

from ...errors import CupressoError
from ...spelling import did_you_mean
from ..data.arguments import check_keywords, new_seed
from ..model import Model
from ..models import FAMILIES, Family
from ..models.family import Hyperparameters, RandomSampler, Sampler
from ..task import Task

ModelTypes = str | type | Sequence[str | type]


class Candidate(NamedTuple):
    model: Model
    hyperparameters: Hyperparameters
    model_type: str


class SearchSpace:
    def __init__(
        self,
        model_types: ModelTypes,
        shapes: tuple[Sequence[int | None], int],
        metrics: Sequence[str],
        ranges: Mapping[str, Any],
        is_quick: bool = False,
    ) -> None:
        """`shapes` are x_shape and the number of outputs."""
        given = [model_types] if isinstance(model_types, str | type) else model_types
        kinds = list(map(_family_class, given))
        if not kinds:
            raise CupressoError("model_types is empty.")
        check_keywords(ranges, Family.known_keywords.union(*map(_own_keywords, kinds)))
        self.families: dict[str, Any] = {}
        for kind in kinds:
            family = kind(*shapes, metrics, **_ranges_for(kind, ranges))
            self.families[family.model_name] = family
            if isinstance(family, Family):
                family.is_quick = is_quick
                family.sample(RandomSampler(0))  # Report a bad range before training starts.

    def without(self, name: str) -> "SearchSpace":
        rest = copy(self)
        rest.families = {key: each for key, each in self.families.items() if key != name}
        return rest

    def family_for(self, number: int, seed: int) -> str:
        """Return the family of candidate `number`. Each round has every family, in a new order."""
        turn, place = divmod(number, len(self.families))
        order = np.random.default_rng(new_seed(seed, turn, 0)).permutation(len(self.families))
        return list(self.families)[int(order[place])]

    def hyperparameters(
        self, name: str, seed: int, sampler: Sampler | None = None
    ) -> Hyperparameters:
        family = self.families[name]
        if isinstance(family, Family):
            return family.sample(sampler or RandomSampler(seed))
        with _seeded(seed):
            return dict(family.generate_hyperparameters())

    def candidate(self, name: str, drawn: Hyperparameters, task: Task, seed: int) -> Candidate:
        with _seeded(seed):
            model = self.families[name].create_model(task=task, **drawn)
        if not isinstance(model, Model):
            raise CupressoError(
                f"{name}.create_model must return a cupresso.search.Model, not {type(model)}."
            )
        return Candidate(model, drawn, name)


def _family_class(given: str | type) -> Any:
    if isinstance(given, str):
        by_name = {name.lower(): family for name, family in FAMILIES.items()}
        if given.lower() not in by_name:
            hint = did_you_mean(given, FAMILIES) or f" Use {', '.join(FAMILIES)} or a class."
            raise CupressoError(f'Unknown model type "{given}".{hint}')
        return by_name[given.lower()]
    needed = "generate_hyperparameters", "create_model"
    if not isinstance(given, type) or not all(hasattr(given, name) for name in needed):
        raise CupressoError(f"A model type is a name, or a class with {' and '.join(needed)}.")
    return given


def _own_keywords(kind: type) -> list[str]:
    parameters = list(signature(kind).parameters.values())[3:]
    return [each.name for each in parameters if each.kind is not each.VAR_KEYWORD]


def _ranges_for(kind: type, ranges: Mapping[str, Any]) -> dict[str, Any]:
    taken = set(_own_keywords(kind))
    if any(each.kind is each.VAR_KEYWORD for each in signature(kind).parameters.values()):
        taken |= Family.known_keywords
    # mcfly always passes these four, and users' classes count on them.
    rates = {"low_lr": 1, "high_lr": 4, "low_reg": 1, "high_reg": 4}
    given = ranges if issubclass(kind, Family) else rates | dict(ranges)
    return {name: value for name, value in given.items() if name in taken}


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Temporarily seed the global generators, which users' classes draw from."""
    states = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed)
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])

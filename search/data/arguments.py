"""Checks and defaults that the public functions share."""

from collections.abc import Collection, Iterable
from numbers import Integral
from typing import Any

import numpy as np

from ...errors import CupressoError
from ...spelling import did_you_mean


class UnknownKeyword(CupressoError, TypeError):
    """Python's own functions raise a TypeError for one."""


def check_count(value: Any, name: str, least: int = 1) -> int:
    if not isinstance(value, Integral) or int(value) < least:
        raise CupressoError(f"{name} is {value!r}, but must be a whole number of at least {least}.")
    return int(value)


def new_seed(*origin: int) -> int:
    """A function of `origin`. With none, it follows NumPy's global seed, as scripts expect."""
    if not origin:
        return int(np.random.randint(2**31 - 1))
    entropy = [check_count(number, "The seed", least=0) for number in origin]
    return int(np.random.default_rng([len(entropy), *entropy]).integers(2**31 - 1))


def check_keywords(given: Iterable[str], known: Collection[str]) -> None:
    for name in given:
        if name not in known:
            raise UnknownKeyword(f'Unknown keyword "{name}".{did_you_mean(name, sorted(known))}')

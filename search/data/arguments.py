"""Checks and defaults that the public functions share."""

from collections.abc import Collection, Iterable
from numbers import Integral
from typing import Any

import numpy as np

from ...errors import CupressoError
from ...spelling import did_you_mean


class UnknownKeyword(CupressoError, TypeError):
    """Is also a TypeError, which is what Python raises for an unknown keyword."""


def check_count(value: Any, name: str, least: int = 1) -> int:
    if not isinstance(value, Integral) or int(value) < least:
        raise CupressoError(f"{name} is {value!r}, but must be a whole number of at least {least}.")
    return int(value)


def new_seed(*origin: int) -> int:
    """Derive a seed from `origin`, or draw one from NumPy's global generator if it is empty."""
    if not origin:
        return int(np.random.randint(2**31 - 1))
    entropy = [check_count(number, "The seed", least=0) for number in origin]
    return int(np.random.default_rng([len(entropy), *entropy]).integers(2**31 - 1))


def check_keywords(given: Iterable[str], known: Collection[str]) -> None:
    for name in given:
        if name not in known:
            raise UnknownKeyword(f'Unknown keyword "{name}".{did_you_mean(name, sorted(known))}')

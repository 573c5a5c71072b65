"""The base class of the model families, which samples candidates from their ranges."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from inspect import signature
from math import isfinite, log2
from numbers import Real
from typing import Any, ClassVar, Protocol

import numpy as np

from ...errors import CupressoError
from ..candidate.amplitude import with_even_amplitudes
from ..candidate.net_builder import NetBuilder
from ..data.arguments import check_count, check_keywords, new_seed
from ..model import Model
from ..task import Task

Hyperparameters = dict[str, Any]


class Sampler(Protocol):
    """Samples from ranges that include both ends. An Optuna trial satisfies this protocol."""

    def suggest_int(self, name: str, low: int, high: int) -> int: ...

    def suggest_float(self, name: str, low: float, high: float) -> float: ...


class RandomSampler:
    def __init__(self, seed: int) -> None:
        self._generator = np.random.default_rng(seed)

    def suggest_int(self, name: str, low: int, high: int) -> int:
        return int(self._generator.integers(low, high, endpoint=True))

    def suggest_float(self, name: str, low: float, high: float) -> float:
        return float(self._generator.uniform(low, high))


@dataclass(frozen=True)
class Span:
    """A range of integers. Its two keywords are `pattern` filled with "min" and with "max"."""

    pattern: str
    usual: tuple[int, int]  # mcfly's
    quick: tuple[int, int]  # for a search under a time budget

    @property
    def keywords(self) -> list[str]:
        return [self.pattern.format(end) for end in ("min", "max")]

    def ends(self, given: Mapping[str, Any], defaults: tuple[int, int]) -> tuple[int, int]:
        """Return (low, high). A default end moves if it conflicts with an end that is given."""
        low, high = (check_count(given[x], x) if x in given else None for x in self.keywords)
        low = low or min(defaults[0], high or defaults[0])
        high = high or max(defaults[1], low)
        if low > high:
            raise CupressoError(f"{self.keywords[0]} is {low}, above {self.keywords[1]}, {high}.")
        return low, high


STRIDE = Span("{}_stride", (1, 1), (1, 1))
# Exponents of 10, for each hyperparameter: its keywords, mcfly's range and the quick one.
_RATES = {
    "learning_rate": (("low_lr", "high_lr"), (-4, -1), (-3, -2)),
    "regularization_rate": (("low_reg", "high_reg"), (-4, -1), (-6, -3)),
}
# A quick search shortens long series to a length in this range.
_QUICK_STEPS = 64, 400


class Family:
    """A family of architectures. `ranges` may also hold the keywords of other families."""

    model_name: ClassVar[str]
    spans: ClassVar[Mapping[str, Span]]
    stem_filters: ClassVar[int] = 16  # of the convolution before a stride
    known_keywords: ClassVar[set[str]] = {
        *STRIDE.keywords,
        *(keyword for keywords, _, _ in _RATES.values() for keyword in keywords),
    }

    def __init_subclass__(cls) -> None:
        Family.known_keywords |= {name for span in cls.spans.values() for name in span.keywords}

    def __init__(
        self,
        x_shape: Sequence[int | None],
        number_of_classes: int,
        metrics: Sequence[str] | None = None,
        **ranges: Any,
    ) -> None:
        check_keywords(ranges, self.known_keywords)
        self.x_shape, self.number_of_classes, self.metrics = x_shape, number_of_classes, metrics
        self.is_quick = False
        self._ranges = ranges

    def generate_hyperparameters(self) -> Hyperparameters:
        return self.sample(RandomSampler(new_seed()))

    def sample(self, sampler: Sampler) -> Hyperparameters:
        drawn: Hyperparameters = {
            name: 10 ** sampler.suggest_float(f"log_{name}", *self._exponents(name))
            for name in _RATES
        }
        steps, stride = self.x_shape[1], self._stride(sampler)

        def draw(name: str, position: int | None = None) -> int:
            span = self.spans[name]
            low, high = span.ends(self._ranges, span.quick if self.is_quick else span.usual)
            if name == "max_kernel_size" and steps:
                low, high = (min(end, -(-steps // stride)) for end in (low, high))
            label = f"{self.model_name}_{name}{'' if position is None else position}"
            if "kernel" in name:
                label += f"_at_{stride}"
            return sampler.suggest_int(label, low, high)

        return drawn | self.draw(draw) | ({"stride": stride} if stride > 1 else {})

    def create_model(self, *values: Any, **keywords: Any) -> Model:
        """Take the arguments of `add_layers`, then the two rates and the task, as mcfly does."""
        parameters = list(signature(self.add_layers).parameters.values())[2:]
        names = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
        names += [*_RATES, "task"]
        if len(values) > len(names):
            raise CupressoError(f"{self.model_name}.create_model takes {', '.join(names)}.")
        return self._create_model(**dict(zip(names, values, strict=False)), **keywords)

    def _create_model(
        self,
        task: str = Task.classification,
        learning_rate: float = 0.01,
        regularization_rate: float = 0.01,
        stride: int = 1,
        **shape: Any,
    ) -> Model:
        try:
            signature(self.add_layers).bind(None, "", **shape)
        except TypeError as error:
            raise CupressoError(f"{self.model_name}.create_model: {error}.") from error
        layers = partial(self._layers, stride, shape)
        rates = learning_rate, regularization_rate
        return Model(layers, self.x_shape, self.number_of_classes, task, *rates, self.metrics)

    def draw(self, draw: Any) -> Hyperparameters:
        """Sample the arguments of `add_layers`. `draw` takes a key of `spans` and a list index."""
        return {name: draw(name) for name in self.spans}

    def add_layers(self, net: NetBuilder, x: str, *args: Any, **kwargs: Any) -> str:
        raise NotImplementedError

    def _layers(self, stride: int, shape: Hyperparameters, net: NetBuilder, x: str) -> str:
        if self.is_quick:
            x = with_even_amplitudes(net, x)
        return self.add_layers(net, net.shorten(x, stride, self.stem_filters), **shape)

    def _exponents(self, name: str) -> list[float]:
        """Return a rate's range as exponents of 10. As in mcfly, both 1 and -1 mean 10^-1."""
        keywords, usual, quick = _RATES[name]
        given = [self._ranges.get(keyword) for keyword in keywords]
        if not all(x is None or (isinstance(x, Real) and isfinite(x)) for x in given):
            raise CupressoError(f"{' and '.join(keywords)} must be exponents of 10, not {given}.")
        defaults = quick if self.is_quick else usual
        if any(x is not None and x >= 0 for x in given):
            defaults = defaults[::-1]  # Then "low" is the larger rate.
        return sorted(d if x is None else -abs(x) for x, d in zip(given, defaults, strict=True))

    def _stride(self, sampler: Sampler) -> int:
        """Sample a stride, which is the smallest allowed one times a power of two."""
        defaults, steps = STRIDE.usual, self.x_shape[1]
        if self.is_quick and steps:
            fewest, most = _QUICK_STEPS
            defaults = 1 << ((steps - 1) // most).bit_length(), max(steps // fewest, 1)
        low, high = STRIDE.ends(self._ranges, defaults)
        return low << sampler.suggest_int("log_stride", 0, int(log2(high // low)))

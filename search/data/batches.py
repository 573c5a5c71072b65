"""Reads data that come in batches, as Keras takes them: from a generator or a Sequence."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from ...errors import CupressoError
from .dataset import Examples
from .series import Layout, Series, Source, as_series, as_series_like
from .targets import LabelEncoder

# A generator that passes one of these limits is taken to be endless.
_MAX_BATCHES, _MAX_BYTES = 100_000, 2 << 30
_PLAIN = Source()


class Labelled(NamedTuple):
    series: Series
    y: Any
    weights: Any = None

    def examples(self, encoder: LabelEncoder, layout: Layout, names: tuple[str, str]) -> Examples:
        examples = Examples.of(self.series, self.y, encoder, layout, names)
        return examples.weighted(self.weights, names[0])


def labelled(x: Any, y: Any, name: str, weights: Any = None, source: Source = _PLAIN) -> Labelled:
    """If `y` is None, join the batches in `x`, which are (X, y) or (X, y, sample weights)."""
    if y is not None:
        return Labelled(as_series_like(x, name, source), y, weights)
    wanted = f"With no labels, {name} must give batches of (X, y) or of (X, y, sample weights)."
    try:
        parts, *others = zip(*_read(x, name, source), strict=True)
        joined = [np.concatenate(each) for each in others]
    except (TypeError, ValueError) as error:
        raise CupressoError(wanted) from error
    if len(joined) not in (1, 2):
        raise CupressoError(wanted)
    if weights is not None:
        raise CupressoError(f"Give the sample weights in the batches of {name}, not beside them.")
    return Labelled(_joined(parts, name), *joined)


def unlabelled(x: Any, name: str, source: Source = _PLAIN) -> Series:
    """Return the series of an array, a list, a generator or a Sequence. Labels are dropped."""
    is_batched = isinstance(x, Iterator) or hasattr(x, "__getitem__")
    if not is_batched or isinstance(x, Series | list | tuple | str) or hasattr(x, "__array__"):
        return as_series_like(x, name, source)
    return _joined([batch[0] for batch in _read(x, name, source)], name)


def _read(given: Any, name: str, source: Source) -> list[list[Any]]:
    """Return each batch's items. They are copies, since a generator may refill one array."""
    is_sized = hasattr(given, "__len__")
    if is_sized and not hasattr(given, "__iter__"):
        given = map(given.__getitem__, range(len(given)))
    elif is_sized:  # Some repeat their batches for ever.
        given = islice(given, len(given))
    batches, size = list[list[Any]](), 0
    for batch in given:
        x, *others = batch if isinstance(batch, tuple | list) else [batch]
        series = as_series_like(x, f"{name}, batch {len(batches)}", source)
        source = series.source if series.source.columns else source
        batches.append([replace(series, values=series.values.copy()), *map(np.array, others)])
        size += series.values.nbytes
        if not is_sized and (len(batches) > _MAX_BATCHES or size > _MAX_BYTES):
            raise CupressoError(
                f"{name} has not ended after {len(batches)} batches. A generator is read into "
                "memory once, so it must end after one epoch: cut it with itertools.islice."
            )
    if not batches:
        raise CupressoError(f"{name} gives no batches. A generator can be read only once.")
    return batches


def _joined(parts: Any, name: str) -> Series:
    series = as_series([one for part in parts for one in part.each()], name)
    return replace(series, source=parts[0].source)

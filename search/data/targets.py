"""Infers the task from users' labels, and encodes the labels as a net's targets."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...errors import CupressoError
from ...formats.series.labels import could_be_classes
from ...formats.series.numbers import NumberFormat
from ..task import Task
from .series import Floats

log = logging.getLogger(__name__)

Label = str | int | float
UNKNOWN = -1
"""The number of a class that training has not seen. No prediction of it is right."""


@dataclass(frozen=True)
class LabelEncoder:
    """`labels` names the classes in the order of the outputs, and is empty for regression."""

    outputs: int
    labels: tuple[Label, ...] = ()

    @property
    def task(self) -> Task:
        return Task.classification if self.labels else Task.regression

    def encode(self, given: Any, name: str) -> Floats:
        """Return the index of each class, or in regression an array of (series, outputs)."""
        y = _checked(given, name)
        if self.labels and y.ndim == 1:
            return self._class_numbers(y, name)
        if _is_text(y) or (self.labels and not _is_one_hot(y)):
            wanted = "labels or one-hot rows" if self.labels else "numbers"
            raise CupressoError(f"{name} must hold {wanted}, since the task is {self.task}.")
        y = y.reshape(len(y), -1)
        if y.shape[1] != self.outputs:
            message = (
                f"{name} has {y.shape[1]} column(s), but the model has {self.outputs} outputs."
            )
            raise CupressoError(message)
        return np.asarray(y.argmax(1) if self.labels else y, np.float32)

    def class_weights(self, given: Mapping[Any, float] | None) -> tuple[float, ...]:
        """Return each class's weight, 1 by default. Keys are labels or, as in Keras, indices."""
        if not given:
            return ()
        if not self.labels:
            raise CupressoError("class_weight has no meaning in regression.")
        for keys in (self.labels, range(self.outputs)):
            if set(given) <= set(keys):
                return tuple(float(given.get(key, 1)) for key in keys)
        raise CupressoError(
            f"class_weight names {list(given)}, but the classes are {list(self.labels)}."
        )

    def _class_numbers(self, y: NDArray[Any], name: str) -> Floats:
        exact = {str(label): number for number, label in enumerate(self.labels)}
        folded = {text.casefold(): number for text, number in exact.items()}
        folded = folded if len(folded) == len(exact) else {}
        found, places = np.unique(y, return_inverse=True)
        texts = [str(_plain(label)) for label in found.tolist()]
        known = [exact.get(text, folded.get(text.casefold(), UNKNOWN)) for text in texts]
        # A file's "007" is the class 7 of a model whose classes are numbers, and the reverse.
        if _is_text(y) != isinstance(self.labels[0], str):
            values = [_value_of(text) for text in exact]
            for place, value in enumerate(map(_value_of, texts)):
                if known[place] == UNKNOWN and value is not None and values.count(value) == 1:
                    known[place] = values.index(value)
        if unknown := [text for text, n in zip(texts, known, strict=True) if n == UNKNOWN]:
            fact = f"{name} has labels that training has not: {', '.join(unknown[:5])}."
            if len(unknown) == len(texts):
                raise CupressoError(f"{fact} The classes are {list(self.labels)[:5]}.")
            log.warning("%s They count as wrong.", fact)
        return np.array(known, np.float32)[places]


def encoder_for(
    given: Any, name: str, task: str | None = None, outputs: int | None = None
) -> LabelEncoder:
    """Build the encoder for the training labels, inferring `task` and `outputs` if not given."""
    y = _checked(given, name)
    if as_task(task or _guess_task(y, name)) is Task.regression:
        encoder = LabelEncoder(outputs or y[0].size)
        if not np.ptp(encoder.encode(y, name), axis=0).any():
            raise CupressoError(f"{name} has one value throughout, so there is nothing to learn.")
        return encoder
    found = np.unique(y.argmax(1) if y.ndim == 2 else y).tolist()
    labels = tuple(map(_plain, found))
    if y.ndim == 2 or (outputs and set(labels) <= set(range(outputs))):
        labels = tuple(range(outputs or y.shape[1]))
    if outputs not in (None, len(labels)):
        raise CupressoError(
            f"{name} has {len(labels)} classes, but the model has {outputs} outputs."
        )
    encoder = LabelEncoder(len(labels), labels)
    if len(np.unique(encoder.encode(y, name))) < 2:
        raise CupressoError(f'{name} has a single class, "{_plain(found[0])}". Give at least two.')
    return encoder


def as_task(task: str) -> Task:
    if task not in tuple(Task):
        raise CupressoError(f'The task is "{task}", but must be classification or regression.')
    return Task(task)


def _guess_task(y: NDArray[Any], name: str) -> Task:
    if y.ndim == 2:
        return Task.classification if _is_one_hot(y) else Task.regression
    if _is_text(y) or y.dtype == bool:
        return Task.classification
    if (y != np.round(y)).any():
        return Task.regression
    found = np.unique(y)
    if len(found) < len(y) and could_be_classes(found):
        return Task.classification
    raise CupressoError(
        f"{name} holds {len(found)} different whole numbers, which could be classes or amounts. "
        "Give the task: classification or regression."
    )


def _checked(given: Any, name: str) -> NDArray[Any]:
    """Check the labels, and return them as a vector or as a matrix of several columns."""
    y = np.asarray(given)
    if y.ndim == 2 and y.shape[1] == 1:
        y = y[:, 0]
    if y.ndim not in (1, 2) or not y.size:
        raise CupressoError(f"{name} has shape {y.shape}. Give one label or row for each series.")
    if y.dtype == object:
        is_missing = np.array([x is None or x != x for x in y.flat]).reshape(y.shape)
        y = np.array(y.tolist()) if not is_missing.any() else np.where(is_missing, np.nan, 0)
    if y.dtype.kind == "S":
        y = np.char.decode(y)
    if y.dtype.kind not in "Ufiub":
        raise CupressoError(f"{name} must hold numbers or text, not {y.dtype}.")
    if not _is_text(y) and not np.isfinite(y).all():
        row = np.argwhere(~np.isfinite(y))[0, 0]
        raise CupressoError(f"{name} is NaN, infinite or missing for series {row}. Drop that one.")
    return y


def _is_text(y: NDArray[Any]) -> bool:
    return y.dtype.kind == "U"


def _is_one_hot(y: NDArray[Any]) -> bool:
    return not _is_text(y) and bool(((y == 0) | (y == 1)).all() and (y.sum(1) == 1).all())


def _value_of(label: str) -> float | None:
    return NumberFormat().parse(label.replace(",", "."))


def _plain(label: Label) -> Label:
    """Convert whole floats to int, so that 1.0 and 1 are one class."""
    return int(label) if isinstance(label, float) and label.is_integer() else label

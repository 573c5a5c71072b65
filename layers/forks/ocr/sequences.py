"""Sequences of classes of different lengths, in the layouts that the forks give them."""

from math import prod
from typing import NamedTuple

from ....backends.ir.expr import Expr, equal, to_int, where
from ....backends.ir.program import Program
from ....backends.ir.tensor import Tensor, gather, positions_along
from ...core.layer import Layer

END = -1
"""This value pads a column after the last class of its sequence."""


class Sequences(NamedTuple):
    """A batch of sequences, with a column for each."""

    classes: Tensor  # (longest, batch), with END after each sequence
    lengths: Tensor  # (1, batch)


def pack(ops: Program, values: Expr, is_kept: Expr) -> Sequences:
    """Move the kept `values` of each column to its start. Both arguments are (longest, batch)."""
    values, kept = ops.map(values), ops.map(is_kept)
    pairs = (values.shape[0], *values.shape)
    row, other_row = positions_along(pairs, 0), positions_along(pairs, 1)
    kept_before = ops.sum(where(other_row < row, kept[None], 0), 1)[:, 0]
    target_row = ops.map(where(kept > 0, kept_before, END))
    packed = ops.sum(where(equal(target_row[None], row), values[None], 0), 1)[:, 0]
    lengths = ops.sum(kept, 0)
    return Sequences(ops.map(where(row_numbers(packed) < lengths, packed, END)), lengths)


def row_numbers(columns: Tensor) -> Tensor:
    """Return each element's index on the first axis."""
    return positions_along(columns.shape, 0)


def repeats_previous(columns: Tensor) -> Expr:
    """Tell whether each element equals the one in the row before it."""
    row = row_numbers(columns)
    return (row > 0) & equal(columns, gather(columns, row - 1, 0))


def rows_before(ops: Program, is_end: Expr) -> Tensor:
    """Count the rows of each column that come before its first end, as (1, batch)."""
    return ops.map(-ops.max(-where(is_end, positions_along(is_end.shape, 0), is_end.shape[0]), 0))


def read_scores(layer: Layer, ops: Program, scores: Tensor) -> Tensor:
    """Return the scores as a tensor of three axes, with the classes on the last."""
    if scores.rank < 3 or prod(scores.shape[3:]) != 1 or not scores.size:
        raise layer.error(
            "expected scores with axes for the steps, the batch and the classes, "
            f"but their shape is {scores.shape}."
        )
    return ops.reshape(scores, scores.shape[:3])


def read_label_rows(layer: Layer, ops: Program, labels: Tensor, batch: int) -> Tensor:
    """Read labels that come with a row for each sequence, as (longest, batch)."""
    if labels.shape[:1] != (batch,) or not labels.size:
        raise layer.error(
            f"expected a row of labels for each of the {batch} sequences, "
            f"but the labels have shape {labels.shape}."
        )
    return ops.copy(ops.reshape(labels, (batch, prod(labels.shape[1:]))).transpose())


def read_columns(layer: Layer, ops: Program, given: Tensor, batch: int, what: str) -> Tensor:
    """Read a bottom that comes with a column for each sequence, as (rows, batch)."""
    if given.shape[1:2] != (batch,) or prod(given.shape[2:]) != 1 or not given.size:
        raise layer.error(
            f"expected a column of {what} for each of the {batch} sequences, "
            f"but they have shape {given.shape}."
        )
    return ops.reshape(given, given.shape[:2])


def read_lengths(layer: Layer, ops: Program, lengths: Tensor, batch: int) -> Tensor:
    """Read a bottom that holds a whole number for each sequence, as (1, batch)."""
    if lengths.size != batch:
        raise layer.error(
            f"expected a length for each of the {batch} sequences, "
            f"but the lengths have shape {lengths.shape}."
        )
    return ops.map(to_int(ops.reshape(lengths, (1, batch))))


def read_indicators(layer: Layer, ops: Program, indicators: Tensor, scores: Tensor) -> Tensor:
    """Count each sequence's steps, as (1, batch). It ends at the first 0 after its first step."""
    steps, batch, _ = scores.shape
    columns = read_columns(layer, ops, indicators, batch, "sequence indicators")
    if columns.shape[0] != steps:
        message = f"the scores have {steps} steps, but the sequence indicators {columns.shape[0]}."
        raise layer.error(message)
    return rows_before(ops, (row_numbers(columns) > 0) & (columns < 0.5))


def before_negative(ops: Program, labels: Tensor) -> Expr:
    """Tell whether each label comes before the first negative one of its column."""
    return row_numbers(labels) < rows_before(ops, labels < 0)


def blank_class(layer: Layer, given: int, classes: int, *field: str) -> int:
    """Return the class that stands for no label. A negative setting means the last."""
    if given >= classes:
        message = f"{field[-1]} is {given}, but the scores have only {classes} classes."
        raise layer.error(message, *field)
    return classes - 1 if given < 0 else given

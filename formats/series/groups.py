"""Chooses the groups of series that no split may divide: subjects, recordings or blocks."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ...errors import CupressoError
from .columns import Roles
from .labels import could_be_classes
from .options import ReadOptions
from .table import Cells, Rows, Table


def classes_of(labels: NDArray[Any] | None, count: int, task: str | None) -> Rows:
    """Number the classes. Regression targets, and series with no labels, are all one class."""
    if labels is None or are_amounts(labels, task):
        return np.zeros(count, np.intp)
    return np.unique(labels, return_inverse=True)[1]


def are_amounts(labels: NDArray[Any], task: str | None) -> bool:
    if task or labels.dtype.kind == "U":
        return task == "regression"
    return not could_be_classes(np.unique(labels))


def can_be_held_out(groups: NDArray[Any], classes: Rows) -> bool:
    """Return whether most classes occur in two groups, and so can be on both sides of a split."""
    counts = pd.Series(groups).groupby(classes).nunique()
    return bool((counts > 1).mean() > 0.5)


def named_groups(
    table: Table, cells: Cells, roles: Roles, options: ReadOptions, rows: Rows, classes: Rows
) -> tuple[NDArray[Any] | None, list[str]]:
    """Return the cell in the column of groups at each of these rows, and a note on them.

    Subjects that the user has not asked for are no groups if they are too few to hold any out.
    """
    if roles.group is None and options.table.group and options.training is None:
        raise CupressoError(f'{table.name}: the column "{options.table.group}" is empty.')
    if roles.group is None or not options.needs_labels:
        return None, []
    groups, name = cells.texts[roles.group].at(rows).astype(str), table.names[roles.group]
    count = len(np.unique(groups))
    if options.training is None and options.table.group and count < 2:
        raise CupressoError(f'{table.name}: --group needs two values in "{name}", but it has one.')
    if options.training or options.table.group or can_be_held_out(groups, classes):
        return groups, [f'Groups: {count}, from "{name}"']
    return None, [f'Too few values of "{name}" share a class to hold any out']

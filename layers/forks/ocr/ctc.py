"""Connectionist temporal classification (Graves et al., 2006): the likelihood and its gradient.

A sequence of L labels has 2L + 1 states: the labels, with a blank before, between and after them.
Tensors here are (steps, states, batch), so that one step of a recursion is one flat map.
"""

from dataclasses import dataclass

from ....backends.ir.expr import Expr, Operand, equal, exp, log, maximum, to_int, total, where
from ....backends.ir.program import Program
from ....backends.ir.tensor import Tensor, gather, positions_along
from ...common.softmax import softmax
from .sequences import Sequences, repeats_previous, row_numbers

# The logarithm of 0. It is finite, so that the difference of two of them is no NaN.
_NEVER = -1e30


@dataclass(frozen=True)
class Task:
    """What to align: `labels` with the steps of `scores` from `first_step` up to `end_steps`."""

    scores: Tensor  # (steps, batch, classes), before the softmax
    labels: Sequences
    blank: int
    end_steps: Operand  # a number, or (1, batch)
    first_step: int = 0
    merges_repeats: bool = True  # whether a label may last for several steps

    def steps_needed(self, ops: Program) -> Expr:
        """Count each sequence's fewest steps. Equal neighbours need a blank between them."""
        classes, lengths = self.labels
        if not self.merges_repeats:
            return lengths
        return lengths + ops.sum((classes >= 0) & repeats_previous(classes), 0)


class Alignments:
    """All the ways to align a task's labels. Making one records the forward recursion."""

    def __init__(self, ops: Program, task: Task) -> None:
        self._task = task
        scores, labels = task.scores, task.labels.classes
        steps, batch, _ = scores.shape
        states = (2 * labels.shape[0] + 1, batch)
        self._peak = ops.max(scores, 2)
        self._partition = ops.sum(exp(scores - self._peak), 2)
        self._emissions = self._record_emissions(ops)

        # Logarithms of 0 or 1: whether a path may stay in a state, and enter it over a blank.
        self._stay, self._skip = Tensor.dense(states), Tensor.dense((states[0] + 2, batch))
        ops.assign(self._stay[::2], 0)
        ops.assign(self._stay[1::2], 0 if task.merges_repeats else _NEVER)
        ops.assign(self._skip, _NEVER)
        may_skip = where(repeats_previous(labels), _NEVER, 0) if task.merges_repeats else 0
        ops.assign(self._skip[1:-2:2], may_skip)

        # A row before the first step starts each path, and two states before the first are empty.
        alpha = Tensor.dense((steps + 1, states[0] + 2, batch))
        ops.assign(alpha[1:, :2], _NEVER)
        ops.assign(alpha[0], where(equal(row_numbers(alpha[0]), 2), 0, _NEVER))
        self._alpha = alpha[1:, 2:]
        with ops.loop(steps) as at:
            last = at(alpha[:-1])
            arrivals = _log_sum(last[2:] + self._stay, last[1:-1], last[:-2] + self._skip[:-2])
            ops.assign(at(self._alpha), arrivals + at(self._emissions))
        self._last_state = 2 * task.labels.lengths
        ends = (gather(alpha[steps], self._last_state + 2 - back, 0) for back in (0, 1))
        self.log_likelihoods = _log_sum(*ends)  # (1, batch)

    def gradient(self, ops: Program) -> Expr:
        """Return the gradient of minus the sum of `log_likelihoods` with respect to the scores."""
        scores = self._task.scores
        # The sum over the states is the likelihood at every step. Dividing by each step's own sum
        # cancels the rounding errors that the recursions have gathered.
        paths = ops.map(self._alpha + self._record_beta(ops) - self._emissions)
        expected = self._by_class(ops, softmax(ops, paths, 1))
        probabilities = exp(scores - self._peak) * ops.map(1 / self._partition)
        is_used = ops.map(self._is_used()).transpose(0, 2, 1)
        return where(is_used > 0, probabilities - expected, 0)

    def _is_used(self) -> Expr:
        """Tell whether each step belongs to each sequence, as (steps, 1, batch)."""
        task = self._task
        step = positions_along((task.scores.shape[0], 1, task.scores.shape[1]), 0)
        return (step >= task.first_step) & (step < task.end_steps)

    def _record_emissions(self, ops: Program) -> Tensor:
        """Return the log-probability of each state's class. An unused step is always a blank."""
        task = self._task
        scores, labels = task.scores.transpose(0, 2, 1), task.labels.classes
        steps, _, batch = scores.shape
        peak = self._peak.transpose(0, 2, 1)
        log_partition = ops.map(log(self._partition)).transpose(0, 2, 1)
        emissions = Tensor.dense((steps, 2 * labels.shape[0] + 1, batch))
        for target, chosen, if_unused in (
            (emissions[:, ::2], scores.narrow(1, task.blank, 1), 0),
            (emissions[:, 1::2], gather(scores, labels[None], 1), _NEVER),
        ):
            value = chosen - peak - log_partition
            floored = where(value < _NEVER, _NEVER, value)
            ops.assign(target, where(self._is_used(), floored, if_unused))
        return emissions

    def _record_beta(self, ops: Program) -> Tensor:
        """Record the backward recursion. Like the forward one, it includes each emission."""
        steps, states, batch = self._emissions.shape
        beta = Tensor.dense((steps + 1, states + 2, batch))
        ops.assign(beta[:-1, states:], _NEVER)
        ops.assign(beta[steps], where(equal(row_numbers(beta[steps]), self._last_state), 0, _NEVER))
        with ops.loop(steps, backwards=True) as at:
            later = at(beta[1:])
            departures = _log_sum(later[:-2] + self._stay, later[1:-1], later[2:] + self._skip[2:])
            ops.assign(at(beta[:-1, :states]), departures + at(self._emissions))
        return beta[:-1, :states]

    def _by_class(self, ops: Program, shares: Tensor) -> Expr:
        """Sum the `shares` of the states by their classes, into the shape of the scores."""
        task = self._task
        labels, (_, batch, classes) = task.labels.classes, task.scores.shape

        def share_of(wanted: Tensor) -> Tensor:
            """Sum the labels' shares for (count, batch) classes, into (steps, batch, count)."""
            is_match = equal(wanted[:, None], labels[None])
            return ops.sum(where(is_match, shares[:, None, 1::2], 0), 2)[:, :, 0].transpose(0, 2, 1)

        of_labels: Expr
        if classes <= labels.shape[0]:
            of_labels = share_of(positions_along((classes, batch), 0))
        else:
            # An alphabet may have thousands of classes. Only those among the labels need a sum.
            triples = (labels.shape[0], batch, classes)
            is_there = equal(labels[:, :, None], positions_along(triples, 2))
            place = ops.map(to_int(ops.max(where(is_there, positions_along(triples, 0), -1), 0)))
            of_labels = where(place >= 0, gather(share_of(labels), place, 2), 0)
        of_blanks = ops.sum(shares[:, ::2], 1).transpose(0, 2, 1)
        return where(equal(positions_along((classes,), 0), task.blank), of_blanks, of_labels)


def _log_sum(first: Expr, *others: Expr) -> Expr:
    """Return the logarithm of the sum of the terms' exponentials."""
    peak = first
    for term in others:
        peak = maximum(peak, term)
    # Smaller terms cannot change a sum that is at least 1, and subnormal ones are slow.
    return peak + log(total(exp(maximum(term - peak, -60)) for term in (first, *others)))

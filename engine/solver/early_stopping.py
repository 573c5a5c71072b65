"""A solver's `watch`: follows one test output, and decides when to stop training."""

import math
from collections.abc import Sequence

from ...errors import CupressoError
from ...protos import caffe_pb2 as pb
from ...protos.prototxt import Parsed
from ...spelling import did_you_mean
from ..execution.evaluation import Scores
from ..log import get_logger
from ..net.net import Net
from .mean_precision import detection_summaries

log = get_logger(__name__)


class EarlyStopping:
    """Updating twice with one test changes nothing, since a resumed run repeats its first test."""

    def __init__(self, solver: Parsed[pb.SolverParameter], test_nets: Sequence[Net]) -> None:
        self._solver, self._spec = solver.message, solver.message.watch
        self.output = self._spec.maximize or self._spec.minimize
        self._sign = 1 if self._spec.maximize else -1
        self.best: pb.WatchedValue | None = None
        self.stop_reason: str | None = None  # as of the latest test
        _check(solver, test_nets)

    def update(self, iteration: int, scores: Sequence[Scores]) -> pb.WatchedValue:
        spec = self._spec
        (output,) = (o for o in scores[spec.test_net].means if o.name == self.output)
        value = _as_logged(float(output.values.mean()))
        seen = pb.WatchedValue(subject=self._subject, iter=iteration, value=value)
        if self.best is None or self.beats(seen, self.best):
            self.best = seen
        self.stop_reason = None
        if spec.HasField("target") and self._sign * value >= self._sign * _as_logged(spec.target):
            self.stop_reason = f"{self.output} has reached its target of {spec.target:g}"
        elif 0 < spec.patience * self._solver.test_interval <= iteration - self.best.iter:
            self.stop_reason = f"{self.output} has not improved in {spec.patience} tests"
        # Log parsers pick up "Iteration" and " = ", wherever they stand.
        log.info("Best %s so far: %g, at step %d", self.output, self.best.value, self.best.iter)
        return seen

    def beats(self, new: pb.WatchedValue, old: pb.WatchedValue | None) -> bool:
        if old is None or math.isnan(old.value):
            return not math.isnan(new.value)
        return self._sign * new.value > self._sign * old.value

    def restore(self, saved: pb.WatchedValue) -> pb.WatchedValue | None:
        """Return a value from a solver state, or None if that watched another output."""
        return saved if saved.subject == self._subject else None

    @property
    def _subject(self) -> pb.WatchParameter:
        """Return the settings without those for stopping, which a resumed run may change."""
        spec = self._spec
        return pb.WatchParameter(
            maximize=spec.maximize, minimize=spec.minimize, test_net=spec.test_net
        )


def _as_logged(value: float) -> float:
    """Round as the log does, so that noise in the last bits does not count as a gain."""
    return float(f"{value:g}")


def _check(solver: Parsed[pb.SolverParameter], test_nets: Sequence[Net]) -> None:
    spec, place = solver.message.watch, solver.place.child("watch")
    if bool(spec.maximize) == bool(spec.minimize):
        message = 'watch needs either maximize or minimize, as in watch { maximize: "accuracy" }.'
        raise CupressoError(f"{place}: {message}")
    if math.isnan(spec.target):
        raise CupressoError(f"{place.child('target')}: target is nan, but must be a number.")
    if spec.test_net >= len(test_nets) or not solver.message.test_iter[spec.test_net]:
        raise CupressoError(
            f"{place.child('test_net')}: watch reads test net #{spec.test_net}, which is never "
            "tested. Test nets count from 0, and each needs a test_iter of at least 1."
        )
    name = spec.maximize or spec.minimize
    place = place.child("maximize" if spec.maximize else "minimize")
    sizes = {value.name: math.prod(value.shape) for value in test_nets[spec.test_net].outputs}
    if name not in sizes:
        hint = did_you_mean(name, sizes) or f" It has {', '.join(sizes) or 'none'}."
        raise CupressoError(f'{place}: test net #{spec.test_net} has no output "{name}".{hint}')
    summaries = detection_summaries(test_nets[spec.test_net], solver.message)
    if sizes[name] != 1 and name not in summaries:
        message = f'the output "{name}" has {sizes[name]} values, but watch needs a single one.'
        raise CupressoError(f"{place}: {message}")

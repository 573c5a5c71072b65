"""A model of fixed kernels, whose `fit` solves for the last layer."""

import time
from collections.abc import Sequence
from functools import partial
from math import inf
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...backends.cores import thread_pools
from ...engine.execution.executor import Executor
from ...engine.net.net import Net
from ...errors import CupressoError, Diverged
from ...formats.models.blobs import StoredBlob
from ...formats.models.weights import StoredLayer
from ...layers.core.layer import Layer
from ...spelling import did_you_mean
from ..candidate.metrics import scores
from ..candidate.predictor import Predictor, build_net
from ..candidate.weights import Weights
from ..data.arguments import check_count
from ..data.dataset import Examples, Fold
from ..data.series import Floats, Rows
from ..model import History, Model
from .kernels import draw_kernels
from .regression import MAX_FITTED, Matrix, Ridge, fit_ridge
from .transforms import CENTRED, FEATURES, STANDARDISED, TRANSFORMS, add_layers

ENOUGH_HELD_OUT = 300  # series, to choose the penalty and the temperature
# The features of all series are in memory at once, and the solver's time is cubic in the lesser of
# the numbers of series and of features.
_MAX_VALUES, _MAX_RANK, _MIN_FEATURES = 1 << 25, 2560, 512
# Rough speeds, of MiniRocket's usual features and of the solver. A deadline allows for others.
_STEPS_PER_SECOND, _RANK_IN_A_SECOND = 400_000, 1200
_MIN_ROWS = 256  # that are fitted, even after the deadline
# After a call, the threads of NumPy's BLAS spin for longer than a small fit takes, and would take
# the cores from the engine's threads. This is in multiplications.
_MIN_PARALLEL_WORK = 10**10
_TEMPERATURES = np.geomspace(0.5, 200, 32)


class RidgeModel(Model):
    """`held_out` has the outputs for each fold of the last fit, from a fit without that fold."""

    def __init__(
        self,
        transform: str,
        features: int | None,
        x_shape: Sequence[int | None],
        outputs: int,
        task: str,
        metrics: Sequence[str] | None,
    ) -> None:
        if transform not in TRANSFORMS:
            hint = did_you_mean(transform, TRANSFORMS) or f" Use one of {', '.join(TRANSFORMS)}."
            raise CupressoError(f'Unknown transform "{transform}".{hint}')
        if features is None:
            features = most_features(transform, x_shape[0] or 1)
        layers = partial(add_layers, transform, check_count(features, "number_of_features"))
        super().__init__(layers, x_shape, outputs, task, metrics=metrics)
        self.held_out: list[Floats] = []
        self.penalty = 0.0

    def train(
        self,
        train: Examples,
        validation: Examples | None,
        epochs: int,
        patience: int | None,
        verbose: bool,
        shuffle: bool = True,
    ) -> History:
        """Fit anew, in what counts as one epoch."""
        self.check_classes(train)
        folds = train.folds(np.random.default_rng(self.seed))
        own, self.history = self.solve(train, folds), History()
        found = self._scores(self._predict(validation.series), validation) if validation else {}
        self.history.add(0, own, found)
        if verbose:
            print(f"Ridge regression: {self.history.latest()}", flush=True)
        return self.history

    def solve(
        self, train: Examples, folds: Sequence[Fold], deadline: float = inf
    ) -> dict[str, float]:
        """Fit as many series as time and memory allow, and return the scores of some of them."""
        generator = np.random.default_rng(self.seed)
        folds = folds[: -(-ENOUGH_HELD_OUT // len(folds[0].held_out))]
        held = np.concatenate([fold.held_out for fold in folds])
        others = np.setdiff1d(np.arange(len(train)), held)
        rows = np.concatenate([held, generator.permutation(others)])
        executor = Executor(build_net(self.design, self.gpu))
        with thread_pools().limit(limits=1, user_api="blas"):
            draw_kernels(executor, train.series, generator)
        features, predictor = _features(executor, train, rows, len(held) + _MIN_ROWS, deadline)
        rows = rows[: len(features)]
        ends = np.cumsum([0, *(len(fold.held_out) for fold in folds)])
        pairs = [
            (np.flatnonzero(~np.isin(rows, fold.training)), np.arange(start, stop))
            for fold, start, stop in zip(folds, ends, ends[1:], strict=False)
        ]
        targets, weights = self._targets_and_weights(train, rows)
        is_small = features.size * min(features.shape) < _MIN_PARALLEL_WORK
        with thread_pools().limit(limits=1 if is_small else None, user_api="blas"):
            ridge = fit_ridge(features, targets, weights, pairs)
        factor = 1.0
        if self.labels:
            factor = _temperature(
                np.vstack(ridge.held_out), *(x[: len(held)] for x in (targets, weights))
            )
        self._store(executor.net, ridge, factor)
        self._predictor = predictor
        self.held_out = [self._outputs(x * factor) for x in ridge.held_out]
        self.penalty = ridge.penalty
        return scores(
            self._outputs(ridge.fitted * factor), train.targets[rows[:MAX_FITTED]], self.metrics
        )

    def _targets_and_weights(self, train: Examples, rows: Rows) -> tuple[NDArray[Any], Matrix]:
        targets = train.targets[rows]
        weights = np.ones(len(rows)) if train.weights is None else train.weights[rows].astype(float)
        if not self.labels:
            spread, mean = self._target_scale()
            return (targets - mean) / spread, weights
        one_hot = np.equal.outer(targets, np.arange(self.outputs))
        class_weights = self.recipe.class_weights
        return one_hot, weights * (
            np.take(class_weights, targets.astype(int)) if class_weights else 1
        )

    def _outputs(self, scores: Matrix) -> Floats:
        """Return what the layers after the head make of its scores."""
        if self.labels:
            return _softmax(scores).astype(np.float32)
        spread, mean = self._target_scale()
        return np.asarray(scores * spread + mean, np.float32)

    def _target_scale(self) -> list[Matrix]:
        """Return the blobs of a regression's last layer, which turns scores into targets."""
        return [np.array(blob.data) for blob in self.design.layers[-1].blobs]

    def _store(self, net: Net, ridge: Ridge, factor: float) -> None:
        """Write the fit into the net, and keep all its weights."""
        layers = {layer.name: layer for layer in net.layers}
        head = next(layer for layer in net.layers if layer.spec.type == "InnerProduct")
        blobs = [*layers[CENTRED].blobs, *layers[STANDARDISED].blobs, *head.blobs]
        arrays = -ridge.mean, ridge.gain, ridge.weights.T * factor, ridge.bias * factor
        for blob, array in zip(blobs, arrays, strict=True):
            net.backend.write(blob.data, np.asarray(array, np.float32))
        self._weights = Weights(_stored(net, layer) for layer in net.layers)


def most_features(transform: str, series: int, steps: int = 1, seconds: float = inf) -> int:
    """Return the transform's usual number of features, or fewer for a large set or a short time."""
    usual = TRANSFORMS[transform]
    in_time = usual.features * seconds * _STEPS_PER_SECOND / (2 * usual.time * series * steps)
    most = min(_MAX_VALUES // series, in_time)
    if series > (rank := min(_MAX_RANK, _RANK_IN_A_SECOND * (seconds / 2) ** (1 / 3))):
        most = min(most, rank)
    return int(min(usual.features, max(most, _MIN_FEATURES)))


def _features(
    executor: Executor, train: Examples, rows: Rows, least: int, deadline: float
) -> tuple[Floats, Predictor]:
    """Return the features of `rows`, or of as many of the first as time and memory allow."""
    (value,) = next(node for node in executor.net.nodes if node.layer.name == FEATURES).tops
    predictor = Predictor(executor, has_constant_weights=True, keep=value)
    rows = rows[: max(_MAX_VALUES // value.shape[1], least)]
    features, done = np.empty((len(rows), value.shape[1]), np.float32), 0
    for batch in predictor.run(train.series, rows):
        features[done : done + len(batch)] = executor.read(value)[: len(batch)]
        done += len(batch)
        if done >= least and time.monotonic() > deadline:
            break
    features = features[:done]
    if not np.isfinite([features.min(), features.max()]).all():
        raise Diverged("The features are NaN or infinite. Look for huge values in the series.")
    return features, predictor


def _stored(net: Net, layer: Layer) -> StoredLayer:
    blobs = (StoredBlob(net.backend.read(blob.data)) for blob in layer.blobs)
    return StoredLayer(layer.name, dict(enumerate(blobs)))


def _softmax(scores: Matrix) -> Matrix:
    powers = np.exp(scores - scores.max(1, keepdims=True))
    return np.asarray(powers / powers.sum(1, keepdims=True))


def _temperature(held_out: Matrix, one_hot: Matrix, weights: Matrix) -> float:
    """Return the factor that turns ridge's scores into the logits with the best Brier score.

    As in Platt's scaling, the targets are smoothed, so that a perfect score gives a finite factor.
    """
    doubt = 1 / (len(one_hot) + 2)
    wanted = one_hot * (1 - doubt) + doubt / one_hot.shape[1]
    errors = [weights @ np.square(_softmax(held_out * x) - wanted).sum(1) for x in _TEMPERATURES]
    return float(_TEMPERATURES[np.argmin(errors)])

"""One candidate's solver, fed from arrays. The candidate is in memory only while it trains."""

from collections.abc import Iterator

import numpy as np

from ...backends.backend import strided
from ...engine.log import quiet
from ...engine.net.weights import copy_layers
from ...engine.solver.solver import Solver
from ...errors import Diverged
from ...formats.models.blobs import StoredBlob
from ...formats.models.weights import StoredLayer
from ...layers.core.blob import Blob
from ...protos.prototxt import Parsed
from ..data.dataset import Examples
from ..data.series import Floats, Rows, Series
from .design import Design, TrainingConfig, solver_for
from .predictor import LOCATION, Predictor, backend_for, check_output, feed, output_of
from .weights import Weights

_NEVER = 2**31 - 1
_MAX_MEASURED = 2048  # series, for BatchNorm's statistics


class Training:
    def __init__(
        self,
        design: Design,
        config: TrainingConfig,
        examples: Examples,
        seed: int,
        gpu: int | None = None,
        start: Weights | None = None,
        shuffle: bool = True,
    ) -> None:
        self._examples = examples
        # Equal batches need only one plan, and never give BatchNorm a tiny last batch.
        self.epoch_steps = -(-len(examples) // config.batch_size)
        self._batch = batch = -(-len(examples) // self.epoch_steps)
        generator = np.random.default_rng(seed) if shuffle else None
        self._batches = _endless_batches(len(examples), batch, generator)
        others = [design.predicting_net(1), *filter(None, [design.measuring_net(batch)])]
        spec = solver_for(config, max_iter=_NEVER, random_seed=seed, test_net_param=others)
        source = design.input_layer(batch, True, is_weighted=examples.weights is not None)
        spec.train_net_param.CopyFrom(design.training_net(source, config))
        spec.test_iter[:] = [1] * len(others)
        spec.test_interval, spec.test_initialization = _NEVER, False
        with quiet():
            self._solver = solver = Solver(Parsed(spec, LOCATION), backend_for(gpu))
            if start is not None:
                copy_layers([solver.net], list(start), "the model's weights")
        check_output(solver.test_nets[0], design)
        self._predictor = Predictor(solver.testers[0])
        self._is_measured = start is not None
        self.last_rows: Rows = np.arange(0)  # the examples of the latest step

    @property
    def steps(self) -> int:
        return self._solver.iteration

    def end_decay_at(self, steps: int) -> None:
        spec = self._solver.spec
        spec.max_iter, spec.warmup_iter = steps, min(spec.warmup_iter, steps // 20)

    def step(self) -> tuple[Floats, Floats]:
        """Train on one batch, and return its outputs and targets."""
        self.last_rows = next(self._batches)
        batch = self._examples[self.last_rows]
        feed(self._solver.executor, batch.series, label=batch.targets, sample_weight=batch.weights)
        self._is_measured = False
        self._solver.step()
        self._solver.session.error_flag.check()
        _finite(
            np.array(self._solver.executor.loss(), np.float32)
        )  # A solver alone would train on.
        return _finite(output_of(self._solver.executor, len(batch))), batch.targets

    def predict(self, series: Series) -> Floats:
        self._measure()
        return _finite(self._predictor(series))

    def weights(self) -> Weights:
        """Return the weights. On a CPU they may alias the net's memory, so stop training first."""
        self._measure()
        layers = self._solver.test_nets[0].layers
        return Weights(
            StoredLayer(layer.name, dict(enumerate(map(self._stored, layer.blobs))))
            for layer in layers
        )

    def _stored(self, blob: Blob) -> StoredBlob:
        backend, span = self._solver.session.backend, blob.data.span
        flat = backend.download(backend.memory(blob.data.buffer)[span.start : span.stop])
        return StoredBlob(_finite(strided(flat, blob.data, span.start)))

    def _measure(self) -> None:
        """Recompute BatchNorm's statistics, whose running averages lag when epochs are short."""
        if self._is_measured or len(self._solver.test_nets) < 2:
            return
        net, executor = self._solver.test_nets[1], self._solver.testers[1]
        for layer in net.layers:
            if layer.spec.type == "BatchNorm":
                for blob in layer.blobs:
                    net.backend.write(blob.data, 0)
        # A separate generator keeps validation from changing the training.
        epoch = _epoch(len(self._examples), self._batch, np.random.default_rng(0))
        for rows in epoch[: -(-_MAX_MEASURED // self._batch)]:
            feed(executor, self._examples.series[rows])
            executor.run(executor.forward_pass)
        self._is_measured = True


def _epoch(count: int, batch: int, generator: np.random.Generator | None) -> Rows:
    """Return a row of indices for each batch. The last row is padded from the first."""
    order = generator.permutation(count) if generator else np.arange(count)
    return np.resize(order, (-(-count // batch), batch))


def _endless_batches(
    count: int, batch: int, generator: np.random.Generator | None
) -> Iterator[Rows]:
    # As a method, this would form a cycle that keeps a dropped training in memory.
    while True:
        yield from _epoch(count, batch, generator)


def _finite(values: Floats) -> Floats:
    if not np.isfinite([values.min(), values.max()]).all():
        raise Diverged("Training has led to NaN or infinity. Lower the learning rate.")
    return values

"""A candidate, with the methods that scripts for mcfly call on a Keras model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import CupressoError
from ..files import StrPath
from ..protos import caffe_pb2 as pb
from .candidate.design import Architecture, Design, TrainingConfig, written_architecture
from .candidate.metrics import metric_names, scores
from .candidate.net_builder import NetBuilder
from .candidate.predictor import Predictor, build_net
from .candidate.storage import Saved, read_model, write_model
from .candidate.training import Training
from .candidate.weights import Weights
from .data.arguments import check_count, new_seed
from .data.batches import Labelled, labelled, unlabelled
from .data.dataset import Examples
from .data.series import Floats, Layout, Series, Source, as_series, check_layout, common_layout
from .data.targets import LabelEncoder, as_task, encoder_for
from .task import Task


@dataclass
class History:
    """The curves of a training, as in Keras.

    Attributes:
        history: A list with a value for each epoch under "loss", under each metric's name, and
            under those names with the prefix "val_".
        epoch: The numbers of the epochs.
    """

    history: dict[str, list[float]] = field(default_factory=dict)
    epoch: list[float] = field(default_factory=list)

    def add(self, epoch: float, train: dict[str, float], validation: dict[str, float]) -> None:
        self.epoch.append(epoch)
        for name, value in (train | {f"val_{n}": v for n, v in validation.items()}).items():
            self.history.setdefault(name, []).append(value)

    def latest(self) -> str:
        return ", ".join(f"{name} {values[-1]:.4g}" for name, values in self.history.items())


class Model:
    """A net for time series, with the methods that scripts for mcfly call on a Keras model.

    A search or `load_model` returns one. You construct one only in a family of your own.

    Args:
        layers: Prototxt text or a NetParameter that leads from the blob "series", which is
            standardised and (batch, channels, steps), to "scores", which is (batch, outputs).
        x_shape: (any number, steps, channels), with None for the steps if lengths differ.
        outputs: The number of classes or of regression targets.
        task: "classification" or "regression".
        learning_rate: Adam's learning rate.
        regularization_rate: The factor of the L2 penalty on the weights.
        metrics: The names of the metrics to report.
    """

    def __init__(
        self,
        layers: str | pb.NetParameter | Architecture,
        x_shape: Sequence[int | None],
        outputs: int,
        task: str = Task.classification,
        learning_rate: float = 1e-3,
        regularization_rate: float = 0.0,
        metrics: Sequence[str] | None = None,
    ) -> None:
        if len(x_shape) not in (2, 3):
            raise CupressoError(f"x_shape is {x_shape}, but must be (series, steps, channels).")
        self._architecture = layers if callable(layers) else written_architecture(layers)
        self.x_shape = (None, *x_shape[1:], 1)[:3]
        self.outputs, self.task = check_count(outputs, "The number of outputs"), as_task(task)
        self.recipe = TrainingConfig(float(learning_rate), float(regularization_rate))
        self.metrics = metric_names(metrics, self.task)
        self.seed = new_seed()
        self.gpu: int | None = None
        self.source = Source()
        self.history = History()
        self._design: Design | None = None
        self._weights: Weights | None = None
        self._predictor: Predictor | None = None

    @staticmethod
    def of(saved: Saved) -> "Model":
        design = saved.design
        shape = (None, design.layout.steps, design.layout.channels)
        model = Model(_no_layers, shape, design.coding.outputs, design.coding.task)
        model._design, model._weights, model.source = design, saved.weights, saved.source
        model.recipe, model.metrics = saved.config, metric_names(saved.metrics, model.task)
        return model

    @property
    def labels(self) -> list[Any]:
        """The classes, in the order of the columns of `predict`."""
        return list(self.design.coding.labels)

    @property
    def metrics_names(self) -> list[str]:
        return ["loss", *self.metrics]

    def fit(
        self,
        x: Any,
        y: Any = None,
        batch_size: int | None = None,
        epochs: int = 1,
        verbose: int | str = "auto",
        *,
        validation_data: Any = None,
        validation_split: float = 0.0,
        class_weight: Mapping[Any, float] | None = None,
        sample_weight: Any = None,
        shuffle: bool = True,
        early_stopping_patience: int | None = None,
    ) -> History:
        """Train from the current weights, with a new Adam optimiser at a constant learning rate.

        Args:
            x: The series: (series, steps, channels), (series, steps), or a list of any lengths.
            y: A label or target for each series. With None, `x` yields batches of (x, y).
            batch_size: The largest batch size, by default 32.
            epochs: The number of passes over the data.
            verbose: Whether to print a line for each epoch.
            validation_data: A pair (x, y) that is scored after each epoch.
            validation_split: The fraction of `x` to hold out, if there is no `validation_data`.
            class_weight: A weight in the loss for each class, by label.
            sample_weight: A weight in the loss for each series.
            shuffle: Whether each epoch has a new order.
            early_stopping_patience: Stop after this many epochs with no lower validation loss.

        Raises:
            CupressoError: The data do not fit the model, or have a class that it does not know.
            Diverged: Training has produced NaN or infinity.
        """
        given = labelled(x, y, "x", sample_weight, self.source)
        source = given.series.source if self._design is None else self.source
        others = None if validation_data is None else _validation_data(validation_data, source)
        if self._design is None:
            encoder = encoder_for(given.y, "y", self.task, self.outputs)
            layout = common_layout(given.series, (others or given).series)
            self.build(layout, encoder, given.examples(encoder, layout, ("x", "y")))
        train, validation = self._examples(given), None
        if others:
            validation = self._examples(others, ("The validation data", "The validation y"))
        elif validation_split:
            kept = len(train) - round(validation_split * len(train))
            if not 0 < kept < len(train):
                raise CupressoError(
                    f"A validation_split of {validation_split} leaves one part empty."
                )
            train, validation = train.split(kept, np.random.default_rng(self.seed))
        weights = self.design.coding.class_weights(class_weight)
        batch_size = check_count(32 if batch_size is None else batch_size, "batch_size")
        self.recipe = replace(self.recipe, batch_size=batch_size, class_weights=weights)
        return self.train(
            train, validation, epochs, early_stopping_patience, bool(verbose), shuffle
        )

    def predict(self, x: Any, batch_size: int | None = None, verbose: int | str = 0) -> Floats:
        """Return the class probabilities or predicted values, in the shape (series, outputs).

        Args:
            x: The series, in the same layout as in training.
            batch_size: It is accepted as in Keras, and has no effect.
            verbose: It is accepted as in Keras, and has no effect.

        Raises:
            CupressoError: The model is untrained, or the steps or channels do not fit it.
        """
        return self._predict(unlabelled(x, "x", self.source).fitted_to(self.design.layout, "x"))

    def predict_labels(self, x: Any) -> NDArray[Any]:
        """Return the most probable label of each series in `x`, in the shape (series,).

        Raises:
            CupressoError: The model is a regression model, or `predict` fails.
        """
        if self.task is Task.regression:
            raise CupressoError("A regression model has no labels. Use predict.")
        return np.asarray(np.take(self.labels, self.predict(x).argmax(1)))

    def evaluate(
        self,
        x: Any,
        y: Any = None,
        batch_size: int | None = None,
        verbose: int | str = 0,
        *,
        sample_weight: Any = None,
        return_dict: bool = False,
    ) -> Any:
        """Return the loss and then each metric.

        Args:
            x: The series, in the same layout as in training.
            y: A label or target for each series. With None, `x` yields batches of (x, y).
            batch_size: It is accepted as in Keras, and has no effect.
            verbose: It is accepted as in Keras, and has no effect.
            sample_weight: A weight in the loss for each series.
            return_dict: Whether to return a dict by name, instead of a list.
        """
        examples = self._examples(labelled(x, y, "x", sample_weight, self.source))
        found = self._scores(self._predict(examples.series), examples)
        return found if return_dict else list(found.values())

    def get_weights(self) -> list[Floats]:
        """Return a copy of each blob of each layer, in the order and the shapes of Caffe's net."""
        return [blob.data.copy() for layer in self.saved.weights for blob in layer.blobs.values()]

    def summary(self) -> None:
        """Print each layer's type, its top's shape for one series, and its parameter count."""
        net = build_net(self._design or self._blank_design())
        print(f"{'Layer':24}{'Type':17}{'Top':20}{'Parameters':>11}")
        for node in net.nodes:
            if node.tops and (layer := node.layer).spec.type != "Split":
                count, shape = sum(blob.size for blob in layer.blobs), str(node.tops[0].shape)
                print(f"{layer.name:23} {layer.spec.type:17}{shape:20}{count:11,}")
        print(f"Trainable parameters: {self.count_params():,}")

    def count_params(self) -> int:
        """Return the number of trainable parameters."""
        net = build_net(self._design or self._blank_design())
        return sum(blob.size for blob in net.parameters if blob.lr_mult)

    def save(self, path: StrPath, data: tuple[Any, Any] | Examples | None = None) -> None:
        """Write a folder that `load_model`, `caffe predict` and `caffe export` read.

        Args:
            path: The folder.
            data: A pair (X, y). With it, the folder also gets the files for `caffe test`.

        Raises:
            CupressoError: The model is untrained, or saving would replace a file that Cupresso did
                not write or that has been edited.
        """
        examples = self.examples(*data) if isinstance(data, tuple | list) else data
        write_model(path, self.saved, examples)

    # The remaining methods are internal to this package.

    @property
    def design(self) -> Design:
        if self._design is None:
            raise CupressoError("The model has seen no data yet. Call fit first.")
        return self._design

    @property
    def saved(self) -> Saved:
        if self._weights is None:
            raise CupressoError("The model has not been trained. Call fit first.")
        return Saved(self.design, self._weights, self.recipe, self.metrics, self.source)

    def build(self, layout: Layout, encoder: LabelEncoder, train: Examples) -> None:
        """Build the layers for this data, unless they have been built already."""
        _, steps, channels = self.x_shape
        if self._design is None:
            is_masked = steps is None or (layout.is_masked and channels == layout.channels)
            wanted = Layout(layout.steps if is_masked else steps or 0, channels or 0, is_masked)
            check_layout(layout, wanted, "The training data")
            self._design = Design.of(self._architecture, wanted, encoder, train)
            self.source = train.series.source

    def examples(self, x: Any, y: Any) -> Examples:
        return self._examples(labelled(x, y, "x", source=self.source))

    def start(self, train: Examples, shuffle: bool = True) -> Training:
        """Start a training. Each call uses a new seed for its batches and dropout."""
        self.check_classes(train)
        seed, self.seed, self._predictor = self.seed, new_seed(self.seed), None
        return Training(self.design, self.recipe, train, seed, self.gpu, self._weights, shuffle)

    def free_net(self) -> None:
        """Free the memory of the net that predicts. The next prediction builds it again."""
        self._predictor = None

    def check_classes(self, train: Examples) -> None:
        if train.targets.ndim == 1 and train.targets.min() < 0:
            raise CupressoError(f"Training takes only the model's classes: {self.labels}.")

    def finish(self, training: Training) -> None:
        self._weights = training.weights()

    def train(
        self,
        train: Examples,
        validation: Examples | None,
        epochs: int,
        patience: int | None,
        verbose: bool,
        shuffle: bool = True,
    ) -> History:
        if patience is not None and validation is None:
            raise CupressoError("Early stopping needs validation data.")
        check_count(epochs, "The number of epochs")
        self.recipe, self.history = replace(self.recipe, decay_steps=0), History()
        training = self.start(train, shuffle)
        for epoch in range(epochs):
            batches = [(*training.step(), training.last_rows) for _ in range(training.epoch_steps)]
            outputs, targets, rows = map(np.concatenate, zip(*batches, strict=True))
            found = {}
            if validation:
                found = self._scores(training.predict(validation.series), validation)
            weights = None if train.weights is None else train.weights[rows]
            own = scores(outputs, targets, self.metrics, self.recipe.class_weights, weights)
            self.history.add(epoch, own, found)
            if verbose:
                print(f"Epoch {epoch + 1}/{epochs}: {self.history.latest()}", flush=True)
            if patience is not None:
                waited = epoch - int(np.argmin(self.history.history["val_loss"]))
                if waited >= max(patience, 1):
                    break
        self.finish(training)
        return self.history

    def _examples(self, given: Labelled, names: tuple[str, str] = ("x", "y")) -> Examples:
        return given.examples(self.design.coding, self.design.layout, names)

    def _scores(self, outputs: Floats, examples: Examples) -> dict[str, float]:
        return scores(outputs, examples.targets, self.metrics, weights=examples.weights)

    def _predict(self, series: Series) -> Floats:
        self._predictor = self._predictor or Predictor.of(self.design, self.saved.weights, self.gpu)
        return self._predictor(series)

    def _blank_design(self) -> Design:
        _, steps, channels = self.x_shape
        if steps is None or channels is None:
            return self.design
        labels = tuple(range(self.outputs)) if self.task is Task.classification else ()
        blank = as_series(np.zeros((1, steps, channels)), "x")
        train = Examples(blank, np.zeros((1, self.outputs), np.float32))
        return Design.of(
            self._architecture, blank.layout, LabelEncoder(self.outputs, labels), train
        )

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_predictor": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        columns = state.pop("columns", ())  # as version 0.1.0 pickled them
        self.__dict__.update({"source": Source(tuple(columns))} | state)


def _validation_data(given: Any, source: Source) -> Labelled:
    """Read (x, y), (x, y, sample weights) or batches of those."""
    if not _has_two_or_three_items(given) or all(map(_has_two_or_three_items, given)):
        return labelled(given, None, "The validation data", source=source)
    weights = given[2] if len(given) == 3 else None
    return labelled(given[0], given[1], "The validation data", weights, source)


def _has_two_or_three_items(given: Any) -> bool:
    return isinstance(given, tuple | list) and len(given) in (2, 3)


def _no_layers(net: NetBuilder, x: str) -> str:
    """Stand in for the architecture of a model whose layers are built already."""
    return x


def load_model(path: StrPath) -> Model:
    """Read the model in the folder `path`, which `Model.save` or `caffe search` has written.

    Raises:
        CupressoError: The folder is missing or damaged, or comes from a newer version.
    """
    return Model.of(read_model(path))

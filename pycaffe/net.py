"""`caffe.Net`: a net with live NumPy arrays for its blobs and parameters."""

from __future__ import annotations

import logging
import os
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from cupresso.engine.net import net as engine
from cupresso.engine.net.weights import load_weight_files, share_weights, stored_layers
from cupresso.errors import CupressoError
from cupresso.formats.models.weights import write_weights
from cupresso.layers.core.context import Session
from cupresso.layers.core.python_blob import LiveBlob, LiveParameters
from cupresso.layers.core.registry import layer_types
from cupresso.layers.data.memory_data import MemoryData
from cupresso.protos import caffe_pb2 as pb
from cupresso.protos.prototxt import read_net
from cupresso.spelling import did_you_mean

from .execution.executor import Callback, ScriptBlob, ScriptExecutor
from .layer import Layer, layer_view
from .runtime import current_backend, current_precision, follow_seed, next_seed

logger = logging.getLogger("cupresso.pycaffe")

Path = str | bytes | os.PathLike[str]
Arrays = dict[str, NDArray[np.float32]]


class Net:
    """A net that is built from a prototxt file, and whose blobs and parameters are NumPy arrays.

    The old form `Net(network_file, weights, phase)` works too.

    Args:
        network_file: The path of the net's prototxt.
        phase: `caffe.TRAIN` or `caffe.TEST`.
        level: The level that the layers' `include` and `exclude` rules are matched against.
        stages: The stages that those rules are matched against.
        weights: The path of a `.caffemodel` or an HDF5 file. Layers are matched by name, and any
            others are initialised by their fillers.

    Raises:
        CupressoError: A file is missing or wrong, or the weights match no layer.
    """

    # Scripts and subclasses keep attributes of their own on a net, so helpers have mangled names.

    @overload
    def __init__(
        self,
        network_file: Path,
        phase: int,
        level: int = 0,
        stages: Iterable[str] | None = None,
        weights: Path | None = None,
    ) -> None: ...

    @overload
    def __init__(self, network_file: Path, weights: Path, phase: int, /) -> None: ...

    def __init__(
        self,
        network_file: Path,
        phase: Any,
        level: int = 0,
        stages: Any = None,
        weights: Any = None,
    ) -> None:
        if isinstance(phase, str | bytes | os.PathLike):
            weights, phase, level = phase, level, 0
        if phase not in (pb.TRAIN, pb.TEST):
            raise CupressoError(f"The phase must be caffe.TRAIN or caffe.TEST, not {phase!r}.")
        source = read_net(os.fsdecode(network_file), layer_types())
        state = source.message.state
        state.phase, state.level = phase, level
        state.stage.extend(stages or ())
        session = Session(current_backend(), next_seed(), precision=current_precision())
        net = engine.Net(source, state, session)
        if weights is not None:
            load_weight_files([net], [os.fsdecode(weights)])
        net.fill()
        self._executor = ScriptExecutor(net)
        self._executor.has_constant_weights = True
        follow_seed(net)

    @staticmethod
    def _of(executor: ScriptExecutor) -> Net:
        net = Net.__new__(Net)
        net._executor = executor
        follow_seed(executor.net)
        return net

    @cached_property
    def blobs(self) -> OrderedDict[str, LiveBlob]:
        """The blobs by name, in the order in which the net computes them."""
        return OrderedDict(
            (name, ScriptBlob(self._executor, name)) for name in self._executor.blobs
        )

    @cached_property
    def layers(self) -> list[Layer]:
        """The layers in order, with the Split layers that the net has inserted."""
        return [layer_view(layer) for layer in self._executor.net.layers]

    @cached_property
    def layer_dict(self) -> OrderedDict[str, Layer]:
        """The layers by name."""
        return OrderedDict(zip(self._layer_names, self.layers, strict=True))

    @cached_property
    def params(self) -> OrderedDict[str, LiveParameters]:
        """The parameter blobs of each layer that has any, by the layer's name: weights first."""
        layers = self._executor.net.layers
        return OrderedDict((layer.name, LiveParameters(layer)) for layer in layers if layer.blobs)

    @cached_property
    def inputs(self) -> list[str]:
        """The names of the tops of the Input layers."""
        layers = self._executor.net.layers
        return [top for layer in layers if layer.spec.type == "Input" for top in layer.spec.top]

    @cached_property
    def outputs(self) -> list[str]:
        """The names of the blobs that no layer reads."""
        return [value.name for value in self._executor.net.outputs]

    @cached_property
    def top_names(self) -> OrderedDict[str, list[str]]:
        """The names of each layer's tops, by the layer's name."""
        return OrderedDict(
            (n.layer.name, [v.name for v in n.tops]) for n in self._executor.net.nodes
        )

    @cached_property
    def bottom_names(self) -> OrderedDict[str, list[str]]:
        """The names of each layer's bottoms, by the layer's name."""
        return OrderedDict(
            (layer.name, [*layer.spec.bottom]) for layer in self._executor.net.layers
        )

    @cached_property
    def blob_loss_weights(self) -> OrderedDict[str, float]:
        """Each blob's weight in the loss, by the blob's name."""
        return OrderedDict(
            (v.name, v.loss_weight) for n in self._executor.net.nodes for v in n.tops
        )

    def forward(
        self,
        blobs: Iterable[str] | None = None,
        start: str | None = None,
        end: str | None = None,
        **kwargs: ArrayLike,
    ) -> Arrays:
        """Run a forward pass.

        Args:
            blobs: The names of further blobs to return.
            start: The name of the first layer to run.
            end: The name of the last layer to run.
            **kwargs: An array for every input, in the shape of its blob. With none, the pass reads
                what the input blobs hold.

        Returns:
            The net's outputs, or the tops of `end`, and `blobs`, by name. The next pass overwrites
                these arrays, so copy any that you want to keep.

        Raises:
            CupressoError: Only some inputs are given, a shape does not fit, or a label is out of
                range.
            ValueError: `start` or `end` names no layer.
        """
        first, last = self.__number(start, 0), self.__number(end, len(self._executor.layers) - 1)
        names = self.__names(self.outputs if end is None else self.top_names[end], blobs)
        self.__set("data", kwargs, self.inputs)
        self._forward(first, last)
        return {name: self.blobs[name].data for name in names}

    def backward(
        self,
        diffs: Iterable[str] | None = None,
        start: str | None = None,
        end: str | None = None,
        **kwargs: ArrayLike,
    ) -> Arrays:
        """Run a backward pass, which adds to the diffs of the parameters.

        The inputs get a gradient only if the prototxt says `force_backward: true`.

        Args:
            diffs: The names of further blobs whose diffs to return.
            start: The name of the layer to start from, which is the one nearest to the loss.
            end: The name of the last layer to run.
            **kwargs: A diff for every output, in the shape of its blob.

        Returns:
            The diffs of the inputs, or of the bottoms of `end`, and of `diffs`, by name.

        Raises:
            CupressoError: Only some outputs are given, or a shape does not fit.
            ValueError: `start` or `end` names no layer.
        """
        first, last = self.__number(start, len(self._executor.layers) - 1), self.__number(end, 0)
        names = self.__names(self.inputs if end is None else self.bottom_names[end], diffs)
        self.__set("diff", kwargs, self.outputs)
        self._backward(first, last)
        return {name: self.blobs[name].diff for name in names}

    def forward_all(self, blobs: Iterable[str] | None = None, **kwargs: ArrayLike) -> Arrays:
        """Run forward passes over any number of items, in batches of the net's size.

        Args:
            blobs: The names of further blobs to return.
            **kwargs: An array of shape (items, ...) for every input.

        Returns:
            New arrays of shape (items, ...) for the outputs and `blobs`, by name. A scalar output
                has one value for each batch.

        Raises:
            CupressoError: The arrays differ in their numbers of items, or do not fit their blobs.
        """
        names = self.__names(self.outputs, blobs)
        batches = [_copies(self.forward(names, None, None, **b)) for b in self._batch(kwargs)]
        return self.__joined(batches, names, kwargs)

    def forward_backward_all(
        self,
        blobs: Iterable[str] | None = None,
        diffs: Iterable[str] | None = None,
        **kwargs: ArrayLike,
    ) -> tuple[Arrays, Arrays]:
        """Like `forward_all`, with a backward pass after each forward pass.

        Args:
            blobs: The names of further blobs to return.
            diffs: The names of further blobs whose diffs to return.
            **kwargs: An array of shape (items, ...) for every input, and optionally a diff for
                every output.

        Returns:
            Two dicts: the outputs and `blobs`, and the diffs of the inputs and `diffs`.
        """
        data_names, diff_names = self.__names(self.outputs, blobs), self.__names(self.inputs, diffs)
        all_data, all_diffs = [], []
        for batch in self._batch(kwargs):
            tops = {
                name: batch.pop(name) for name in self.outputs if name in batch.keys() - self.inputs
            }
            all_data.append(_copies(self.forward(data_names, None, None, **batch)))
            all_diffs.append(_copies(self.backward(diff_names, None, None, **tops)))
        return self.__joined(all_data, data_names, kwargs), self.__joined(
            all_diffs, diff_names, kwargs
        )

    def reshape(self) -> None:
        """Propagate the inputs' shapes through the net. `forward` does this too."""
        self._executor.reshape()

    def clear_param_diffs(self) -> None:
        """Set the diffs of all parameters to zero."""
        net = self._executor.net
        for blob in net.parameters:
            net.backend.write(blob.diff, 0)

    def copy_from(self, weights: Path) -> None:
        """Load the parameters of the layers whose names match. `load_hdf5` is the same method.

        Args:
            weights: The path of a `.caffemodel` or an HDF5 file.

        Raises:
            CupressoError: The file is missing or damaged, no layer matches, or a shape differs.
        """
        load_weight_files([self._executor.net], [os.fsdecode(weights)])

    load_hdf5 = copy_from

    def save(self, path: Path) -> None:
        """Write the parameters to `path` as a `.caffemodel`. The file is replaced atomically."""
        self._save(path, hdf5=False)

    def save_hdf5(self, path: Path) -> None:
        """Write the parameters to `path` as an HDF5 file. The file is replaced atomically."""
        self._save(path, hdf5=True)

    def _save(self, path: Path, hdf5: bool) -> None:
        net = self._executor.net
        net.context.session.error_flag.check()  # The steps on a GPU have not waited for it.
        write_weights(os.fsdecode(path), net.name, stored_layers(net), hdf5=hdf5)

    def share_with(self, other: Net) -> None:
        """Make this net's layers share the parameters of those with the same names in `other`."""
        self._executor.recompute_all()
        share_weights(self._executor.net, other._executor.net)

    def set_input_arrays(self, data: NDArray[np.float32], labels: NDArray[np.float32]) -> None:
        """Give the net's MemoryData layer the arrays to take its batches from.

        Args:
            data: An array of shape (items, channels, height, width). The number of items must be a
                multiple of the batch size.
            labels: An array with one label for each item.

        Raises:
            CupressoError: The net has no MemoryData layer, or a shape does not fit it.
        """
        layers = [layer for layer in self._executor.net.layers if isinstance(layer, MemoryData)]
        if not layers:
            raise CupressoError(f"{self._executor.net.place}: the net has no MemoryData layer.")
        layers[0].set_arrays(data, labels)

    _set_input_arrays = set_input_arrays

    def before_forward(self, callback: Callback) -> None:
        """Call `callback(index)` before each layer's forward pass. This turns fusion off."""
        self._executor.before_forward.append(callback)

    def after_forward(self, callback: Callback) -> None:
        """Call `callback(index)` after each layer's forward pass. This turns fusion off."""
        self._executor.after_forward.append(callback)

    def before_backward(self, callback: Callback) -> None:
        """Call `callback(index)` before each layer's backward pass. This turns fusion off."""
        self._executor.before_backward.append(callback)

    def after_backward(self, callback: Callback) -> None:
        """Call `callback(index)` after each layer's backward pass. This turns fusion off."""
        self._executor.after_backward.append(callback)

    # Scripts use Caffe's private names too.

    @property
    def _layer_names(self) -> list[str]:
        return [layer.name for layer in self._executor.net.layers]

    @property
    def _blob_names(self) -> list[str]:
        return list(self.blobs)

    @property
    def _blobs(self) -> list[LiveBlob]:
        return list(self.blobs.values())

    @property
    def _blob_loss_weights(self) -> list[float]:
        return list(self.blob_loss_weights.values())

    @property
    def _inputs(self) -> list[int]:
        return list(map(self._blob_names.index, self.inputs))

    @property
    def _outputs(self) -> list[int]:
        return list(map(self._blob_names.index, self.outputs))

    def _top_ids(self, layer: int) -> list[int]:
        return [self._blob_names.index(top.name) for top in self._executor.net.nodes[layer].tops]

    def _bottom_ids(self, layer: int) -> list[int]:
        return [
            self._blob_names.index(value.name) for value in self._executor.net.nodes[layer].bottoms
        ]

    def _forward(self, start: int, end: int) -> float:
        """Run the layers from `start` to `end`, and return their loss."""
        if start > end:
            return 0.0
        self._enter(start, end)
        self._executor.forward(range(start, end + 1))
        return self._executor.loss()

    def _backward(self, start: int, end: int) -> None:
        if start < end:
            return
        self._enter(start, end)
        if not any(node.runs_backward for node in self._executor.net.nodes[end : start + 1]):
            logger.warning(
                "%s: no loss lies above these layers, so backward computes nothing. "
                "Add force_backward: true to the prototxt.",
                self._executor.net.place,
            )
        self._executor.backward(range(end, start + 1))

    def _batch(self, blobs: Mapping[str, ArrayLike]) -> Iterator[Arrays]:
        """Yield batches of the net's size. The last one is padded with zeros."""
        arrays = {name: np.asarray(array) for name, array in blobs.items()}
        counts = {name: len(array) for name, array in arrays.items()}
        if len(set(counts.values())) != 1:
            raise CupressoError(f"Expected inputs with one number of items, but got {counts}.")
        size = self.__batch_size
        for first in range(0, max(counts.values()), size):
            batch = {name: np.zeros((size, *a.shape[1:]), np.float32) for name, a in arrays.items()}
            for name, array in arrays.items():
                batch[name][: len(array) - first] = array[first : first + size]
            yield batch

    @property
    def __batch_size(self) -> int:
        return self.blobs[self.inputs[0]].shape[0] if self.inputs else self._blobs[0].shape[0]

    def __joined(self, batches: list[Arrays], names: list[str], given: Mapping[str, Any]) -> Arrays:
        """Join the batches and drop the padding. A scalar gives one value for each batch."""
        count, size = len(next(iter(given.values()))), self.__batch_size
        joined = {}
        for name in names:
            parts = [np.atleast_1d(batch[name]) for batch in batches]
            array = np.concatenate(parts) if parts else np.zeros(0, np.float32)
            joined[name] = array[:count] if len(array) == size * len(parts) else array
        return joined

    def _enter(self, *numbers: int) -> None:
        if not all(0 <= number < len(self._executor.layers) for number in numbers):
            raise CupressoError(f"The net has {len(self._executor.layers)} layers, not {numbers}.")
        self._executor.net.context.session.move_to(current_backend())

    def __number(self, layer: str | None, default: int) -> int:
        if layer is not None and layer not in self._layer_names:
            raise ValueError(
                f'There is no layer "{layer}".{did_you_mean(layer, self._layer_names)}'
            )
        return default if layer is None else self._layer_names.index(layer)

    def __names(self, usual: Sequence[str], extra: Iterable[str] | None) -> list[str]:
        return list(dict.fromkeys([*usual, *(extra or ())]))

    def __set(self, field: str, arrays: Mapping[str, ArrayLike], names: Sequence[str]) -> None:
        if arrays and set(arrays) != set(names):
            raise CupressoError(f"Give the {field} of all of {names} or none, not of {[*arrays]}.")
        for name, given in arrays.items():
            array, shape = np.asarray(given), self.blobs[name].shape
            if array.shape[:1] != shape[:1] or not _broadcasts(array.shape, shape):
                raise CupressoError(
                    f'The blob "{name}" has shape {shape}, but the array has {array.shape}. '
                    f'Call net.blobs["{name}"].reshape{array.shape} first.'
                )
            getattr(self.blobs[name], field)[...] = array


def _broadcasts(given: Sequence[int], shape: Sequence[int]) -> bool:
    pairs = zip(reversed(given), [*reversed(shape), *[1] * len(given)], strict=False)
    return all(size in (1, wanted) for size, wanted in pairs)


def _copies(arrays: Arrays) -> Arrays:
    return {name: array.copy() for name, array in arrays.items()}

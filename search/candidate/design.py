"""A model's layers, and the nets and the solver that are built from them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ...errors import CupressoError
from ...protos import caffe_pb2 as pb
from ...protos.prototxt import parse_net
from ..data.dataset import Examples
from ..data.series import Layout
from ..data.targets import LabelEncoder
from .amplitude import faint_amplitudes
from .net_builder import NetBuilder

Architecture = Callable[[NetBuilder, str], str]
"""A function that adds the layers from the standardised series to one score for each output."""


@dataclass(frozen=True)
class TrainingConfig:
    learning_rate: float
    regularization_rate: float
    batch_size: int = 32
    class_weights: tuple[float, ...] = ()
    decay_steps: int = 0  # The rate warms up and falls to 0 over these steps. 0 keeps it constant.


@dataclass(frozen=True)
class Design:
    """A model's layers, which lead from "data" (and "mask", if any) to "output".

    In classification, "output" is the softmax of "scores". In regression, errors are divided by
    `spreads`, the standard deviation of each target. Pickled models store the field names.
    """

    layers: Sequence[pb.LayerParameter]
    layout: Layout
    coding: LabelEncoder
    spreads: tuple[float, ...] = ()

    @staticmethod
    def of(
        architecture: Architecture, layout: Layout, encoder: LabelEncoder, train: Examples
    ) -> "Design":
        """Build the layers, standardising inputs and targets by the moments of `train`."""
        net, (mean, std) = NetBuilder(layout, encoder.outputs, encoder.task), train.series.moments()
        x = net.fixed("Scale", net.fixed("Bias", "data", [-mean]), [1 / std], name="scaled")
        net.faint = faint_amplitudes(train.series)
        scores = architecture(net, net.masked(x))
        if encoder.labels:
            if scores != "scores":
                net.layers[-1].top[0] = "scores"
            net.add("Softmax", "scores", name="output")
            return Design(net.layers, layout, encoder)
        mean, std = train.targets.mean(0, np.float64), train.targets.std(0, np.float64)
        std = np.where(std > 0, std, 1)
        net.fixed("Scale", scores, [std, mean], name="output", scale_param={"bias_term": True})
        return Design(net.layers, layout, encoder, tuple(std.tolist()))

    @property
    def inputs(self) -> list[str]:
        return ["data", "mask"] if self.layout.is_masked else ["data"]

    def input_layer(
        self, batch: int, is_labelled: bool = False, is_weighted: bool = False
    ) -> pb.LayerParameter:
        steps, channels = self.layout.steps, self.layout.channels
        shapes = {"data": [batch, channels, steps], "mask": [batch, 1, steps]}
        shapes["label"] = [batch] if self.coding.labels else [batch, self.coding.outputs]
        tops = [*self.inputs, "label"] if is_labelled else self.inputs
        if is_weighted:
            shapes["sample_weight"], tops = [batch], [*tops, "sample_weight"]
        settings = pb.InputParameter(shape=[pb.BlobShape(dim=shapes[top]) for top in tops])
        return pb.LayerParameter(name="input", type="Input", top=tops, input_param=settings)

    def predicting_net(self, batch: int) -> pb.NetParameter:
        return pb.NetParameter(layer=[self.input_layer(batch), *self.layers])

    def training_net(self, source: pb.LayerParameter, config: TrainingConfig) -> pb.NetParameter:
        net = NetBuilder(self.layout, self.coding.outputs, self.coding.task)
        fitted = "scores" if self.coding.labels else "output"
        if "sample_weight" in source.top:
            fitted = _with_weighted_gradient(net, fitted)
        if self.coding.labels:
            weights = {"class_weight": config.class_weights}
            net.add("SoftmaxWithLoss", fitted, "label", name="loss", loss_param=weights)
        else:
            units = [1 / np.array(self.spreads)]
            pair = [net.fixed("Scale", x, units, name=f"unit_{x}") for x in (fitted, "label")]
            net.add("EuclideanLoss", *pair, name="loss", loss_weight=[2 / self.coding.outputs])
            net.add("Power", "output", name="prediction")  # so that it is an output of the net
        return pb.NetParameter(layer=[source, *self.layers, *net.layers])

    def measuring_net(self, batch: int) -> pb.NetParameter | None:
        """Return a net whose passes accumulate BatchNorm's statistics, or None if it has none."""
        net = self.predicting_net(batch)
        places = [n for n, layer in enumerate(net.layer) if layer.type == "BatchNorm"]
        for place in places:
            settings = net.layer[place].batch_norm_param
            settings.use_global_stats, settings.moving_average_fraction = False, 1
        del net.layer[max(places, default=0) + 1 :]
        return net if places else None


def _with_weighted_gradient(net: NetBuilder, x: str) -> str:
    """Add layers that keep x, but multiply the gradient of each series by its sample weight.

    They compute c + weight * (x - c), where c is a copy of x that passes no gradient.
    """
    copy = net.add("Power", x, name="weighting_copy", propagate_down=[False])
    zero = net.add("Eltwise", x, copy, name="weighting_zero", eltwise_param={"coeff": [1, -1]})
    scaled = net.add("Scale", zero, "sample_weight", name="weighting", scale_param={"axis": 0})
    return net.add("Eltwise", copy, scaled, name="weighted")


def solver_for(config: TrainingConfig, **fields: Any) -> pb.SolverParameter:
    """Configure Adam as in Keras, whose penalty r * w^2 equals a weight decay of 2 r."""
    solver = pb.SolverParameter(type="Adam", momentum=0.9, momentum2=0.999, delta=1e-7, **fields)
    solver.base_lr, solver.weight_decay = config.learning_rate, 2 * config.regularization_rate
    solver.lr_policy = "cosine" if config.decay_steps else "fixed"
    if config.decay_steps:
        solver.max_iter, solver.warmup_iter = config.decay_steps, config.decay_steps // 20
    return solver


def written_architecture(given: str | pb.NetParameter) -> Architecture:
    """Wrap a user's own layers, which read "series" and end in "scores"."""
    layers = parse_net(given, "layers").message.layer if isinstance(given, str) else given.layer
    if not any("scores" in layer.top for layer in layers):
        raise CupressoError('The layers must read the blob "series", and end in the top "scores".')
    return partial(_add_written_layers, list(layers))


def _add_written_layers(layers: Sequence[pb.LayerParameter], net: NetBuilder, x: str) -> str:
    net.layers[-1].top[0] = "series"
    for layer in net.layers:  # so that no name of ours clashes with one of the user's
        layer.name = f"input_{layer.name}"
        for blobs in (layer.bottom, layer.top):
            blobs[:] = [b if b in ("data", "mask", "series") else f"input_{b}" for b in blobs]
    net.layers += layers
    return "scores"

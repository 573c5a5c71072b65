"""A solver's training step in PyTorch, written as a careful PyTorch user would write it."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn
from torch_maxout import fastest_maxout

from cupresso.backends.reference import ReferenceBackend
from cupresso.engine.graph import Node
from cupresso.engine.net import Net
from cupresso.engine.solver_nets import build_train_net
from cupresso.formats.blobs import read_mean
from cupresso.formats.database import open_database
from cupresso.formats.datum import decode_batch
from cupresso.layers.context import Run
from cupresso.layers.windows import per_axis
from cupresso.protos import caffe_pb2 as pb
from cupresso.protos.prototxt import Parsed

Step = Callable[[], Any]


class TorchTrainer:
    """For nets that are a chain from a Data layer to a SoftmaxWithLoss, from the same weights.

    The whole data set is held on the device as bytes, which is the cheapest way to load a batch.
    """

    def __init__(self, solver: Parsed[pb.SolverParameter], device: str, channels_last: bool):
        net = build_train_net(solver, Run(ReferenceBackend(), solver.message.random_seed))
        net.fill()
        self._format = torch.channels_last if channels_last else torch.contiguous_format
        modules = [_module(node, device, self._format) for node in net.nodes[1:-1]]
        self.model: Any = nn.Sequential(*modules).to(device)
        groups = _parameter_groups(net, modules, solver.message)
        self.model.to(memory_format=self._format)
        self._optimiser = torch.optim.SGD(groups, momentum=solver.message.momentum, fused=True)
        self._limits = [
            (parameter, spec.max_norm)
            for node, module in zip(net.nodes[1:], modules, strict=False)
            for spec, parameter in zip(node.layer.spec.param, module.parameters(), strict=False)
            if spec.max_norm
        ]
        self._read_data(net.layers[0].spec, device)

    def step(self) -> torch.Tensor:
        return self.train_on(*self.next_batch())

    def next_batch(self) -> tuple[torch.Tensor, torch.Tensor]:
        if self._start + self._batch > len(self._labels):
            self._start = 0
        if self._shuffles and self._start == 0:
            self._order = torch.randperm(len(self._labels), device=self._labels.device)
        chosen: Any = slice(self._start, self._start + self._batch)
        chosen = self._order[chosen] if self._shuffles else chosen
        self._start += self._batch
        return self._images[chosen], self._labels[chosen]

    def train_on(self, images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        x = images.float()
        if self._mean is not None:
            x -= self._mean
        if self._scale != 1:
            x *= self._scale
        self._optimiser.zero_grad()
        loss = nn.functional.cross_entropy(self.model(x), labels)
        loss.backward()  # type: ignore[no-untyped-call]
        self._optimiser.step()
        with torch.no_grad():
            for weights, limit in self._limits:  # several times quicker than renorm_
                norms = torch.linalg.vector_norm(weights, 2, [*range(1, weights.ndim)], True)
                weights *= (limit / norms).clamp_(max=1)
        return loss.detach()

    def _read_data(self, spec: pb.LayerParameter, device: str) -> None:
        database = open_database(spec.data_param.source, None)
        count, self._shuffles = (
            spec.data_param.num_records or len(database),
            spec.data_param.shuffle,
        )
        images, labels = decode_batch(database.read(None, count)[0])
        self._images = torch.from_numpy(np.asarray(images)).to(device, memory_format=self._format)
        self._labels = torch.from_numpy(labels).long().to(device)
        self._batch, self._start = spec.data_param.batch_size, 0
        self._scale, self._mean = spec.transform_param.scale, None
        if spec.transform_param.mean_file:
            mean = torch.from_numpy(read_mean(spec.transform_param.mean_file)[None])
            self._mean = mean.to(device, memory_format=self._format)


class _Bias(nn.Module):
    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.empty(1, *shape))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x.add_(self.bias)


class _Times(nn.Module):
    def __init__(self, factor: float) -> None:
        super().__init__()
        self._factor = factor

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x.mul_(self._factor)


def _module(node: Node, device: str, layout: torch.memory_format) -> nn.Module:
    layer, shape = node.layer, node.bottoms[0].shape
    match layer.spec.type:
        case "Convolution":
            param = layer.spec.convolution_param
            window = _window(node, "convolution_param")
            return nn.Conv2d(shape[1], param.num_output, *window, 1, param.group, param.bias_term)
        case "Pooling" if layer.spec.pooling_param.pool == pb.PoolingParameter.MAX:
            return nn.MaxPool2d(*_window(node, "pooling_param"), ceil_mode=True)
        case "Pooling":
            return nn.AvgPool2d(*_window(node, "pooling_param"), ceil_mode=True)
        case "InnerProduct":
            return nn.Sequential(nn.Flatten(), nn.Linear(*layer.blobs[0].shape[::-1]))
        case "ReLU":
            return nn.ReLU(inplace=True)
        case "Dropout":
            return nn.Dropout(layer.spec.dropout_param.dropout_ratio)
        case "Bias" if layer.blobs[0].shape == shape[1:]:
            return _Bias(shape[1:])
        case "Power" if layer.spec.power_param.power == 1 and not layer.spec.power_param.shift:
            return _Times(layer.spec.power_param.scale)
        case "Maxout":
            x = torch.randn(shape, device=device)
            x = x.contiguous(memory_format=layout) if x.ndim == 4 else x
            return fastest_maxout(x, shape[1] // node.tops[0].shape[1])
    raise ValueError(f"the PyTorch peer has no {layer.spec.type} layer")


def _window(node: Node, block: str) -> tuple[Any, Any, Any]:
    return (
        per_axis(node.layer, block, "kernel_size", 2, None),
        per_axis(node.layer, block, "stride", 2, 1),
        per_axis(node.layer, block, "pad", 2, 0),
    )


def _parameter_groups(net: Net, modules: list[nn.Module], solver: pb.SolverParameter) -> list[Any]:
    """Copies the weights. Parameters with equal multipliers share a group, and so a fused call."""
    groups: dict[tuple[float, float], list[nn.Parameter]] = {}
    parameters = [parameter for module in modules for parameter in module.parameters()]
    for blob, parameter in zip(net.parameters, parameters, strict=True):
        parameter.data.copy_(torch.from_numpy(net.backend.read(blob.data)))
        groups.setdefault((blob.lr_mult, blob.decay_mult), []).append(parameter)
    return [
        {"params": members, "lr": solver.base_lr * lr, "weight_decay": solver.weight_decay * decay}
        for (lr, decay), members in groups.items()
    ]

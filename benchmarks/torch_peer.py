"""A solver's training step in PyTorch, written as a careful PyTorch user would write it."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn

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
        modules = [_module(node) for node in net.nodes[1:-1]]
        self.model: Any = nn.Sequential(*modules).to(device)
        groups = _parameter_groups(net, modules, solver.message)
        self.model.to(memory_format=self._format)
        self._optimiser = torch.optim.SGD(groups, momentum=solver.message.momentum, fused=True)
        self._read_data(net.layers[0].spec, device)

    def step(self) -> torch.Tensor:
        return self.train_on(*self.next_batch())

    def next_batch(self) -> tuple[torch.Tensor, torch.Tensor]:
        if self._start + self._batch > len(self._labels):
            self._start = 0
        chosen = slice(self._start, self._start + self._batch)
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
        return loss.detach()

    def _read_data(self, spec: pb.LayerParameter, device: str) -> None:
        database = open_database(spec.data_param.source, None)
        images, labels = decode_batch(database.read(None, len(database))[0])
        self._images = torch.from_numpy(np.asarray(images)).to(device, memory_format=self._format)
        self._labels = torch.from_numpy(labels).long().to(device)
        self._batch, self._start = spec.data_param.batch_size, 0
        self._scale, self._mean = spec.transform_param.scale, None
        if spec.transform_param.mean_file:
            mean = torch.from_numpy(read_mean(spec.transform_param.mean_file)[None])
            self._mean = mean.to(device, memory_format=self._format)


def _module(node: Node) -> nn.Module:
    layer, shape = node.layer, node.bottoms[0].shape
    match layer.spec.type:
        case "Convolution":
            param = layer.spec.convolution_param
            window = _window(node, "convolution_param")
            return nn.Conv2d(shape[1], param.num_output, *window, groups=param.group)
        case "Pooling" if layer.spec.pooling_param.pool == pb.PoolingParameter.MAX:
            return nn.MaxPool2d(*_window(node, "pooling_param"), ceil_mode=True)
        case "Pooling":
            return nn.AvgPool2d(*_window(node, "pooling_param"), ceil_mode=True)
        case "InnerProduct":
            return nn.Sequential(nn.Flatten(), nn.Linear(*layer.blobs[0].shape[::-1]))
        case "ReLU":
            return nn.ReLU(inplace=True)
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

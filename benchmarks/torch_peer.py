"""A solver's training step in PyTorch, written as a careful PyTorch user would write it."""

from contextlib import closing, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch_model import Model

from cupresso.backends.reference import ReferenceBackend
from cupresso.engine.solver.nets import build_train_net
from cupresso.formats.databases.database import open_database
from cupresso.formats.databases.datum import decode_batch
from cupresso.formats.models.blobs import read_mean
from cupresso.layers.core.context import Session
from cupresso.protos import caffe_pb2 as pb
from cupresso.protos.prototxt import Parsed

_CHUNK = 64  # records


class TorchTrainer:
    """Trains a net that leads from a Data layer to a SoftmaxWithLoss, from our first weights.

    The whole data set is held on the device as it is stored, which is the cheapest way to load a
    batch.
    """

    def __init__(
        self,
        solver: Parsed[pb.SolverParameter],
        device: str,
        channels_last: bool,
        compiled: bool = False,
        bf16: bool = False,
    ) -> None:
        net = build_train_net(solver, Session(ReferenceBackend(), solver.message.random_seed))
        self._format = torch.channels_last if channels_last else torch.contiguous_format
        self._precision = partial(torch.autocast, device, torch.bfloat16) if bf16 else nullcontext
        model = Model(net, device, self._format, tunes=not compiled)
        self.model: Any = model.module
        self._inputs = model.inputs
        if compiled:  # With `fullgraph`, it cannot fall back to running eagerly unnoticed.
            has_lstm = any(layer.spec.type == "LSTM" for layer in net.layers)
            self.model = torch.compile(self.model, fullgraph=not has_lstm, dynamic=False)
        groups = _parameter_groups(model, solver.message)
        self._optimiser = torch.optim.SGD(groups, momentum=solver.message.momentum, fused=True)
        self._limits = [
            (model.learned[blob], spec.max_norm)
            for layer in net.layers
            for spec, blob in zip(layer.spec.param, layer.blobs, strict=False)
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
        x = images.to(torch.get_default_dtype(), copy=True)
        if self._mean is not None:
            x -= self._mean
        if self._scale != 1:
            x *= self._scale
        with self._precision():
            loss = self.model(*(x, labels)[: self._inputs])
        loss.backward()
        self._optimiser.step()
        self._optimiser.zero_grad()  # now, so that an idle trainer holds no gradients
        with torch.no_grad():
            for weights, limit in self._limits:  # several times quicker than renorm_
                norms = torch.linalg.vector_norm(weights, 2, [*range(1, weights.ndim)], True)
                weights *= (limit / norms).clamp_(max=1)
        return loss.detach()

    def momenta(self) -> list[torch.Tensor]:
        learned = (x for x in self.model.parameters() if x.requires_grad)
        return [self._optimiser.state[x]["momentum_buffer"] for x in learned]

    def _read_data(self, spec: pb.LayerParameter, device: str) -> None:
        images, labels = _read_records(spec.data_param, self._format)
        self._images, self._labels = images.to(device), labels.to(device)
        self._shuffles = spec.data_param.shuffle
        self._batch, self._start = spec.data_param.batch_size, 0
        self._scale, self._mean = spec.transform_param.scale, None
        if values := list(spec.transform_param.mean_value):
            self._mean = torch.tensor(values, device=device)[:, None, None]
        if spec.transform_param.mean_file:
            mean = torch.from_numpy(read_mean(spec.transform_param.mean_file)[None])
            self._mean = mean.to(device, memory_format=self._format)


def _read_records(
    spec: pb.DataParameter, layout: torch.memory_format
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the images and labels. They are decoded in chunks, which takes little more memory."""
    with closing(open_database(spec.source, None)) as database:
        count, key = spec.num_records or len(database), None
        first = torch.from_numpy(np.array(decode_batch(database.read(None, 1)[0])[0][0]))
        images = torch.empty((count, *first.shape), dtype=first.dtype, memory_format=layout)
        labels = torch.empty(count, dtype=torch.long)
        for chunks in zip(images.split(_CHUNK), labels.split(_CHUNK), strict=True):
            records, key = database.read(key, len(chunks[0]))
            for chunk, values in zip(chunks, decode_batch(records), strict=True):
                chunk.copy_(torch.from_numpy(np.array(values)))
    return images, labels


def _parameter_groups(model: Model, solver: pb.SolverParameter) -> list[Any]:
    """Parameters with equal multipliers share a group, and so a fused call."""
    groups: dict[tuple[float, float], list[nn.Parameter]] = {}
    for blob, parameter in model.learned.items():
        groups.setdefault((blob.lr_mult, blob.decay_mult), []).append(parameter)
    return [
        {"params": members, "lr": solver.base_lr * lr, "weight_decay": solver.weight_decay * decay}
        for (lr, decay), members in groups.items()
    ]

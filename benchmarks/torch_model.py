"""A net as a PyTorch module of PyTorch's own layers, with the same first weights."""

from collections.abc import Callable
from functools import partial
from operator import getitem
from typing import Any

import numpy as np
import torch
from torch import fx, nn
from torch_choices import fastest, lrns, maxouts

from cupresso.engine.net.graph import Node
from cupresso.engine.net.net import Net
from cupresso.layers.core.blob import Blob
from cupresso.layers.vision.window_settings import per_axis
from cupresso.protos import caffe_pb2 as pb


class Model:
    """The net from its Data layer's tops to its loss. A Scale or Bias joins its BatchNorm.

    `module` has straight-line code of its own, as a hand-written one would. A loop over the layers
    would make `torch.compile` give up on all nets once it has met an LSTM in one.
    """

    def __init__(self, net: Net, device: str, layout: torch.memory_format, tunes: bool) -> None:
        """With `tunes`, it times the ways to write some layers."""
        graph, parts = fx.Graph(), {}
        values = dict(zip(net.nodes[0].tops, map(graph.placeholder, ("x", "y")), strict=False))
        self.inputs = len(values)  # the batch, and the labels if the Data layer has them
        for node in net.nodes[1:]:
            name, step = f"layer{node.number}", _step(node, device, layout, tunes)
            parts[name] = step if isinstance(step, nn.Module) else _Function(step)
            if node.layer.spec.type == "Bias" and not isinstance(step, _Bias):
                _fix_gain(parts[f"layer{node.bottoms[0].writer}"])
            result = graph.call_module(name, tuple(values[bottom] for bottom in node.bottoms))
            for n, top in enumerate(node.tops):
                values[top] = graph.call_function(getitem, (result, n)) if node.tops[1:] else result
        graph.output(result)
        self.module = fx.GraphModule(nn.ModuleDict(parts), graph).to(device)
        owned = list(self.module.parameters())
        for parameter in owned:
            parameter.data = _laid_out(parameter.data, layout)

        pairs = [(layer, blob) for layer in net.layers for blob in layer.blobs]
        blobs = [(x.spec.type, blob) for x, blob in pairs if x.spec.type != "BatchNorm"]
        self.learned: dict[Blob, nn.Parameter] = {}
        net.fill()
        for (kind, blob), parameter in zip(blobs, owned, strict=True):
            values = net.backend.read(blob.data)
            if kind == "LSTM":  # PyTorch has the output gate last.
                values = np.concatenate([np.split(values, 4)[n] for n in (0, 1, 3, 2)])
            parameter.data.copy_(torch.from_numpy(values).reshape(parameter.shape))
            blob.data.buffer.memory = None
            self.learned[blob] = parameter.requires_grad_(bool(blob.lr_mult))


def _fix_gain(norm: nn.Module) -> None:
    """Leave a BatchNorm its learned bias, but make its gain a constant."""
    gain = norm.get_parameter("weight").detach()
    del norm.weight
    norm.register_buffer("weight", gain)


class _Function(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self._function = function

    def forward(self, *bottoms: torch.Tensor) -> Any:
        return self._function(*bottoms)


class _Bias(nn.Module):
    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.empty(1, *shape))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x.add_(self.bias)


class _Lstm(nn.Module):
    """An LSTM whose sequences start with each batch. PyTorch's second bias stays 0."""

    def __init__(self, inputs: int, units: int) -> None:
        super().__init__()
        shapes = (4 * units, inputs), (4 * units,), (4 * units, units)
        self.weights = nn.ParameterList(map(torch.empty, shapes))

    @torch.compiler.disable  # as for nn.LSTM, which torch.compile leaves to oneDNN
    def forward(self, x: torch.Tensor, _: torch.Tensor) -> torch.Tensor:
        input_weights, bias, hidden_weights = self.weights
        start = x.new_zeros(1, x.shape[1], hidden_weights.shape[1])
        weights = [input_weights, hidden_weights, bias, torch.zeros_like(bias)]
        options = True, 1, 0.0, True, False, False  # as nn.LSTM calls it, for one layer in training
        return torch.lstm(x.flatten(2).contiguous(), (start, start), weights, *options)[0]


class _Embed(nn.Embedding):
    def forward(self, indices: torch.Tensor) -> torch.Tensor:
        return super().forward(indices.long())


def _step(node: Node, device: str, layout: torch.memory_format, tunes: bool) -> Callable[..., Any]:
    layer, spec = node.layer, node.layer.spec
    shape = node.bottoms[0].shape if node.bottoms else ()

    rank = len(shape) - 2
    is_max = spec.pooling_param.pool == pb.PoolingParameter.MAX
    rounds_up = spec.pooling_param.round_mode == pb.PoolingParameter.CEIL

    def example() -> torch.Tensor:
        return _laid_out(torch.randn(shape, device=device), layout)

    def chosen(ways: list[nn.Module]) -> nn.Module:
        return fastest(ways, example()) if tunes else ways[0]

    def of_rank(name: str) -> Any:
        return getattr(nn, f"{name}{rank}d")

    match spec.type:
        case "Convolution" | "Deconvolution":
            param, block = spec.convolution_param, "convolution_param"
            kind = of_rank("Conv" if spec.type == "Convolution" else "ConvTranspose")
            dilation = per_axis(layer, block, "dilation", rank, 1)
            others = {"dilation": dilation, "groups": param.group, "bias": param.bias_term}
            return kind(shape[1], param.num_output, *_window(node, block), **others)
        case "Pooling" if spec.pooling_param.global_pooling:
            return of_rank("MaxPool")(shape[2:]) if is_max else of_rank("AdaptiveAvgPool")(1)
        case "Pooling" if is_max:
            return of_rank("MaxPool")(*_window(node, "pooling_param"), ceil_mode=rounds_up)
        case "Pooling":
            return of_rank("AvgPool")(*_window(node, "pooling_param"), ceil_mode=rounds_up)
        case "InnerProduct":
            outputs, inputs = layer.blobs[0].shape
            return nn.Sequential(nn.Flatten(), nn.Linear(inputs, outputs, len(layer.blobs) > 1))
        case "GELU":
            return nn.GELU()
        case "ReLU":
            return nn.ReLU(inplace=True)
        case "Dropout":
            return nn.Dropout(spec.dropout_param.dropout_ratio)
        case "BatchNorm":
            return of_rank("BatchNorm")(shape[1], spec.batch_norm_param.eps)
        case "Scale" if spec.scale_param.bias_term:
            return lambda x: x
        case "Bias" if layer.blobs[0].shape == shape[1:2]:
            return lambda x: x
        case "Bias" if layer.blobs[0].shape == shape[1:]:
            return _Bias(shape[1:])
        case "Power" if spec.power_param.power == 1 and not spec.power_param.shift:
            factor = spec.power_param.scale
            return lambda x: x.mul_(factor)
        case "Threshold":
            threshold = spec.threshold_param.threshold
            return lambda x: (x > threshold).to(x.dtype)
        case "Maxout":
            return chosen(maxouts(shape[1] // node.tops[0].shape[1]))
        case "LRN":
            return chosen(lrns(example(), spec.lrn_param))
        case "LSTM":
            return _Lstm(*(blob.shape[1] for blob in layer.blobs[::2]))
        case "Embed" if not spec.embed_param.bias_term:
            return _Embed(*layer.blobs[0].shape)
        case "SoftmaxWithLoss":
            smoothing = spec.loss_param.label_smoothing
            loss = partial(nn.functional.cross_entropy, label_smoothing=smoothing)
            return lambda scores, labels: loss(scores, labels.long())
        case "Split":
            count = len(node.tops)
            return lambda x: [x] * count
        case "Eltwise" if not spec.HasField("eltwise_param"):
            return lambda skip, x: x.add_(skip)
        case "Concat":
            axis = spec.concat_param.axis
            return lambda *pieces: torch.cat(pieces, axis)
        case "Slice":
            sections = list(spec.slice_param.slice_point) or len(node.tops)
            axis = spec.slice_param.axis
            return lambda x: x.tensor_split(sections, axis)
        case "Permute":
            order = list(spec.permute_param.order)
            return lambda x: x.permute(order)
        case "Reshape":
            sizes = node.tops[0].shape
            if len(sizes) == 5:
                return lambda x: _laid_out(x.reshape(sizes), layout)
            return lambda x: x.reshape(sizes)
        case "DummyData":
            value = spec.dummy_data_param.data_filler[0].value
            constant = torch.full(node.tops[0].shape, value, device=device)
            return lambda: constant
    raise ValueError(f"the PyTorch peer has no {spec.type} layer")


def _laid_out(x: torch.Tensor, layout: torch.memory_format) -> torch.Tensor:
    if x.ndim == 5 and layout == torch.channels_last:
        return x.to(memory_format=torch.channels_last_3d)
    return x.to(memory_format=layout) if x.ndim == 4 else x


def _window(node: Node, block: str) -> tuple[Any, Any, Any]:
    rank = len(node.bottoms[0].shape) - 2
    return (
        per_axis(node.layer, block, "kernel_size", rank, None),
        per_axis(node.layer, block, "stride", rank, 1),
        per_axis(node.layer, block, "pad", rank, 0),
    )

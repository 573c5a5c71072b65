"""Converters of the layers of the forks for text recognition."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...layers.forks.ocr.dense_block import EPSILON
from .graph import BOOL, END, Graph, Inconvertible, LayerContext, converts
from .recurrence import scan


@converts("ContinuationIndicator")
def _continuation_indicator(g: Graph, ctx: LayerContext) -> str:
    steps, streams = ctx.top_shapes[0]
    return g.add("Expand", (np.arange(steps) > 0).astype(np.float32)[:, None], [steps, streams])


@converts("Reverse")
def _reverse(g: Graph, ctx: LayerContext) -> str:
    return g.add("Slice", ctx.x, [-1], [-END], [ctx.spec.reverse_param.axis], [-1])


@converts("ReverseTime")
def _reverse_time(g: Graph, ctx: LayerContext) -> str:
    lengths = g.to_int(g.reshape(ctx.bottoms[1], [-1]))
    # OpenCV has no ReverseSequence.
    mirrored = g.add("Max", g.add("Sub", g.add("Sub", lengths, 1), _step_numbers(g, ctx.x)), 0)
    steps = g.add("Expand", g.widened(mirrored, 0, 2, ctx.rank - 2), g.sizes(ctx.x))
    y = g.add("GatherElements", ctx.x, steps, axis=0)
    is_inside = g.widened(g.add("Less", _step_numbers(g, ctx.x), lengths), 0, 2, ctx.rank - 2)
    remaining = ctx.x if ctx.spec.reverse_time_param.copy_remaining else 0.0
    return g.add("Where", is_inside, y, remaining)


@converts("Lstm")
def _lstm(g: Graph, ctx: LayerContext) -> str:
    """Each run starts from a state of zeros."""
    param, (input_weights, hidden_weights, bias) = ctx.spec.lstm_param, ctx.weights
    steps_and_streams = [-1, param.batch_size or 1] if ctx.layer.is_flat else [0, 0]
    x = g.reshape(ctx.x, steps_and_streams, [input_weights.shape[1]])
    if ctx.bottoms[1:]:
        flags = g.add("Cast", g.reshape(ctx.bottoms[1], g.sizes(x, 0, 2)), to=BOOL)
        given = g.add("Add", g.add("MatMul", x, input_weights.T), bias)
        zeros = g.filled(g.join(g.sizes(x, 1, 2), [param.num_output]), 0)
        *_, y = scan(g, given, g.real(flags), [zeros, zeros], hidden_weights)
    else:
        biases = np.hstack([_onnx_gates(bias), np.zeros_like(bias)[None]])
        weights = _onnx_gates(input_weights), _onnx_gates(hidden_weights), biases
        y = g.add("Squeeze", g.add("LSTM", x, *weights, hidden_size=param.num_output), [1])
    return g.reshape(y, [-1, param.num_output]) if ctx.layer.is_flat else y


def _onnx_gates(weights: NDArray[Any]) -> NDArray[Any]:
    """Put the gates in ONNX's order, and add its first axis for the direction."""
    i, f, o, candidate = np.split(weights, 4)
    return np.concatenate([i, o, f, candidate])[None]


@converts("DenseBlock")
def _dense_block(g: Graph, ctx: LayerContext) -> str:
    if ctx.layer.is_training:
        raise Inconvertible("the batch's statistics")
    values, features = dict(zip(ctx.layer.blobs, ctx.weights, strict=True)), ctx.x
    divisor = ctx.weights[-1].item() or 1
    for units in ctx.layer.transitions:
        y = features
        for unit in units:
            scale, bias, mean, variance = (values[blob].ravel() for blob in unit[1:])
            statistics = mean / divisor, variance / divisor
            y = g.add("BatchNormalization", y, scale, bias, *statistics, epsilon=EPSILON)
            filters = values[unit.filters][:, :, ::-1, ::-1].copy()
            y = g.add("Conv", g.add("Relu", y), filters, pads=[filters.shape[2] // 2] * 4)
        features = g.join(features, y, axis=1)
    return features


@converts("CTCGreedyDecoder")
def _greedy_decoder(g: Graph, ctx: LayerContext) -> Sequence[str]:
    has_indicators = ctx.layer.has_indicators
    if len(ctx.bottoms) > (2 if has_indicators else 1):
        raise Inconvertible("its comparison with labels")
    scores = g.reshape(ctx.x, [0, 0, -1])
    best = g.add("ArgMax", scores, axis=2, keepdims=0)
    is_inside = _before_next_sequence(g, ctx.bottoms[1]) if has_indicators else None
    is_dropped = g.add("Equal", best, ctx.layer.blank(ctx.shapes[0][2]))
    if ctx.spec.ctc_decoder_param.ctc_merge_repeated:
        previous = g.add("Pad", g.cut(best, 0, 0, -1), [1, 0, 0, 0], -1)
        is_dropped = g.add("Or", is_dropped, g.add("Equal", best, previous))
    if is_inside:
        is_dropped = g.add("Or", is_dropped, g.add("Not", is_inside))
    # TopK keeps equal values in their order, so it moves the kept steps to the front.
    _, order = g.add_many(2, "TopK", g.real(is_dropped), g.sizes(best, 0, 1), axis=0, largest=0)
    classes = g.add("Where", is_dropped, -1.0, g.real(best))
    packed = g.add("GatherElements", classes, order, axis=0)
    if not is_inside:
        return [g.widened(g.add("Transpose", packed), 0, 2, 2)]
    tops = [g.widened(packed, 0, 2, 2)]
    if ctx.top_shapes[1:]:
        peaks = g.add("GatherElements", scores, g.widened(best, 0, 2, 1), axis=2)
        counted = g.add("Where", is_inside, g.reshape(peaks, [0, 0]), 0.0)
        tops.append(g.reshape(g.add("Neg", g.add("ReduceSum", counted, [0])), [-1, 1, 1, 1]))
    return tops


def _before_next_sequence(g: Graph, indicators: str) -> str:
    """Tell whether each step comes before the first indicator of 0 after the first step."""
    columns = g.reshape(indicators, [0, 0])
    is_later = g.add("Greater", _step_numbers(g, columns), 0)
    is_start = g.add("And", g.add("Less", columns, 0.5), is_later)
    return g.add("Equal", g.add("CumSum", g.to_int(is_start), 0), 0)


def _step_numbers(g: Graph, x: str) -> str:
    """Return the indices of the first axis, as a column."""
    return g.widened(g.add("Range", 0, g.add("Squeeze", g.sizes(x, 0, 1)), 1), 0, 1, 1)

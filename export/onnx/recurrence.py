"""Converters of recurrent layers. ONNX's own have no `cont`, so these are a Scan."""

from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from .graph import Graph, LayerContext, converts


@converts("LSTM", "RNN")
def _recurrent(g: Graph, ctx: LayerContext) -> Sequence[str]:
    """Without `expose_hidden`, each run starts from a state of zeros."""
    param, count = ctx.spec.recurrent_param, len(ctx.layer.state_names)
    x, cont, *rest = ctx.bottoms
    if param.expose_hidden:
        initial = [g.add("Squeeze", rest.pop(), [0]) for _ in range(count)][::-1]
    else:
        initial = [g.filled(g.join(g.sizes(x, 1, 2), [param.num_output]), 0)] * count
    weights, bias, *others = ctx.weights
    input_projection = g.add("Add", g.add("MatMul", g.reshape(x, [0, 0, -1]), weights.T), bias)
    if rest:
        input_projection = g.add(
            "Add", input_projection, g.add("MatMul", g.add("Flatten", rest[0]), others.pop(0).T)
        )
    *final, y = scan(g, input_projection, cont, initial, others[0])
    if others[1:]:
        y = g.add("Tanh", g.add("Add", g.add("MatMul", y, others[1].T), others[2]))
    return [y, *(g.add("Unsqueeze", each, [0]) for each in final if param.expose_hidden)]


def scan(
    g: Graph, given: str, cont: str, initial: Sequence[str], hidden_weights: NDArray[Any]
) -> list[str]:
    """Return the final state and then every h. Two states make an LSTM, and one an RNN."""
    count = len(initial)
    body = g.body(count + 2)
    *state, now, goes_on = body.inputs
    recalled = body.add("MatMul", body.add("Mul", state[0], goes_on), hidden_weights.T)
    now = body.add("Add", now, recalled)
    state = [body.add("Tanh", now)] if count == 1 else _cell(body, state[1], now, goes_on)[::-1]
    body.outputs = [*state, body.add("Identity", state[0])]
    operands = *initial, given, g.add("Unsqueeze", cont, [2])
    return g.add_many(count + 1, "Scan", *operands, body=body, num_scan_inputs=2)


@converts("LSTMUnit")
def _lstm_unit(g: Graph, ctx: LayerContext) -> Sequence[str]:
    c, gates, cont = ctx.bottoms
    return _cell(g, c, gates, g.add("Unsqueeze", cont, [2]))


def _cell(g: Graph, c: str, gates: str, cont: str) -> list[str]:
    """Return an LSTM cell's new c and h."""
    *opened, candidate = g.add_many(4, "Split", gates, axis=-1)
    i, f, o = (g.add("Sigmoid", gate) for gate in opened)
    kept = g.add("Mul", g.add("Mul", f, cont), c)
    c = g.add("Add", kept, g.add("Mul", i, g.add("Tanh", candidate)))
    return [c, g.add("Mul", o, g.add("Tanh", c))]

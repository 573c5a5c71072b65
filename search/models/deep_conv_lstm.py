from collections.abc import Sequence
from typing import Any, ClassVar

from ..candidate.net_builder import GLOROT, UNPENALISED, NetBuilder
from .family import Family, Hyperparameters, Span

_ALONG_TIME = {"kernel_size": [3, 1], "pad": [1, 0]}
_LSTM = {"weight_filler": GLOROT, "hidden_filler": {"type": "orthogonal"}, "forget_bias": 1}


class DeepConvLSTM(Family):
    """Convolutions applied to each channel separately, then LSTMs (Ordóñez and Roggen)."""

    model_name = "DeepConvLSTM"
    stem_filters = 4  # Its work grows with the channels.
    spans: ClassVar = {
        "conv_layers": Span("deepconvlstm_{}_conv_layers", (1, 10), (1, 3)),
        "conv_filters": Span("deepconvlstm_{}_conv_filters", (10, 100), (8, 24)),
        "lstm_layers": Span("deepconvlstm_{}_lstm_layers", (1, 5), (1, 2)),
        "lstm_dims": Span("deepconvlstm_{}_lstm_dims", (10, 100), (16, 48)),
    }

    def draw(self, draw: Any) -> Hyperparameters:
        return {
            "filters": [draw("conv_filters", n) for n in range(draw("conv_layers"))],
            "lstm_dims": [draw("lstm_dims", n) for n in range(draw("lstm_layers"))],
        }

    def add_layers(
        self, net: NetBuilder, x: str, filters: Sequence[int], lstm_dims: Sequence[int]
    ) -> str:
        cont, x = _continuation(net, x), _permute(net, x, 0, 2, 1)
        x = net.add("Reshape", x, reshape_param={"shape": {"dim": [1]}, "axis": 1, "num_axes": 0})
        for count in filters:
            x = net.convolve(x, count, 3, is_penalised=True, **_ALONG_TIME)
            x = net.rectify(net.normalise(x))
        x = _permute(net, x, 2, 0, 3, 1)
        for units in lstm_dims:
            settings = {"num_output": units, **_LSTM}
            x = net.add("LSTM", x, cont, param=[UNPENALISED] * 3, recurrent_param=settings)
        # Where lengths differ, the last step is mostly padding.
        if net.masks:
            x = net.average(_permute(net, x, 1, 2, 0))
        else:
            x = _permute(net, _split_at(net, x, net.steps - 1)[-1], 1, 2, 0)
        return net.dense(net.add("Dropout", x), net.outputs)


def _permute(net: NetBuilder, x: str, *order: int) -> str:
    return net.add("Permute", x, permute_param={"order": order})


def _continuation(net: NetBuilder, x: str) -> str:
    """Return the LSTM's `cont` input of (steps, batch): 0 at the first step, and 1 after it."""
    x = _permute(net, x, 2, 0, 1)
    x = net.add("Reduction", x, reduction_param={"axis": 2}, propagate_down=[False])
    parts = enumerate(_split_at(net, x, 1, keeps_both=True))
    filled = [net.add("Power", part, power_param={"scale": 0, "shift": n}) for n, part in parts]
    return net.add("Concat", *filled, concat_param={"axis": 0})


def _split_at(net: NetBuilder, x: str, step: int, keeps_both: bool = False) -> list[str]:
    """Slice `x`, whose first axis is time, before `step`. A single step stays whole."""
    if net.steps == 1:
        return [x]
    tops = [f"{x}_early", f"{x}_late"]
    net.add("Slice", x, top=tops, slice_param={"axis": 0, "slice_point": [step]})
    if not keeps_both:
        net.add("Silence", tops[0], top=[])
    return tops

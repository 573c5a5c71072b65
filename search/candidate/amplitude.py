"""An input stage for sets whose series differ in amplitude by orders of magnitude.

One standardisation for the whole set would leave its faint series all but constant.
"""

import numpy as np
from numpy.typing import NDArray

from ..data.series import Series
from .net_builder import NetBuilder

_MAX_VALUES, _MIN_SERIES = 1 << 20, 64  # of the sample that is measured
# Amplitudes differ widely if a quarter of the series are this many times fainter than the strong.
_WIDE = 100


def faint_amplitudes(series: Series) -> NDArray[np.float64] | None:
    """Return each channel's deviation in its faint series, or None if none differs widely."""
    sample = series[:: -(-len(series) // max(_MAX_VALUES // series.values[0].size, _MIN_SERIES))]
    deviations = sample.values.std(1, np.float64, where=sample.mask[:, :, None])
    faint, strong = np.quantile(deviations, [0.25, 0.9], axis=0)
    # A few huge series, such as a sensor's glitches, can set the whole set's deviation too.
    strong = np.maximum(strong, np.sqrt(np.square(deviations).mean(0)))
    is_wide = (strong > _WIDE * faint) & (faint > 0)
    return np.where(faint > 0, faint, strong + (strong == 0)) if is_wide.mean() >= 0.5 else None


def with_even_amplitudes(net: NetBuilder, x: str) -> str:
    """Return `x`, unless amplitudes differ widely. Then return two channels for each of the data.

    One is the series standardised by itself, which shows its shape. The other is the logarithm
    of its size, with its sign.
    """
    if net.faint is None:
        return x
    net.layers.clear()  # These standardised the whole set.
    x = net.fixed("Scale", "data", [1 / net.faint])
    mean = net.add("Power", _mean(net, x), power_param={"scale": -1})
    centred = net.masked(net.add("Bias", x, mean, bias_param={"axis": 0}))
    variance = _mean(net, net.add("Power", centred, power_param={"power": 2}))
    gain = net.add("Power", variance, power_param={"power": -0.5, "shift": 0.01})
    shape = net.add("Scale", centred, gain, scale_param={"axis": 0})
    sides = x, net.add("Power", x, power_param={"scale": -1})
    logarithms = [net.add("Log", net.add("ReLU", y), log_param={"shift": 1}) for y in sides]
    size = net.add("Eltwise", *logarithms, eltwise_param={"coeff": [0.25, -0.25]})
    net.channels *= 2
    return net.masked(net.add("Concat", shape, size))


def _mean(net: NetBuilder, x: str) -> str:
    return net.add("Flatten", net.average(x))

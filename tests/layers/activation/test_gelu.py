import math

import numpy as np
import pytest

from support.nets import EVERY_BACKEND, layer, run_layers


@pytest.mark.parametrize("backend", EVERY_BACKEND)
def test_the_value_and_the_slope_are_those_of_the_exact_gelu(backend):
    x = np.array([-200, *np.linspace(-6, 6, 97), 200])
    cumulative = (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2
    density = np.exp(-x * x / 2) / math.sqrt(2 * math.pi)
    result = run_layers(layer("GELU"), {"x": x}, backend, top_gradients={"y": np.ones(x.shape)})
    np.testing.assert_allclose(result.tops["y"], x * cumulative, rtol=1e-6, atol=1e-6)
    np.testing.assert_allclose(result.gradients["x"], cumulative + x * density, atol=1e-6)

"""The layers of nets that were converted from Darknet."""

import numpy as np
import pytest

from support.nets import EVERY_BACKEND, layer, run_layers


@pytest.mark.parametrize("backend", EVERY_BACKEND)
def test_mish_follows_its_formula_far_from_zero(backend):
    x = np.array([[-1e4, -60, -15, -1.2, 0, 0.3, 9, 19, 21, 100, 1e4]])
    result = run_layers(layer("Mish"), {"x": x}, backend, top_gradients={"y": np.ones_like(x)})
    gate = np.tanh(np.logaddexp(0, x))
    slope = gate + x * np.exp(-np.logaddexp(0, -x)) * (1 - gate**2)
    np.testing.assert_allclose(result.tops["y"], x * gate, rtol=1e-5, atol=1e-30)
    np.testing.assert_allclose(result.gradients["x"], slope, rtol=1e-5, atol=1e-6)

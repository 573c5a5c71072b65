"""The checks that all layer tests rest on must notice a fault."""

import pytest

from cupresso.layers.activation.relu import ReLU

from support.nets import check_backends_agree, check_gradients, layer, normal


def test_a_gradient_that_is_slightly_off_is_noticed(monkeypatch):
    right = ReLU.gradient
    monkeypatch.setattr(ReLU, "gradient", lambda *arguments: right(*arguments) * 1.0001)
    with pytest.raises(AssertionError, match="x: slope"):
        check_gradients(layer("ReLU"), {"x": normal(3, 7)})


def test_a_back_end_that_is_slightly_off_is_noticed(monkeypatch):
    monkeypatch.setattr(ReLU, "value", lambda self, x: x * (1.0001 if self.backend.fuses else 1))
    with pytest.raises(AssertionError, match="cpu top y"):
        check_backends_agree(layer("ReLU"), {"x": normal(3, 7)})

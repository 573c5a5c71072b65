import numpy as np
import pytest

from cupresso.errors import CupressoError

from support.batches import batches
from support.nets import build_net, check_backends_agree, check_gradients, layer, normal, run_layers


def dropout(ratio, **ports):
    return layer("Dropout", f"dropout_param {{ dropout_ratio: {ratio} }}", **ports)


@pytest.mark.parametrize("ratio", [0, 0.25, 0.75])
def test_dropout_zeroes_its_share_and_scales_up_the_rest(ratio):
    y = run_layers(dropout(ratio), {"x": np.ones((100, 400))}).tops["y"]
    assert np.mean(y == 0) == pytest.approx(ratio, abs=0.01)
    assert y[y != 0] == pytest.approx(1 / (1 - ratio))


def test_backward_uses_the_mask_of_forward_on_every_back_end():
    check_gradients(dropout(0.5, tops="x"), {"x": normal(4, 9)})
    check_backends_agree(dropout(0.5), {"x": normal(4, 9)})


def test_the_mask_does_not_depend_on_the_layout():
    x = np.abs(normal(2, 3, 4, 5))
    before = layer("Pooling", "pooling_param { kernel_size: 1 }", tops="same", name="before")
    pooled = run_layers(before + dropout(0.5, bottoms="same"), {"x": x}, "cpu")
    plain = run_layers(layer("ReLU", tops="same") + dropout(0.5, bottoms="same"), {"x": x}, "cpu")
    np.testing.assert_array_equal(pooled.tops["y"], plain.tops["y"])


def test_dropout_is_the_identity_in_the_test_phase():
    result = check_gradients(dropout(0.5), {"x": normal(4, 9)}, phase="TEST")
    np.testing.assert_array_equal(result.tops["y"], normal(4, 9))


def test_each_layer_pass_and_seed_has_its_own_mask():
    ones = "dummy_data_param { shape { dim: 4000 } data_filler { value: 1 } }"
    text = layer("DummyData", ones, "", "x") + dropout(0.5) + dropout(0.5, tops="z")
    masks = []
    for seed in (1, 2**32 - 1):
        net = build_net(text, seed=seed)
        net.fill()
        masks += [output.ravel() for batch in batches(net, 2) for output in batch]
    assert np.abs(np.corrcoef(masks) - np.eye(8)).max() < 0.06


@pytest.mark.parametrize("ratio", [1, -0.1, "nan"])
def test_an_impossible_ratio_is_refused(ratio):
    with pytest.raises(CupressoError, match="at least 0 and below 1"):
        run_layers(dropout(ratio), {"x": normal(2)})

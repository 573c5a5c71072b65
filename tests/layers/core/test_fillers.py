import numpy as np
import pytest

from cupresso.errors import CupressoError
from cupresso.layers.core.fillers import Filler, Generator
from cupresso.protos import caffe_pb2 as pb

from support.nets import assert_close, build_net, input_layers, layer


def fill(filler, kernel="kernel_size: 5", seed=0):
    """Weights of shape (200, 8, 5, 5), so with 200 inputs and 5000 outputs."""
    settings = f"convolution_param {{ num_output: 200 {kernel} weight_filler {{ {filler} }} }}"
    net = build_net(input_layers({"x": (1, 8, 5, 5)}) + layer("Convolution", settings), seed=seed)
    net.fill()
    return net.backend.read(net.layers[1].blobs[0].data)


@pytest.mark.parametrize(("filler", "value"), [("", 0), ("value: 1.5", 1.5)])
def test_the_default_filler_is_a_constant(filler, value):
    assert (fill(filler) == value).all()


@pytest.mark.parametrize(
    ("filler", "low", "high"),
    [
        ('type: "uniform"', 0, 1),
        ('type: "uniform" min: -3 max: 2', -3, 2),
        ('type: "xavier"', -np.sqrt(3 / 200), np.sqrt(3 / 200)),
        ('type: "xavier" variance_norm: FAN_OUT', -np.sqrt(3 / 5000), np.sqrt(3 / 5000)),
        ('type: "xavier" variance_norm: AVERAGE', -np.sqrt(3 / 2600), np.sqrt(3 / 2600)),
    ],
)
def test_uniform_fillers_cover_their_range_evenly(filler, low, high):
    fractions = (fill(filler) - low) / (high - low)
    assert np.quantile(fractions, [0, 1]) == pytest.approx([0, 1], abs=5e-4)
    assert np.quantile(fractions, [0.25, 0.5, 0.75]) == pytest.approx([0.25, 0.5, 0.75], abs=0.01)


@pytest.mark.parametrize(
    ("filler", "mean", "deviation"),
    [
        ('type: "gaussian"', 0, 1),
        ('type: "gaussian" mean: 2 std: 0.1', 2, 0.1),
        ('type: "msra"', 0, np.sqrt(2 / 200)),
        ('type: "msra" variance_norm: FAN_OUT', 0, np.sqrt(2 / 5000)),
    ],
)
def test_normal_fillers_have_their_mean_and_deviation(filler, mean, deviation):
    quantiles = np.quantile((fill(filler) - mean) / deviation, [0.02275, 0.15866, 0.5, 0.84134])
    assert quantiles == pytest.approx([-2, -1, 0, 1], abs=0.04)


def test_sparse_keeps_that_many_of_the_outputs():
    assert np.mean(fill('type: "gaussian" sparse: 20') != 0) == pytest.approx(0.1, abs=0.006)


def test_positive_unitball_sums_to_one_for_each_output():
    weights = fill('type: "positive_unitball"')
    assert 0 <= weights.min() < weights.max()
    assert_close(weights.sum((1, 2, 3)), np.ones(200))


@pytest.mark.parametrize("ramp", [[0.5, 1, 0.5], [0.25, 0.75, 0.75, 0.25]])
def test_bilinear_interpolates(ramp):
    weights = fill('type: "bilinear"', f"kernel_size: {len(ramp)}")
    assert (weights == np.outer(ramp, ramp)).all()


def test_the_seed_decides_the_weights():
    first, again, other = (fill('type: "msra"', seed=seed) for seed in (1, 1, 2))
    assert (first == again).all()
    assert (first != other).all()


def test_a_setting_that_the_type_ignores_gets_a_warning(messages):
    fill("std: 0.1")
    assert 'net.prototxt:1: layer "layer": a filler of type "constant" ignores std.' in messages()


@pytest.mark.parametrize(
    ("filler", "message"),
    [
        ('type: "xaviar"', 'Did you mean "xavier"'),
        ('type: "xavier" sparse: 2', "sparse needs"),
        ('type: "gaussian" sparse: 201', "sparse is 201"),
        ('type: "gaussian" std: 0', "must be positive"),
        ('type: "uniform" min: 2', "above its max"),
        ('type: "bilinear"', "square 2-D kernels"),
    ],
)
def test_impossible_fillers_are_refused(filler, message):
    with pytest.raises(CupressoError, match=message):
        fill(filler, "kernel_h: 2 kernel_w: 3")


@pytest.mark.parametrize("shape", [(5, 5), (3, 2, 4), (9, 4)])
def test_the_orthogonal_filler_has_all_singular_values_at_one_and_favours_no_sign(shape):
    filler, generator = Filler(pb.FillerParameter(type="orthogonal")), Generator(0)
    draws = np.array([filler.values(shape, generator).reshape(shape[0], -1) for _ in range(200)])
    np.testing.assert_allclose(np.linalg.svd(draws, compute_uv=False), 1, atol=1e-6)
    assert np.abs(draws.mean(0)).max() < 0.12


@pytest.mark.parametrize("shape", [(5, 3, 3, 3), (2, 4, 5), (4, 4)])
def test_the_dirac_filler_copies_each_channel_and_draws_the_other_filters(shape):
    values = Filler(pb.FillerParameter(type="dirac")).values(shape, Generator(0))
    count, taps = min(shape[:2]), values[0, 0].size
    expected = np.zeros((count, shape[1], taps))
    expected[:, :, taps // 2] = np.eye(count, shape[1])
    np.testing.assert_array_equal(values[:count].reshape(expected.shape), expected)
    assert values[count:].all()

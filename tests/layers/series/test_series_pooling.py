"""RocketPooling and HydraPooling, against their definitions written as loops."""

from itertools import groupby

import numpy as np
import pytest

from cupresso.errors import CupressoError

from support.nets import EVERY_BACKEND, assert_close, layer, normal, run_layers

LENGTHS = [40, 1, 17]
MASK = np.arange(40) < np.array(LENGTHS)[:, None]
EVERY_STATISTIC = "statistic: [PROPORTION, MEAN_EXCESS, MEAN_POSITION, MEAN_RUN]"
ROCKET = f"rocket_pooling_param {{ num_thresholds: 3 {EVERY_STATISTIC} }}"
HYDRA = "hydra_pooling_param { group_size: 4 margin: 0.5 }"


def run(kind, settings, x, is_masked, backend, **options):
    inputs = {"x": np.where(MASK[:, None], x, np.nan), "mask": MASK} if is_masked else {"x": x}
    text = layer(kind, settings, " ".join(inputs))
    return run_layers(text, inputs, backend, **options).tops["y"]


def statistics(values, threshold):
    above = np.flatnonzero(values > threshold)
    if not len(above):
        return [0, 0, 0, 0]
    runs = [len(list(run)) for is_above, run in groupby(values > threshold) if is_above]
    excess, position = (values[above] - threshold).mean(), (above.mean() + 0.5) / len(values) - 0.5
    return [len(above) / len(values), excess, position, np.mean(runs) / len(values)]


@pytest.mark.parametrize("backend", EVERY_BACKEND)
@pytest.mark.parametrize("is_masked", [False, True])
def test_rocket_pooling_gives_each_statistic(backend, is_masked):
    x, thresholds = normal(3, 37, 40), 1.5 * normal(3, 37, seed=1)
    expected = np.zeros((3, 4, 3, 37))
    for n, k, c in np.ndindex(3, 3, 37):
        expected[n, :, k, c] = statistics(
            x[n, c, : LENGTHS[n] if is_masked else 40], thresholds[k, c]
        )
    found = run("RocketPooling", ROCKET, x, is_masked, backend, parameters={"layer": [thresholds]})
    assert_close(found, expected)


def test_rocket_pooling_takes_a_single_step_and_gives_the_proportion_by_default():
    x, parameters = np.array([[[1.0], [-1.0]]]), {"layer": [np.zeros((1, 2))]}
    assert run("RocketPooling", "", x, False, "cpu", parameters=parameters).tolist() == [[[[1, 0]]]]
    runs = "rocket_pooling_param { statistic: MEAN_RUN }"
    assert run("RocketPooling", runs, x, False, "cpu", parameters=parameters).ravel().tolist() == [
        1,
        0,
    ]


@pytest.mark.parametrize("backend", EVERY_BACKEND)
@pytest.mark.parametrize("is_masked", [False, True])
def test_hydra_pooling_counts_the_largest_and_the_smallest_of_each_group(backend, is_masked):
    x, expected = normal(3, 4 * 19, 40), np.zeros((3, 2, 4 * 19))
    for n, group in np.ndindex(3, 19):
        length, channels = LENGTHS[n] if is_masked else 40, np.arange(group, 4 * 19, 19)
        for values in x[n, channels, :length].T:
            expected[n, 0, channels[values.argmax()]] += max(values.max(), 0) / length
            expected[n, 1, channels[values.argmin()]] += (values.min() < -0.5) / length
    assert_close(run("HydraPooling", HYDRA, x, is_masked, backend), expected)


@pytest.mark.parametrize(
    ("kind", "settings", "shape", "message"),
    [
        ("RocketPooling", "", (2, 3), r"must be \(batch, channels, steps\)"),
        ("RocketPooling", "rocket_pooling_param { num_thresholds: 0 }", (2, 3, 4), "at least 1"),
        ("HydraPooling", "", (2, 8, 4, 4), r"must be \(batch, channels, steps\)"),
        ("HydraPooling", HYDRA, (2, 6, 4), "divide the 6 channels"),
    ],
)
def test_wrong_shapes_and_settings_are_refused(kind, settings, shape, message):
    with pytest.raises(CupressoError, match=message):
        run_layers(layer(kind, settings), {"x": normal(*shape)})

"""The Rocket family: its ridge regression against scikit-learn's, and its models."""

import pickle

import numpy as np
import onnxruntime
import pytest
from sklearn.linear_model import Ridge

import caffe
from cupresso import search
from cupresso.errors import CupressoError
from cupresso.search.models import Rocket
from cupresso.search.ridge import model as ridge_model
from cupresso.search.ridge.regression import fit_ridge
from cupresso.search.ridge.transforms import TRANSFORMS
from cupresso.tools.caffe import main

from support.commands import run_main
from support.nets import assert_close
from support.series import waves


def fitted(x, y, transform="MiniRocket", outputs=3, task="classification", **keywords):
    shape = (len(x), None if isinstance(x, list) else x.shape[1], x[0].shape[1])
    model = Rocket(shape, outputs).create_model(transform, 512, task)
    model.seed = 0
    model.fit(x, y, verbose=False, **keywords)
    return model


@pytest.mark.parametrize(("rows", "columns", "held"), [(30, 80, 8), (90, 12, 8), (90, 12, 40)])
def test_the_fit_and_its_folds_equal_separate_fits_by_scikit_learn(rows, columns, held):
    generator = np.random.default_rng(0)
    x = generator.normal(3, generator.uniform(0.1, 5, columns), (rows, columns)).astype(np.float32)
    y = x[:, :2] + generator.normal(0, 3, (rows, 2))
    weights = generator.uniform(0.2, 3, rows)
    weights /= weights.mean()
    folds = [(np.arange(held), np.arange(held)), (np.arange(held, 2 * held), np.arange(3) + held)]
    ours = fit_ridge(x.copy(), y, weights, folds)
    z = (x.astype(float) - ours.mean) * ours.gain

    def theirs(kept):
        return Ridge(ours.penalty).fit(z[kept], y[kept], weights[kept])

    whole = theirs(np.arange(rows))
    assert_close(ours.weights, whole.coef_.T, 1e-3)
    assert_close(ours.bias, whole.intercept_, 1e-3)
    assert_close(ours.fitted, whole.predict(z), 1e-3)
    for found, (left_out, predicted) in zip(ours.held_out, folds, strict=True):
        assert_close(found, theirs(np.setdiff1d(range(rows), left_out)).predict(z[predicted]), 1e-3)


@pytest.mark.parametrize("is_ragged", [False, True])
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_each_transform_learns_and_runs_alike_in_pycaffe_and_onnx(transform, is_ragged, folder):
    (x, y), (new_x, new_y) = (waves(seed=seed, is_ragged=is_ragged) for seed in (0, 1))
    model = fitted(x, y, transform)
    expected = model.predict(new_x)
    assert (expected.argmax(1) == new_y).mean() >= 0.9
    assert model.history.history["loss"] == pytest.approx(model.evaluate(x, y)[:1], abs=1e-3)
    assert_close(pickle.loads(pickle.dumps(model)).predict(new_x), expected)

    model.save("model")
    series = model.examples(new_x, new_y).series
    inputs = {"data": series.values.transpose(0, 2, 1), "mask": series.mask[:, None].astype("f4")}
    inputs = {name: inputs[name] for name in model.design.inputs}
    net = caffe.Net("model/net.prototxt", caffe.TEST, weights="model/weights.caffemodel")
    assert_close(net.forward_all(**inputs)["output"], expected, 1e-3)
    assert run_main(main, "export", "--model=model", "--output=model.onnx") == 0
    assert_close(onnxruntime.InferenceSession("model.onnx").run(None, inputs)[0], expected, 1e-2)


def test_a_regression_of_many_channels_finds_the_one_that_matters():
    generator = np.random.default_rng(0)
    x, size = generator.normal(size=(200, 24, 20)), generator.uniform(1, 4, 200)
    x[:, :, 13] *= size[:, None]
    model = fitted(x[:150], 100 * size[:150], "Hydra", 1, "regression")
    assert np.abs(model.predict(x[150:])[:, 0] - 100 * size[150:]).mean() < 50  # The mean has 75.


@pytest.mark.parametrize("family", ["Rocket", "LITE"])
def test_faint_series_are_told_apart_beside_strong_ones(family):
    def scaled(seed):
        x, y = waves(count=60, seed=seed)
        x = x[:, :, 1:] * 1000 + 3
        return x * 10 ** np.random.default_rng(seed).uniform(-4, 3, (60, 1, 1)), y

    tuned = search.tune(
        *scaled(0), trials=1, ensemble=1, model_types=family, lite_max_filters_number=8
    )
    assert tuned.model.evaluate(*scaled(1))[1] >= 0.95


def test_one_huge_series_does_not_hide_the_others():
    x, y = waves()
    x[0] *= 1e12
    assert fitted(x, y).evaluate(*waves(seed=1))[1] >= 0.9


def test_class_weights_move_the_doubtful_series():
    generator = np.random.default_rng(0)
    x, y = generator.normal(size=(200, 8, 1)), np.arange(200) % 2
    shares = [
        fitted(x[:100], y[:100], "Linear", 2, class_weight=weights)
        .predict(x[100:])
        .argmax(1)
        .mean()
        for weights in ({0: 10}, {1: 10})
    ]
    assert shares[0] < 0.1 and shares[1] > 0.9


def test_after_its_deadline_a_fit_uses_the_series_that_it_has(monkeypatch):
    monkeypatch.setattr(ridge_model, "_MIN_ROWS", 20)
    real, counts = ridge_model.fit_ridge, []
    monkeypatch.setattr(
        ridge_model, "fit_ridge", lambda x, *rest: counts.append(len(x)) or real(x, *rest)
    )
    x, y = waves(count=1500)
    model = fitted(x, y)
    examples = model.examples(x, y)
    model.solve(examples, examples.folds(np.random.default_rng(0)), deadline=0)
    assert counts[0] == 1500 and 395 <= counts[1] < 460
    assert model.evaluate(*waves(seed=1))[1] == 1


def test_a_loaded_model_trains_its_head_further(folder):
    x, y = waves()
    fitted(x, y).save("model")
    model = search.load_model("model")
    losses = model.fit(x, (y + 1) % 3, epochs=5, verbose=False).history["loss"]
    assert losses[-1] < losses[0]


def test_an_unknown_transform_gets_a_hint():
    with pytest.raises(CupressoError, match='Did you mean "MiniRocket"'):
        Rocket((30, 16, 2), 3).create_model("minirocket")

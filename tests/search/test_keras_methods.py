"""What scripts for mcfly use of Keras: batches, sample weights, `shuffle` and `get_weights`."""

import itertools
import pickle

import numpy as np
import pytest

from cupresso import search
from cupresso.errors import CupressoError
from cupresso.search.data import batches
from cupresso.search.models import CNN, InceptionTime
from cupresso.search.tuner.ensemble import merged

from support.nets import assert_close, layer
from support.series import waves

X, Y = waves()
WEIGHTS = np.array([0.2, 1, 5])[Y]


def linear(outputs=3, task="classification"):
    dense = f"inner_product_param {{ num_output: {outputs} }}"  # Its weights start at zero.
    layers = layer("InnerProduct", dense, "series", "scores")
    return search.Model(layers, X.shape, outputs, task, learning_rate=0.02)


def fitted(*data, seed=0, **settings):
    model = linear()
    model.seed = seed
    model.fit(*data, batch_size=10, epochs=2, verbose=0, **settings)
    return model


def refilled(*arrays):
    """Yield batches in the same arrays each time."""
    buffers = [np.empty_like(array[:10]) for array in arrays]
    for start in range(0, 30, 10):
        for buffer, array in zip(buffers, arrays, strict=True):
            buffer[:] = array[start : start + 10]
        yield tuple(buffers)


def test_sample_weights_that_follow_the_class_train_as_class_weights_do():
    expected = fitted(X, Y, class_weight={0: 0.2, 2: 5})
    for model in fitted(X, Y, sample_weight=WEIGHTS), fitted(refilled(X, Y, WEIGHTS)):
        assert_close(model.predict(refilled(X, Y)), expected.predict(X))
        assert_close(model.history.history["loss"], expected.history.history["loss"])
    assert np.abs(fitted(X, Y).predict(X) - expected.predict(X)).max() > 0.01


def test_a_regression_of_equal_series_learns_the_weighted_mean():
    model, x, y = linear(1, "regression"), np.ones_like(X), Y + 0.5
    validation = x, y, WEIGHTS
    model.fit(x, y, epochs=200, verbose=0, sample_weight=WEIGHTS, validation_data=validation)
    predicted = model.predict(x)[:, 0]
    assert predicted[0] == pytest.approx(np.average(y, weights=WEIGHTS), abs=0.01)
    errors = np.square(predicted - y)
    expected = [np.mean(errors * WEIGHTS), errors.mean()]
    assert_close(model.evaluate(x, y, sample_weight=WEIGHTS), expected)
    assert_close(model.history.history["val_loss"][-1], expected[0])


@pytest.mark.parametrize("weights", [WEIGHTS[1:], -WEIGHTS, 0 * WEIGHTS, WEIGHTS * np.nan])
def test_bad_sample_weights_are_refused(weights):
    with pytest.raises(CupressoError, match="sample weights of x must be 30 finite numbers"):
        fitted(X, Y, sample_weight=weights)


def test_only_a_shuffled_training_depends_on_the_seed():
    for shuffle in (False, True):
        one, other = (fitted(X, Y, seed=seed, shuffle=shuffle).predict(X) for seed in (0, 1))
        assert np.array_equal(one, other) != shuffle


def test_an_endless_generator_and_series_without_labels_are_refused(monkeypatch):
    monkeypatch.setattr(batches, "_MAX_BATCHES", 5)
    with pytest.raises(CupressoError, match="has not ended after 6 batches"):
        fitted(itertools.repeat((X, Y)))
    with pytest.raises(CupressoError, match=r"must give batches of \(X, y\)"):
        fitted(X)


def test_get_weights_gives_copies_of_what_the_net_computes_with(tmp_path):
    model = fitted(X, Y)
    shift, scale, matrix, bias = model.get_weights()
    inputs = ((X + shift) * scale).transpose(0, 2, 1).reshape(30, -1)
    exponentials = np.exp(inputs @ matrix.T + bias)
    assert_close(model.predict(X), exponentials / exponentials.sum(1, keepdims=True))
    matrix[:] = 0
    model.save(tmp_path)
    loaded = search.load_model(tmp_path).get_weights()
    assert loaded[2].any()
    np.testing.assert_equal(loaded, model.get_weights())


def test_every_kind_of_model_pickles(tmp_path):
    model = fitted(X, Y)
    model.save(tmp_path)
    for each in (model, search.load_model(tmp_path), merged([model, fitted(X, Y, seed=1)])):
        expected = each.predict(X)
        assert np.array_equal(pickle.loads(pickle.dumps(each)).predict(X), expected)
    for each in (linear(), CNN(X.shape, 3).create_model([4], 8)):
        assert pickle.loads(pickle.dumps(each)).count_params() == each.count_params()


def test_create_model_takes_its_arguments_in_mcflys_order():
    model = CNN(X.shape, 1).create_model([4], 8, 0.5, 0.25, "regression")
    recipe = model.recipe
    assert (recipe.learning_rate, recipe.regularization_rate) == (0.5, 0.25)
    assert model.task == "regression"
    family = InceptionTime(X.shape, 3)
    named = family.create_model(filters_number=4, network_depth=1, max_kernel_size=8)
    assert family.create_model(4, 1, True, True, 8).count_params() == named.count_params()

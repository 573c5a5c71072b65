import copy
import json
import re
from pathlib import Path

import numpy as np
import pytest

import caffe
from cupresso import search
from cupresso.errors import CupressoError
from cupresso.search.models import CNN, FAMILIES, LITE, ResNet
from cupresso.search.tuner.ensemble import merged
from cupresso.tools.caffe import main

from support.commands import run_main
from support.nets import assert_close, layer
from support.series import NAMES, TINY, waves

X, Y = waves()
X_NEW, Y_NEW = waves(seed=1)
LINEAR = layer("InnerProduct", "inner_product_param { num_output: 3 }", "series", "scores")


def small_cnn(outputs=3, shape=X.shape, seed=0, **settings):
    settings = {"filters": [8], "fc_hidden_nodes": 16, "regularization_rate": 1e-5} | settings
    model = CNN(shape, outputs).create_model(**settings)
    model.seed = seed
    return model


def fitted(x=X, y=Y, epochs=15, **settings):
    model = small_cnn(**settings)
    model.fit(x, y, 10, epochs, verbose=False)
    return model


@pytest.mark.parametrize("is_ragged", [False, True])
@pytest.mark.parametrize("family", [name for name in FAMILIES if name != "Rocket"])
def test_every_family_of_nets_learns(family, is_ragged):
    stride = {"min_stride": 2} if is_ragged else {}
    ((model, _, name),) = search.generate_models(X.shape, 3, 1, family, seed=0, **TINY, **stride)
    history = model.fit(*waves(is_ragged=is_ragged), batch_size=10, epochs=25, verbose=False)
    assert name == family
    assert history.history["loss"][-1] < history.history["loss"][0] / 2
    assert model.evaluate(*waves(seed=1, is_ragged=is_ragged))[1] >= 0.9


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_a_series_of_one_step_is_no_problem(family):
    ((model, _, _),) = search.generate_models((30, 1, 2), 3, 1, family, seed=0, **TINY)
    model.fit(X[:, :1], Y, verbose=False)
    assert_close(model.predict(X[:, :1]).sum(1), np.ones(30))


@pytest.mark.parametrize("family", ["DeepConvLSTM", "ResNet", "InceptionTime", "LITE"])
def test_what_lies_in_the_padding_and_in_the_batch_changes_no_prediction(family):
    ((model, _, _),) = search.generate_models((30, None, 2), 3, 1, family, seed=0, **TINY)
    x, y = waves(is_ragged=True)
    model.fit(x, y, 10, 2, verbose=False)
    together = model.predict(x)
    assert_close(model.predict(x[6:7]), together[6:7])
    series = model.examples(x, y).series
    series.values[~series.mask] = 1e6
    assert_close(model.predict(series), together)


def test_batch_norm_has_the_statistics_of_the_final_weights(folder):
    """A running average of two steps would still be near its start."""
    fitted(epochs=1).save("model")
    net = caffe.Net("model/net.prototxt", caffe.TEST, weights="model/weights.caffemodel")
    net.blobs["data"].reshape(30, 2, 16)
    net.forward(data=X.transpose(0, 2, 1))
    means, variances, count = (blob.data for blob in net.params["batchnorm1"])
    inputs = net.blobs["convolution1"].data
    np.testing.assert_allclose(means / count, inputs.mean((0, 2)), atol=1e-5)
    assert_close(variances / count, inputs.var((0, 2)), 0.02)


def test_resnets_blocks_have_true_skips():
    model = ResNet(X.shape, 3).create_model(
        min_filters_number=8, max_kernel_size=4, network_depth=1
    )
    model.fit(X, Y, verbose=False)
    sources = {each.top[0]: each.bottom for each in model.design.layers}

    def depths(blob):
        below = [depth for bottom in sources.get(blob, ()) for depth in depths(bottom)] or [0]
        return [depth + blob.startswith("convolution") for depth in below]

    assert sorted(depths("scores")) == [1, 3]


def test_lite_has_the_size_of_the_papers():
    assert 9_000 < LITE((1, 100, 1), 2).create_model().count_params() < 10_500


def test_the_cnn_takes_a_second_hidden_dense_layer(capsys):
    settings = {"cnn_min_fc_layers": 2, "cnn_max_fc_layers": 2, "seed": 0}
    ((model, drawn, _),) = search.generate_models(X.shape, 3, 1, "CNN", **settings)
    model.summary()
    widths = re.findall(r"InnerProduct +\(1, (\d+)\)", capsys.readouterr().out)
    assert list(map(int, widths)) == [
        drawn["fc_hidden_nodes"],
        *drawn["further_fc_hidden_nodes"],
        3,
    ]


@pytest.mark.parametrize(
    ("y", "labels"),
    [
        (np.eye(3)[Y], [0, 1, 2]),
        (Y[:, None], [0, 1, 2]),
        (Y * 10.0 - 10, [-10, 0, 10]),
        (np.array(["a", "b", "c"], object)[Y], ["a", "b", "c"]),
    ],
)
def test_all_forms_of_labels_train_the_same_model(y, labels):
    model = fitted(y=y, epochs=2)
    np.testing.assert_array_equal(model.predict(X), fitted(epochs=2).predict(X))
    assert model.labels == labels


def test_evaluate_gives_the_cross_entropy_and_the_accuracy():
    model = fitted(y=NAMES[Y], epochs=1)
    chances = model.predict(X_NEW)[np.arange(30), [model.labels.index(x) for x in NAMES[Y_NEW]]]
    right = np.mean(model.predict_labels(X_NEW) == NAMES[Y_NEW])
    assert model.evaluate(X_NEW, NAMES[Y_NEW]) == pytest.approx([-np.log(chances).mean(), right])


def test_regression_learns_targets_of_any_scale():
    scales = np.array([1000, 0.01])
    model = fitted(y=(Y[:, None] + 7) * scales, epochs=40, outputs=2, task="regression")
    errors = model.predict(X_NEW) - (Y_NEW[:, None] + 7) * scales
    assert (np.abs(errors).mean(0) < 0.2 * scales).all()
    assert model.evaluate(X_NEW, (Y_NEW[:, None] + 7) * scales)[1] == pytest.approx(
        (errors**2).mean(), 1e-3
    )


def test_class_weights_shift_the_chances_where_the_data_say_nothing():
    model = search.Model(LINEAR, X.shape, 3, learning_rate=0.05)
    model.fit(0 * X, NAMES[Y], epochs=150, verbose=False, class_weight={"fast": 6, "slow": 3})
    assert_close(model.predict(0 * X[:1])[0], [0.6, 0.1, 0.3], 0.01)


def test_the_penalty_is_the_rate_times_the_squared_weights(folder):
    """At its minimum, the mean of (w x - y)^2 plus r w^2 has w = 1 / (1 + r), for x = y."""
    text = layer("InnerProduct", "inner_product_param { num_output: 1 }", "series", "scores")
    model, x = search.Model(text, (2, 1), 1, "regression", 0.01, 3), np.array([[-1.0], [1.0]])
    model.fit(x, x, epochs=300, verbose=False)
    assert_close(model.predict(x), x / 4, 0.01)


def test_early_stopping_ends_when_the_validation_loss_has_not_fallen():
    settings = {"validation_data": (X, (Y + 1) % 3), "early_stopping_patience": 3, "verbose": False}
    losses = small_cnn().fit(X, Y, 10, 50, **settings).history["val_loss"]
    assert len(losses) == np.argmin(losses) + 4 < 50


def test_validating_changes_nothing_in_the_training():
    watched = small_cnn()
    watched.fit(X, Y, 10, 3, verbose=False, validation_data=(X_NEW, Y_NEW))
    np.testing.assert_array_equal(watched.predict(X), fitted(epochs=3).predict(X))


def test_a_second_fit_goes_on_from_the_first():
    model = fitted()
    assert model.fit(X, Y, verbose=False).history["accuracy"] == [1]


@pytest.mark.parametrize("kind", ["classes", "ragged", "regression"])
def test_a_saved_model_loads_and_runs_with_caffe_test(folder, kind, capsys):
    x, _ = waves(is_ragged=kind == "ragged")
    y, settings = np.array(["é", "b\n", "<script>"])[Y], {}
    if kind == "regression":
        y, settings = Y + 0.5, {"outputs": 1, "task": "regression"}
    members = [fitted(x, y, 1, seed=seed, **settings) for seed in (0, 1)]
    model = merged(members)
    assert_close(model.predict(x), np.mean([member.predict(x) for member in members], 0))
    model.save("my model", data=(x, y))
    loaded = search.load_model("my model")
    np.testing.assert_array_equal(loaded.predict(x), model.predict(x))
    assert loaded.labels == model.labels

    flags = "--weights=my model/weights.caffemodel", "--iterations=30"
    assert run_main(main, "test", "--model=my model/net.prototxt", *flags) == 0
    assert run_main(main, "test", "--model=my model/train_test.prototxt", *flags) == 0
    logged = dict(re.findall(r"\] (\w+) = (\S+)", capsys.readouterr().err))
    loss, metric = model.evaluate(x, y)
    if kind == "regression":
        assert float(logged["loss"]) == pytest.approx(loss / y.var() / 2, 1e-4)
    else:
        assert [float(logged["loss"]), float(logged["accuracy"])] == pytest.approx(
            [loss, metric], 1e-4
        )
    assert loaded.fit(x, y, 10, 10, verbose=False).history["loss"][-1] < loss


def test_the_saved_solver_trains_the_net_from_the_start(folder):
    fitted(epochs=1).save("model", data=(X, Y))
    solver = caffe.get_solver("model/solver.prototxt")
    solver.step(60)
    assert solver.net.blobs["accuracy"].data == 1


def test_the_first_version_of_a_saved_model_still_loads():
    folder = Path(__file__).parents[1] / "recorded" / "search_model_1"
    model = search.load_model(folder)
    assert_close(
        model.predict(waves(3, is_ragged=True)[0]),
        json.loads((folder / "expected.json").read_text()),
    )
    assert model.labels == sorted(NAMES)


def test_large_weights_wait_on_disk_and_go_with_their_model(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    model = fitted(epochs=1, fc_hidden_nodes=4000)
    twin, expected = copy.deepcopy(model), model.predict(X)
    assert len(list(tmp_path.iterdir())) == 2
    del model
    assert len(list(tmp_path.iterdir())) == 1
    np.testing.assert_array_equal(twin.predict(X), expected)


def test_a_longer_series_is_squeezed_with_a_warning(caplog):
    model = fitted(*waves(is_ragged=True), epochs=1)
    ramp = np.linspace((4900, 0), (5100, 0), 31)
    assert_close(model.predict([ramp]), model.predict([ramp[::2]]))
    assert "1 series are longer than any in training" in caplog.text


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: small_cnn().predict(X), "Call fit first"),
        (lambda: fitted(epochs=1).predict(X[:, :9]), "have 9 steps .* takes 16 steps"),
        (lambda: fitted(epochs=1).predict(X.transpose(0, 2, 1)), "axes are swapped"),
        (lambda: fitted(y=NAMES[Y], outputs=4), "has 3 classes, but the model has 4"),
        (lambda: fitted(epochs=1).fit(X, Y + 1), "only the model's classes"),
        (lambda: small_cnn().fit(X, Y, class_weight={5: 1}), "but the classes are"),
        (lambda: small_cnn(filter=[3]), "unexpected keyword argument 'filter'"),
        (lambda: search.Model(LINEAR, X.shape, 4).fit(X, Y), r"shape \(batch, 4\)"),
        (lambda: search.Model(layer("ReLU"), X.shape, 3), 'end in the top "scores"'),
        (lambda: search.load_model("."), "expected the folder of a saved model"),
    ],
)
def test_mistakes_are_named(action, message):
    with pytest.raises(CupressoError, match=message):
        action()

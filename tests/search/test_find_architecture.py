import json
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from cupresso import search
from cupresso.errors import CupressoError
from cupresso.search import find_architecture, modelgen
from cupresso.search.data.dataset import Examples
from cupresso.search.data.series import as_series

from support.nets import layer
from support.series import NAMES, TINY, waves

X, Y = waves()
X_VAL, Y_VAL = waves(12, seed=1)
DATA = X, np.eye(3)[Y], X_VAL, np.eye(3)[Y_VAL]
QUICK = {"verbose": False, "model_type": "CNN", "number_of_models": 3, "seed": 0, **TINY}

pytestmark = pytest.mark.filterwarnings("ignore:1-NN beats")


class Linear:
    """A user's family. Each candidate takes the next of `rates`, or else a random one."""

    model_name = "Linear"

    def __init__(self, x_shape, outputs, metrics, rates=(), **others):
        self.x_shape, self.outputs, self.metrics = x_shape, outputs, metrics
        self.rates, self.others = iter(rates), others

    def generate_hyperparameters(self):
        return {
            "learning_rate": next(
                self.rates, np.float32(10 ** -np.random.uniform(self.others["low_lr"], 3))
            )
        }

    def create_model(self, learning_rate, task):
        settings = f"inner_product_param {{ num_output: {self.outputs} }}"
        text = layer("InnerProduct", settings, "series", "scores")
        return search.Model(text, self.x_shape, self.outputs, task, learning_rate, 0, self.metrics)


def drawn(count=200, **settings):
    return [each[1] for each in modelgen.generate_models((9, 50, 2), 3, count, seed=0, **settings)]


def test_types_are_dealt_evenly_under_mcflys_keys():
    models = search.generate_models((9, 50, 2), 3, 10)
    assert sorted(Counter(name for _, _, name in models).values()) == [2, 2, 3, 3]
    rates = {"learning_rate", "regularization_rate"}
    assert {name: set(settings) - rates for _, settings, name in models} == {
        "CNN": {"filters", "fc_hidden_nodes"},
        "DeepConvLSTM": {"filters", "lstm_dims"},
        "ResNet": {"network_depth", "min_filters_number", "max_kernel_size"},
        "InceptionTime": {"network_depth", "filters_number", "max_kernel_size"},
    }


@pytest.mark.parametrize(
    ("family", "pattern", "values"),
    [
        ("CNN", "cnn_{}_layers", lambda x: [len(x["filters"])]),
        ("CNN", "cnn_{}_filters", lambda x: x["filters"]),
        ("CNN", "cnn_{}_fc_nodes", lambda x: [x["fc_hidden_nodes"]]),
        ("DeepConvLSTM", "deepconvlstm_{}_conv_layers", lambda x: [len(x["filters"])]),
        ("DeepConvLSTM", "deepconvlstm_{}_conv_filters", lambda x: x["filters"]),
        ("DeepConvLSTM", "deepconvlstm_{}_lstm_layers", lambda x: [len(x["lstm_dims"])]),
        ("DeepConvLSTM", "deepconvlstm_{}_lstm_dims", lambda x: x["lstm_dims"]),
        ("ResNet", "resnet_{}_network_depth", lambda x: [x["network_depth"]]),
        ("ResNet", "resnet_{}_filters_number", lambda x: [x["min_filters_number"]]),
        ("ResNet", "resnet_{}_max_kernel_size", lambda x: [x["max_kernel_size"]]),
        ("InceptionTime", "IT_{}_network_depth", lambda x: [x["network_depth"]]),
        ("InceptionTime", "IT_{}_filters_number", lambda x: [x["filters_number"]]),
        ("InceptionTime", "IT_{}_max_kernel_size", lambda x: [x["max_kernel_size"]]),
    ],
)
def test_each_of_mcflys_ranges_is_drawn_with_both_ends(family, pattern, values):
    ranges = {pattern.format("min"): 5, pattern.format("max"): 7}
    assert {n for each in drawn(30, model_type=family, **ranges) for n in values(each)} == {5, 6, 7}


@pytest.mark.parametrize(("stem", "key"), [("lr", "learning_rate"), ("reg", "regularization_rate")])
def test_exponents_mean_the_same_with_either_sign(stem, key):
    def exponents(**ends):
        ranges = {f"{end}_{stem}": value for end, value in ends.items()}
        return np.log10([each[key] for each in drawn(model_type="CNN", **ranges)])

    for ends in ({"low": -4, "high": -1}, {"low": 1, "high": 4}):
        np.testing.assert_array_equal(exponents(**ends), exponents())
    for ends, expected in [({}, (-4, -1)), ({"low": 2}, (-4, -2)), ({"low": -2}, (-2, -1))]:
        found = exponents(**ends)
        assert (found.min(), found.max()) == pytest.approx(expected, abs=0.1)


def test_a_search_returns_its_best_and_writes_mcflys_results(folder):
    Path("results.json").write_text('[{"modeltype": "earlier", "metrics": {"loss": [NaN]}}]')
    settings = {"nr_epochs": 4, "outputpath": "results.json", "model_path": "models", **QUICK}
    model, chosen, name, nearest = search.findBestArchitecture(*DATA, **settings)
    earlier, *results = json.loads(Path("results.json").read_text())
    assert (earlier["modeltype"], name, len(results)) == ("earlier", "CNN", 3)
    for result in results:
        assert set(result) == {"modeltype", "metrics", *chosen}
        assert set(result["metrics"]) == {"loss", "accuracy", "val_loss", "val_accuracy"}
    last = [(x["metrics"]["val_accuracy"][-1], -x["metrics"]["val_loss"][-1]) for x in results]
    best = last.index(max(last))
    assert chosen.items() <= results[best].items()
    assert model.evaluate(*DATA[2:]) == pytest.approx([-last[best][1], last[best][0]])
    np.testing.assert_array_equal(
        search.load_model(f"models/model_{best}").predict(X), model.predict(X)
    )
    assert nearest == search.kNN_performance(*DATA)


def test_a_seed_repeats_a_search_and_leaves_the_global_generator_alone():
    def outputs(seed):
        settings = QUICK | {"model_type": None, "seed": seed, "number_of_models": 2}
        settings |= {"model_types": [Linear, "DeepConvLSTM"], "subset_size": 20}
        del settings["model_type"]
        return search.find_best_architecture(*DATA, **settings)[0].predict(X)

    np.random.seed(1)
    first = outputs(5)
    assert np.random.rand() == np.random.RandomState(1).rand()
    np.testing.assert_array_equal(outputs(5), first)
    assert not np.array_equal(outputs(6), first)


def test_regression_picks_the_least_error_and_a_divergence_is_recorded(folder):
    settings = {"model_types": [Linear], "rates": [1e30, 0.02, 1e-6], "number_of_models": 3}
    settings |= {"nr_epochs": 9, "verbose": False, "outputpath": "results.json"}
    y, y_val = X[:, 0, 0], X_VAL[:, 0, 0]
    _, chosen, _, _ = search.find_best_architecture(X, y, X_VAL, y_val, **settings)
    assert chosen == {"learning_rate": 0.02}
    diverged = json.loads(Path("results.json").read_text())[0]
    assert (diverged["status"], diverged["metrics"]["val_mean_squared_error"][-1]) == (
        "diverged",
        None,
    )
    with pytest.raises(search.Diverged, match="Every candidate"):
        search.find_best_architecture(X, y, X_VAL, y_val, **settings | {"number_of_models": 1})


@pytest.mark.parametrize(("rate", "is_beaten"), [(0, True), (0.05, False)])
def test_it_warns_only_if_the_nearest_neighbour_is_better(rate, is_beaten):
    settings = {"model_types": Linear, "rates": [rate], "number_of_models": 1, "verbose": False}
    with warnings.catch_warnings(record=True, action="always") as caught:
        search.find_best_architecture(X, NAMES[Y], X_VAL, NAMES[Y_VAL], **settings)
    assert any("1-NN beats" in str(each.message) for each in caught) == is_beaten


def test_a_regression_warns_if_the_mean_is_as_good():
    settings = {"model_types": Linear, "rates": [0.05], "number_of_models": 1, "verbose": False}
    with pytest.warns(UserWarning, match=r"always predicting the mean: .* the mean's 0\.6667"):
        search.find_best_architecture(X, Y + 0.5, X_VAL, 2.5 - Y_VAL, **settings)


def test_train_models_on_samples_takes_batches_and_returns_what_mcfly_does():
    models = search.generate_models(X.shape, 3, 2, Linear, metrics=["acc", "mae"], seed=0)
    batches = [(X[n : n + 7], np.eye(3)[Y[n : n + 7]]) for n in range(0, 30, 7)]
    histories, found, losses = find_architecture.train_models_on_samples(
        batches, None, *DATA[2:], models, 3, None, False, early_stopping_patience=None
    )
    assert list(found) == ["loss", "accuracy", "mae"]
    assert losses == [each.history["val_loss"][2] for each in histories]
    assert found["mae"][1] == pytest.approx(np.abs(models[1][0].predict(X_VAL) - DATA[3]).mean())


@pytest.mark.parametrize(("size", "counts"), [(3, [1, 1, 1]), (21, [16, 4, 1])])
def test_a_subset_is_stratified_even_if_the_file_is_sorted(size, counts):
    y = np.repeat([0.0, 1, 2], [80, 20, 2])
    examples = Examples(as_series(np.arange(102)[:, None], "x"), y)
    sample, rest = examples.split(size, np.random.default_rng(0))
    assert np.bincount(sample.targets.astype(int)).tolist() == counts
    assert sorted([*sample.series.values.flat, *rest.series.values.flat]) == list(range(102))


@pytest.mark.parametrize("k", [1, 3])
def test_nearest_neighbours_by_the_definition(k):
    rng = np.random.default_rng(0)
    x, x_val = (1e4 + rng.normal(size=(n, 5, 2)).astype(np.float32) for n in (40, 25))
    y, y_val = rng.normal(size=40), rng.normal(size=25)
    near = np.square(x_val[:, None] - x).sum((2, 3)).argsort(1)[:, :k]
    error = np.square(y[near].mean(1) - y_val).mean()
    assert search.kNN_performance(x, y, x_val, y_val, k, search.Task.regression) == pytest.approx(
        error
    )
    right = np.mean(((y > 0)[near].mean(1) > 0.5) == (y_val > 0))
    assert search.kNN_accuracy(x, y > 0, x_val, y_val > 0, k) == right


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"cnn_max_filter": 3}, 'Unknown keyword "cnn_max_filter". Did you mean "cnn_max_filters"'),
        ({"model_type": "CCN"}, 'Unknown model type "CCN"'),
        ({"cnn_min_layers": 3}, "cnn_min_layers is 3, above cnn_max_layers, 2"),
        ({"metric": "acuracy"}, 'Did you mean "accuracy"'),
        ({"nr_epochs": 0}, "nr_epochs is 0"),
        ({"X_train": np.where(X[4, 2, 1] == X, np.nan, X)}, "series 4 is NaN at step 2, channel 1"),
        ({"y_train": np.ones(30)}, 'single class, "1"'),
        ({"y_train": np.eye(3)[0 * Y]}, "single class"),
        (
            {"y_train": np.where(Y == 2, np.nan, Y)},
            "y_train is NaN, infinite or missing for series 20",
        ),
        ({"y_train": Y[:-1]}, "X_train has 30 series, but y_train has 29"),
        ({"X_val": X_VAL.transpose(0, 2, 1)}, "X_val: .* time and channel axes are swapped"),
        ({"y_train": np.arange(30) * 3}, "could be classes or amounts"),
        ({"y_val": NAMES[Y_VAL]}, "labels that training has not"),
        ({"X_train": X[:, 0, 0]}, r"X_train has shape \(30,\)"),
        ({"X_train": iter([]), "y_train": None}, "X_train gives no batches"),
        ({"outputpath": __file__}, "expected search results in JSON"),
    ],
)
def test_mistakes_are_named(changes, message):
    data = dict(zip(("X_train", "y_train", "X_val", "y_val"), DATA, strict=True))
    with pytest.raises(CupressoError, match=message):
        search.find_best_architecture(**data | QUICK | changes)

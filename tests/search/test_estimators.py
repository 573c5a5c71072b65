"""The estimators, driven by scikit-learn's own tools."""

import json
import pickle

import numpy as np
import onnx
import pandas as pd
import pytest
from sklearn.base import clone, is_classifier, is_regressor
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from cupresso.errors import CupressoError
from cupresso.search import TimeSeriesClassifier, TimeSeriesRegressor
from cupresso.search.data.collection import read_collection
from cupresso.tools.caffe import main

from support.commands import run_main
from support.series import NAMES, TINY, shorten_tuning, waves

X, Y = waves()
AEON = X.transpose(0, 2, 1)
FRAMES = [pd.DataFrame(one, columns=["ax", "ay"]) for one in X]
QUICK = {"trials": 1, "ensemble": 1, "model_types": "CNN", "ranges": TINY}


@pytest.fixture(autouse=True)
def short(monkeypatch):
    shorten_tuning(monkeypatch)


LAYOUTS = {
    "array": AEON,
    "arrays": list(AEON),
    "frames": [FRAMES[0], *(frame[["ay", "ax"]] for frame in FRAMES[1:])],
    "index": pd.concat([frame[::-1] for frame in FRAMES], keys=range(30, 0, -1)),
    "cells": pd.DataFrame({name: [frame[name] for frame in FRAMES] for name in ("ay", "ax")}),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_layout_gives_the_same_series(name):
    assert np.array_equal(read_collection(LAYOUTS[name], None, ["ax", "ay"]).series.values, X)


def test_series_may_differ_in_length():
    ragged, _ = waves(is_ragged=True)
    np.testing.assert_equal(read_collection([x.T for x in ragged], None).series.each(), ragged)


def test_more_channels_than_steps_need_the_order_of_the_axes():
    with pytest.raises(CupressoError, match=r"16 channels of 2 step.* channels_first=False"):
        TimeSeriesClassifier(**QUICK).fit(X, Y)
    assert np.array_equal(read_collection(X, False).series.values, X)
    assert np.array_equal(read_collection(X, True).series.values, AEON)


def test_parameters_survive_cloning_and_an_unfitted_estimator_says_so():
    classifier = clone(TimeSeriesClassifier(budget=3).set_params(class_weight="balanced"))
    assert repr(classifier) == "TimeSeriesClassifier(budget=3, class_weight='balanced')"
    assert is_classifier(classifier)
    assert is_regressor(TimeSeriesRegressor())
    for estimator in classifier, TimeSeriesRegressor():
        with pytest.raises(NotFittedError):
            estimator.predict(AEON)


@pytest.mark.slow
def test_a_pipeline_is_cross_validated_on_a_data_frame():
    pipeline = make_pipeline(StandardScaler(), TimeSeriesClassifier(**QUICK))
    table = pd.DataFrame(X[:, :, 0]).add_prefix("t")
    pipeline.set_output(transform="pandas")
    assert cross_val_score(pipeline, table, pd.Series(NAMES[Y]), cv=2).min() > 0.9


@pytest.mark.slow
def test_a_classifier_pickles_matches_columns_and_exports_its_names(tmp_path):
    classifier = TimeSeriesClassifier(**QUICK | {"ensemble": 2}, class_weight="balanced")
    classifier = pickle.loads(pickle.dumps(classifier.fit(FRAMES, NAMES[Y])))
    assert classifier.classes_.tolist() == sorted(NAMES)
    for layout in LAYOUTS.values():
        assert np.array_equal(classifier.predict(layout), NAMES[Y])
    with pytest.raises(CupressoError, match='"ax", "heat", but needs "ax", "ay"'):
        classifier.predict([FRAMES[0].rename(columns={"ay": "heat"})])
    with pytest.raises(CupressoError, match=r"16 channel.* had 2 in fit"):
        classifier.predict(X)
    classifier.model_.save(tmp_path / "model")
    assert run_main(main, "export", f"--model={tmp_path}/model", f"--output={tmp_path}/a.onnx") == 0
    stored = {x.key: json.loads(x.value) for x in onnx.load(tmp_path / "a.onnx").metadata_props}
    assert (stored["labels"], stored["columns"]) == (sorted(NAMES), ["ax", "ay"])


@pytest.mark.slow
@pytest.mark.parametrize("y", [Y, np.column_stack([Y, 10 - Y])])
def test_a_regressor_predicts_in_the_shape_of_its_targets(y):
    regressor = TimeSeriesRegressor(**QUICK).fit(AEON, y)
    assert regressor.predict(AEON).shape == y.shape
    assert regressor.score(AEON, y) > 0.8

"""`caffe search` and `caffe predict`"""

import json
import re
from pathlib import Path

import numpy as np
import onnx
import pytest

from cupresso.protos.prototxt import read_solver
from cupresso.tools.caffe import main

from support.commands import run_main
from support.platforms import posix_only
from support.series import NAMES, shorten_tuning, ts_text, waves

X, Y = waves()
X_TEST, Y_TEST = waves(12, seed=1)
QUICK = "--trials=2", "--families=cnn", "--ensemble=2"


@pytest.fixture(autouse=True)
def files(folder, monkeypatch):
    shorten_tuning(monkeypatch)
    Path("train.ts").write_text(ts_text(X, NAMES[Y]))
    np.savez("test.npz", X=X_TEST, y=np.char.upper(NAMES[Y_TEST]))


@pytest.fixture
def caffe(capsys):
    def run(*arguments):
        return run_main(main, *arguments), *capsys.readouterr()

    return run


def test_search_then_predict(caffe):
    status, out, err = caffe(
        "search", "--train", "train.ts", "--test=test.npz", "--output=a/b", *QUICK
    )
    assert (status, out) == (0, "1-NN accuracy = 1.0000\ntest accuracy = 1.0000\n")
    assert len(err.splitlines()) < 10
    assert len(json.loads(Path("a/b/results.json").read_text())) == 2
    assert "test accuracy = 1.0000" in Path("a/b/report.html").read_text("utf-8")
    assert caffe("predict", "--model=a/b", "test.npz")[1].split() == NAMES[Y_TEST].tolist()
    first = json.loads(caffe("predict", "--model=a/b", "--json", "test.npz")[1].splitlines()[0])
    assert first["label"] == max(first["probabilities"], key=first["probabilities"].get) == "slow"


def test_the_test_file_plays_no_part_in_the_model_and_a_better_baseline_draws_a_warning(caffe):
    np.savez("noise.npz", X=np.random.default_rng(0).normal(5000, 100, X.shape), y=NAMES[Y])
    np.savez("near.npz", X=np.load("noise.npz")["X"] + 1, y=NAMES[Y])
    with pytest.MonkeyPatch.context() as patch:
        shorten_tuning(patch, 10, 1)
        _, out, _ = caffe("search", "--train=noise.npz", "--output=one", *QUICK)
        _, _, err = caffe("search", "--train=noise.npz", "--test=near.npz", "--output=two", *QUICK)
    assert "validation accuracy = " in out
    assert "1-NN beats the model" in err
    assert (
        Path("one/weights.caffemodel").read_bytes() == Path("two/weights.caffemodel").read_bytes()
    )


def test_regression_prints_the_rmse_of_what_predict_gives(caffe):
    for name, x, y in (("train.csv", X, Y), ("test.csv", X_TEST, Y_TEST)):
        header = ",".join([*(f"t{n}" for n in range(16)), "fat"])
        np.savetxt(
            name, np.column_stack([x[:, :, 0], y + 0.5]), delimiter=",", header=header, comments=""
        )
    out = caffe("search", "--train=train.csv", "--test=test.csv", "--output=out", *QUICK)[1]
    np.savetxt("new.csv", X_TEST[:, :, 0], delimiter=";")
    predicted = np.array(caffe("predict", "--model=out", "new.csv")[1].split(), float)
    error = np.sqrt(np.mean((predicted - Y_TEST - 0.5) ** 2))
    assert float(re.search(r"test RMSE = (\S+)", out)[1]) == pytest.approx(error, 1e-4)


def test_a_regression_is_compared_with_the_mean_of_the_training_targets(caffe):
    np.savez("rising.npz", X=X, y=Y + 0.5)
    np.savez("falling.npz", X=X_TEST, y=3.5 - Y_TEST)
    _, out, err = caffe("search", "--train=rising.npz", "--test=falling.npz", "--output=a", *QUICK)
    expected = np.sqrt(np.mean((3.5 - Y_TEST - 1.5) ** 2))
    assert float(re.search(r"mean RMSE = (\S+)", out)[1]) == pytest.approx(expected, 1e-5)
    assert "no better than always predicting the mean" in err
    _, out, err = caffe("search", "--train=rising.npz", "--output=a", *QUICK)
    assert ("mean RMSE" in out, "no better" in err) == (True, False)


def test_balanced_weighs_each_class_alike(caffe):
    np.savez("skewed.npz", X=X[5:20], y=Y[5:20])
    caffe("search", "--train=skewed.npz", "--output=out", "--balanced", *QUICK)
    assert json.loads(Path("out/model.json").read_text())["recipe"]["class_weights"] == [1.5, 0.75]


@pytest.mark.parametrize(
    ("arrays", "flag", "message"),
    [
        ({"X": X_TEST.transpose(0, 2, 1), "y": NAMES[Y_TEST]}, "--test", "axes are swapped"),
        ({"X": X, "y": 0 * Y}, "--train", "a single class"),
        ({"X": X, "y": Y[1:]}, "--train", "30 series, but .* 29 labels"),
        ({"X": X * np.nan, "y": Y}, "--train", "series 0 is NaN"),
        ({"X": X}, "--train", "no labels"),
        ({"a": X}, "--train", "one array X"),
    ],
)
def test_a_mistake_ends_it_before_anything_is_written(caffe, arrays, flag, message):
    np.savez("bad.npz", **arrays)
    status, _, err = caffe("search", "--train=train.ts", f"{flag}=bad.npz", "--output=out")
    assert status == 1
    assert re.search(f"bad.npz.*{message}", err)
    assert not Path("out").exists()


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}


@pytest.mark.parametrize(
    "name",
    [
        "data.txt",
        "data.h5",
        "solver.prototxt",
        "model.json",
        "results.json",
        "report.html",
        "study.log",
    ],
)
def test_a_search_refuses_at_once_to_replace_a_file_of_the_users(caffe, name):
    Path(name).write_text('[{"modeltype": "CNN"}]')
    before = contents(".")
    status, _, err = caffe("search", "--train=train.ts", "--output=.", *QUICK)
    assert (status, contents(".")) == (1, before)
    assert f"{name} already exists" in err


def test_a_search_does_not_replace_its_training_file(caffe):
    np.savetxt("data.txt", np.column_stack([Y, X[:, :, 0]]))
    status, _, err = caffe("search", "--train=data.txt", "--output=.", *QUICK)
    assert status == 1
    assert "data.txt: this is an input too" in err


def test_a_model_moves_with_its_data_and_only_its_own_search_replaces_it(caffe):
    def search(train, output):
        return caffe("search", f"--train={train}", f"--output={output}", *QUICK)

    np.savez("other.npz", X=X, y=NAMES[1 - Y])
    search("train.ts", "model")
    Path("model").rename("moved")
    search("other.npz", "model")
    files = "--model=moved/train_test.prototxt", "--weights=moved/weights.caffemodel"
    assert "] accuracy = 1\n" in caffe("test", *files, "--iterations=30")[2]
    assert read_solver("moved/solver.prototxt").message.net == str(
        Path("moved/train_test.prototxt").resolve()
    )

    assert caffe("export", "--model=moved", "--output=model.onnx")[0] == 0
    (labels,) = onnx.load("model.onnx").metadata_props
    assert (labels.key, json.loads(labels.value)) == ("labels", sorted(NAMES))

    assert search("train.ts", "moved")[0] == 0
    Path("moved/study.log").unlink()
    with open("model/solver.prototxt", "a") as file:
        file.write("# tuned by hand")
    before = contents("moved"), contents("model")
    assert "not from a search of other.npz" in search("other.npz", "moved")[2]
    assert "solver.prototxt already exists" in search("other.npz", "model")[2]
    assert (contents("moved"), contents("model")) == before


@posix_only("symbolic links for every user")
def test_a_study_needs_no_symbolic_link_and_outlives_one_that_a_kill_has_left(caffe, monkeypatch):
    Path("out").mkdir()
    Path("out/study.log.lock").symlink_to("out/study.log")
    monkeypatch.delattr("os.symlink")
    assert caffe("search", "--train=train.ts", "--output=out", *QUICK, "--ensemble=0")[0] == 0

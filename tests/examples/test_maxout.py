"""The maxout nets against the paper's and the replication's figures, and their scripts."""

import logging
import os
import re
import runpy
import shutil
import subprocess
import sys

import numpy as np
import pytest

import caffe
from cupresso.engine.solver.schedules import Schedule
from cupresso.engine.solver.solver import Solver
from cupresso.formats.databases.database import open_database
from cupresso.formats.databases.datum import decode_batch
from cupresso.formats.datasets.sample import mnist_sample
from cupresso.protos.prototxt import parse_solver, read_solver

from support.backends import backend_named
from support.nets import assert_close
from support.training import ROOT, write_images, write_noise

MNIST, CIFAR = ROOT / "examples/mnist/maxout", ROOT / "examples/cifar10/maxout"
SOLVERS = sorted(
    str(path.relative_to(ROOT)) for x in (MNIST, CIFAR) for path in x.glob("*_solver*")
)


def shrunk(text):
    """For a training set of 600 digits and a test set of 100."""
    return re.sub(r"50[_,]?000\b", "500", re.sub(r"60_000", "600", re.sub(r"10_000", "100", text)))


@pytest.fixture
def checkout(folder):
    """With 600 of the embedded digits for training, and with no test set."""
    shutil.copytree(MNIST, "examples/mnist/maxout", ignore=shutil.ignore_patterns("runs"))
    shutil.copytree(CIFAR, "examples/cifar10/maxout", ignore=shutil.ignore_patterns("*_iter_*"))
    shutil.copy(MNIST.parent / "train_maxout.sh", "examples/mnist")
    for path in folder.glob("examples/mnist/maxout/*.*"):
        path.write_text(shrunk(path.read_text()).replace("test_iter: 100", "test_iter: 1"))
    write_images("examples/mnist/mnist_train_lmdb", *(x[:600] for x in mnist_sample()))
    return folder


@pytest.mark.parametrize("path", SOLVERS)
def test_a_solver_is_built_with_no_warning_and_no_test_digit(path, checkout, caplog):
    for part in ("train", "test"):
        write_noise(f"examples/cifar10/whitened_{part}_lmdb", 2, (3, 32, 32))
    solver = Solver(read_solver(path), backend_named("reference"), path)
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
    # The first three are the paper's counts. The last four follow from the replication's table.
    sizes = {"paper_mlp": 1_233_610, "paper_conv": 471_994, "cifar10": 16_247_830}
    inputs = {"conv_755": 625, "conv_555": 729, "conv_533_solver": 961, "conv_533_pad2": 841}
    for name in (name for name in sizes if name in path):
        assert sum(blob.size for blob in solver.net.parameters) == sizes[name]
    for name in (name for name in inputs if name in path):
        assert solver.net.parameters[-2].shape == (10, inputs[name])


def test_the_papers_schedule_reaches_the_rate_and_momentum_of_its_second_stage():
    """The authors' second stage starts where their first was best, after 243 epochs."""
    schedule = Schedule(read_solver(MNIST / "paper_mlp_solver.prototxt"))
    found = schedule.rate(243 * 500), schedule.momentum(243 * 500)
    assert found == pytest.approx((0.0615083, 0.694377), rel=1e-3)


def test_the_short_mlp_schedule_continues_where_its_first_stage_ends():
    first, second = (
        read_solver(MNIST / f"paper_mlp_short_solver{end}.prototxt") for end in ("", "_continue")
    )
    before, after, end = Schedule(first), Schedule(second), first.message.max_iter
    found = after.rate(0), after.momentum(0)
    assert found == pytest.approx((before.rate(end), before.momentum(end)), rel=1e-3)
    assert after.rate(second.message.max_iter) == 0


def train_maxout(*arguments):
    environment = os.environ | {"PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"}
    command = ["examples/mnist/train_maxout.sh", *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


@pytest.mark.slow
def test_the_stages_run_singly_and_only_the_last_reads_the_test_set(checkout):
    for path in checkout.glob("examples/mnist/maxout/paper_mlp_solver*"):
        text = re.sub(r"(test_interval|display): \d+", r"\1: 50", path.read_text())
        path.write_text(re.sub(r"max_iter: \d+", "max_iter: 900", text))
    early = train_maxout("paper_mlp", "test")
    assert (early.returncode, early.stderr.count("\n")) == (1, 1)
    assert 'no results of "continue"' in early.stderr
    for stages in (["train"], ["validate", "continue"]):
        result = train_maxout("paper_mlp", *stages, "--cpu")
        assert result.returncode == 0, result.stderr
        assert "test accuracy" not in result.stdout

    runs = checkout / "examples/mnist/maxout/runs"
    log = (runs / "paper_mlp_seed1_train.log").read_text()
    accuracy, best = re.findall(r"Best accuracy so far: (\S+), at step (\d+)", log)[-1]
    assert f"{float(accuracy):.4f}" in result.stdout.splitlines()[2]
    second = parse_solver((runs / "paper_mlp_seed1_continue_solver.prototxt").read_text()).message
    expected = 0.1 * 0.999996 ** int(best), 0.5 + 0.2 * int(best) / 125_000
    assert (second.base_lr, second.momentum) == pytest.approx(expected, rel=1e-4)
    assert "Stopping: loss has reached its target" in result.stderr

    images, labels = (x[600:700] for x in mnist_sample())
    write_images("examples/mnist/mnist_test_lmdb", images, labels)
    *_, row, last = train_maxout("paper_mlp", "test").stdout.splitlines()
    weights = max(runs.glob("*_continue_iter_*.caffemodel"), key=os.path.getmtime)
    scores = caffe.Net(second.net, caffe.TEST, weights=str(weights)).forward()
    assert last == f"test accuracy = {scores['accuracy']:.4f}"
    assert f"{scores['loss']:.4f}" in row
    assert "test" not in train_maxout("paper_mlp", "train").stdout


@pytest.mark.slow
def test_an_interrupted_stage_resumes_to_the_same_weights(checkout):
    path = checkout / "examples/mnist/maxout/paper_mlp_solver.prototxt"
    text = re.sub(r"(test_interval|display): \d+", r"\1: 2", path.read_text())
    path.write_text(re.sub(r"max_iter: \d+", "max_iter: 60", text))
    assert train_maxout("paper_mlp", "train", "--cpu").returncode == 0
    runs = checkout / "examples/mnist/maxout/runs"
    final = runs / "paper_mlp_seed1_train_iter_60.caffemodel"
    expected = final.read_bytes()
    for lost in (final, final.with_suffix(".solverstate"), runs / "paper_mlp_seed1.json"):
        lost.unlink()
    resumed = train_maxout("paper_mlp", "train", "--cpu", "--resume")
    assert re.search(r"Resuming from .*_iter_40\.solverstate", resumed.stderr)
    assert final.read_bytes() == expected
    assert "Starting Optimization" not in train_maxout("paper_mlp", "train", "--resume").stderr


@pytest.fixture
def ablation(checkout):
    return runpy.run_path(str(checkout / "examples/mnist/maxout/ablate.py"))


@pytest.mark.slow
def test_each_variant_of_the_ablation_trains_differently_and_needs_no_test_digit(
    checkout, ablation
):
    path = checkout / "examples/mnist/maxout/paper_mlp_solver.prototxt"
    text = path.read_text().replace("test_interval: 500", "test_interval: 30")
    path.write_text(text.replace("final_momentum_iter: 125000", "final_momentum_iter: 150"))
    weights = set()
    for variant in ablation["variants_of"]("paper_mlp"):
        solver = ablation["make_solver"]("paper_mlp", variant, 1)
        errors = ablation["train"](solver, variant, 20)
        assert (len(errors), solver.iter) == (4 + 1, (20 + 2) * 30)
        assert max(errors) < 30
        assert solver.momentum == pytest.approx(0.7)
        weights.add(solver.net.params["scores"][0].data.tobytes())
    assert len(weights) == 3


def test_the_ablation_ties_each_bias_of_the_convnet_and_changes_no_first_weight(ablation):
    untied, tied = (
        ablation["make_solver"]("paper_conv", variant, 1).net.params
        for variant in ("recipe", "tied_biases")
    )
    for number, side in ((1, 21), (2, 9), (3, 6)):
        assert untied[f"bias{number}"][0].data.shape == (96, side, side)
        assert tied[f"bias{number}"][0].data.shape == (96,)
    for name in ("conv1", "conv2", "conv3", "scores"):
        np.testing.assert_array_equal(tied[name][0].data, untied[name][0].data)


def test_the_ablation_refuses_a_variant_that_the_net_lacks(ablation, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["ablate.py", "paper_mlp", "--variants", "tied_biases"])
    with pytest.raises(SystemExit):
        ablation["main"]()
    assert 'paper_mlp has no variant "tied_biases"' in capsys.readouterr().err


def test_whitening_follows_the_formula_and_is_fitted_on_the_training_set(folder, monkeypatch):
    raw = [
        write_noise(f"cifar10_{part}_lmdb", n, (3, 2, 2))[0]
        for part, n in (("train", 90), ("test", 7))
    ]
    whiten = runpy.run_path(str(CIFAR / "whiten.py"))["main"]
    monkeypatch.setattr(sys, "argv", ["whiten.py", "."])
    for _ in range(2):  # It replaces what it has written.
        whiten()
    train, test = (x.reshape(-1, 12) - x.mean((1, 2, 3))[:, None] for x in raw)
    train, test = (55 * x / np.linalg.norm(x, axis=1)[:, None] for x in (train, test))
    _, values, axes = np.linalg.svd((train - train.mean(0)) / np.sqrt(90))
    expected = (test - train.mean(0)) @ axes.T / np.sqrt(values**2 + 0.1) @ axes
    images, labels = decode_batch(open_database("whitened_test_lmdb", None).read(None, 7)[0])
    assert_close(images.reshape(7, 12), expected, 1e-4)
    assert labels.tolist() == [0, 1, 2, 0, 1, 2, 0]

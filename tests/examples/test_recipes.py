"""The prototxt files and scripts in examples/, on generated data."""

import logging
import os
import re
import subprocess

import numpy as np
import pytest

from cupresso.engine.solver.solver import Solver
from cupresso.formats.models.blobs import write_mean
from cupresso.protos.prototxt import read_net, read_solver

from support.backends import backend_named
from support.nets import build_net
from support.platforms import posix_only
from support.real_caffe import Job, run_jobs
from support.training import ROOT, weights_of, write_noise

EXAMPLES = ROOT / "examples"
# The demo and cifar10_fast have tests of their own, and some of their layers are unknown to Caffe.
FILES = sorted(
    path.relative_to(ROOT).as_posix()
    for name in ("cifar10", "mnist")
    for path in (EXAMPLES / name).glob("*.prototxt")
    if not path.name.startswith(("demo_", "cifar10_fast"))
)
SOLVERS = [path for path in FILES if "solver" in path]
DEPLOYED = [path for path in FILES if 'type: "Input"' in (ROOT / path).read_text()]
SCRIPTS = sorted(path.relative_to(ROOT).as_posix() for path in EXAMPLES.glob("*/train_*.sh"))
SCRIPTS.remove("examples/mnist/train_maxout.sh")  # These two have tests of their own.
SCRIPTS.remove("examples/cifar10/train_fast.sh")


@pytest.fixture(scope="module")
def small_copy(tmp_path_factory):
    """The examples with noise for data, batches of 4, one batch to a test, and no GPU."""
    root = tmp_path_factory.mktemp("examples")
    for name, shape in (("cifar10", (3, 32, 32)), ("mnist", (1, 28, 28))):
        (root / "examples" / name).mkdir(parents=True)
        for part in ("train", "test"):
            write_noise(root / "examples" / name / f"{name}_{part}_lmdb", 12, shape, 10)
    write_mean(root / "examples/cifar10/mean.binaryproto", np.full((3, 32, 32), 127.5))
    for path in FILES:
        text = re.sub(r"batch_size: \d+", "batch_size: 4", (ROOT / path).read_text())
        text = re.sub(r"test_iter: \d+", "test_iter: 1", text)
        (root / path).write_text(text.replace("solver_mode: GPU", "solver_mode: CPU"))
    return root


@pytest.mark.parametrize("backend", ["reference", pytest.param("cpu", marks=pytest.mark.slow)])
@pytest.mark.parametrize("path", SOLVERS)
def test_a_solver_tests_and_moves_every_parameter(path, backend, small_copy, monkeypatch, caplog):
    monkeypatch.chdir(small_copy)
    source = read_solver(path)
    source.message.random_seed = 1
    solver = Solver(source, backend_named(backend), path)
    before = weights_of(solver.net)
    for _ in range(2):
        solver.step()
    for name, array in weights_of(solver.net).items():
        assert np.isfinite(array).all(), name
        assert (array != before[name]).any(), name
    assert len(solver.scores) == len(source.message.test_iter) > 0
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.mark.parametrize("path", DEPLOYED)
def test_a_deployed_net_takes_the_weights_of_its_training_net(path, small_copy, monkeypatch):
    monkeypatch.chdir(small_copy)

    def shapes(path):
        net = build_net((small_copy / path).read_text(), phase="TEST")
        return {x.name: [blob.shape for blob in x.blobs] for x in net.layers if x.blobs}

    assert shapes(path) == shapes(path.replace(".prototxt", "_train_test.prototxt"))


@pytest.mark.parametrize("path", SOLVERS)
def test_a_test_sees_the_whole_test_set_once(path):
    solver = read_solver(ROOT / path).message
    layers = read_net(ROOT / solver.net).message.layer
    (source,) = [x.data_param for x in layers if x.data_param.source.endswith("_test_lmdb")]
    assert solver.test_iter[-1] * source.batch_size == 10_000


@pytest.mark.parametrize("path", SCRIPTS)
@posix_only("a shell")
def test_each_stage_of_a_script_resumes_what_the_last_one_saved(path, folder):
    """A stand-in for tools/train prints its arguments."""
    for name, text in ((path, (ROOT / path).read_text()), ("tools/train", '#!/bin/sh\necho "$@"')):
        (folder / name).parent.mkdir(parents=True)
        (folder / name).write_text(text)
        (folder / name).chmod(0o755)
    assert os.access(ROOT / path, os.X_OK)
    output = subprocess.check_output([folder / path, "--cpu"], cwd="tools", text=True)
    assert output
    resumes = []
    for line in output.splitlines():
        first, *rest = line.split()
        assert rest == [*resumes, "--cpu"]
        solver = read_solver(ROOT / first.removeprefix("--solver=")).message
        ending = ".h5" if solver.snapshot_format == solver.HDF5 else ""
        state = f"{solver.snapshot_prefix}_iter_{solver.max_iter}.solverstate{ending}"
        resumes = [f"--snapshot={state}"]


def test_the_table_of_examples_names_every_script():
    page = (ROOT / "docs" / "examples.md").read_text(encoding="utf-8")
    assert [path for path in SCRIPTS if os.path.basename(path) not in page] == []


@pytest.mark.caffe
def test_real_caffe_runs_every_file(small_copy):
    train = "solver = caffe.get_solver(path); solver.step(2); results['steps'] = solver.iter"
    predict = "results['prob'] = caffe.Net(path, caffe.TEST).forward()['prob'].copy()"
    jobs = [Job(train, {"path": path}) for path in SOLVERS]
    jobs += [Job(predict, {"path": path}) for path in DEPLOYED]
    results = run_jobs(jobs, small_copy)
    assert [result["steps"] for result in results[: len(SOLVERS)]] == [2] * len(SOLVERS)
    assert all(result["prob"].shape[1] == 10 for result in results[len(SOLVERS) :])
    trained = {read_solver(ROOT / path).message.net for path in SOLVERS}
    assert {*SOLVERS, *DEPLOYED, *trained} == set(FILES)

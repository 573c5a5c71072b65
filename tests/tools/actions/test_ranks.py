"""`caffe train` on two real MPI ranks of this machine."""

import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import pytest

from cupresso.engine.solver.snapshots import read_snapshot
from cupresso.tools.actions import ranks
from cupresso.tools.caffe import main

from support import comparisons
from support.commands import run_main
from support.gpu import emulated_environment
from support.nets import assert_close, layer
from support.training import (
    assert_identical,
    damaged_record,
    data_layer,
    dense,
    loss_layer,
    small_net,
    solver_text,
    weights_in,
    write_images,
    write_noise,
)

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("folder")]

BIN = Path(sys.executable).parent
TRAIN = [BIN / "caffe", "train", "--solver=solver.prototxt"]
TWO = [BIN / "mpiexec", "-launcher", "fork", "-iface", "lo", "-n", "2", *TRAIN]


def train(*flags, command=TWO, environment=None, code=0):
    result = subprocess.run(
        [*command, *flags], env=environment, capture_output=True, text=True, timeout=240
    )
    assert result.returncode == code, result.stderr
    return result.stderr


def test_two_ranks_match_one_process_at_twice_the_batch():
    """The net is smooth, since rounding, which differs between processors, could tip a maximum."""
    comparisons.write_lenet()
    net = Path("examples/mnist/lenet_train_test.prototxt").read_text()
    net = net.replace("pool: MAX", "pool: AVE").replace('"ReLU"', '"TanH"')
    settings = {"base_lr": 0.01, "max_iter": 10, "clip_gradients": 1, "display": 10}
    Path("solver.prototxt").write_text(solver_text(test_iter=1, test_interval=10, **settings))
    Path("net.prototxt").write_text(net.replace("batch_size: 64", "batch_size: 32"))
    log, together = train(), weights_in("run_iter_10.caffemodel")
    assert log.count("Iteration 10, Testing net") == log.count("Snapshotting solver state") == 1
    assert "Gradient clipping" in log
    Path("net.prototxt").write_text(net)
    assert run_main(main, *TRAIN[1:]) == 0
    assert_close(together, weights_in("run_iter_10.caffemodel"), 1e-5)


def test_two_ranks_resume_exactly_with_dropout_crops_and_recurrent_state():
    write_noise("db")
    net = small_net(random=True).partition('layer { name: "scores"')[0]
    ones = "dummy_data_param { shape { dim: [4, 4] } data_filler { value: 1 } }"
    units = 'recurrent_param { num_output: 3 weight_filler { type: "xavier" } }'
    net += layer("DummyData", ones, "", "on", "on") + layer("LSTM", units, "pool on", "h", "h")
    Path("net.prototxt").write_text(net + dense("scores", "h") + loss_layer("scores"))
    Path("solver.prototxt").write_text(solver_text(snapshot=3, random_seed=None, iter_size=2))
    train()
    unbroken = weights_in("run_iter_6.caffemodel")
    train("--snapshot=run_iter_3.solverstate")
    assert_identical(weights_in("run_iter_6.caffemodel"), unbroken)


def test_a_watch_stops_all_ranks():
    write_noise("db")
    Path("net.prototxt").write_text(small_net())
    watch = 'watch { maximize: "accuracy" patience: 2 }'
    Path("solver.prototxt").write_text(
        solver_text(watch, max_iter=10**6, test_iter=2, test_interval=3)
    )
    assert "Stopping: " in train()
    assert read_snapshot("run_best.solverstate")


def test_a_bad_label_on_rank_1_ends_the_job_before_a_snapshot():
    images, labels = write_noise("good")
    write_images("db", images, [*labels[:5], 9, *labels[6:]])
    Path("net.prototxt").write_text(data_layer() + dense("scores", "data") + loss_layer("scores"))
    Path("solver.prototxt").write_text(solver_text(snapshot=1))
    assert re.search("Rank 1: .* label 9 is out of range", train(code=1))
    assert not list(Path().glob("run_*"))


@pytest.mark.parametrize("record", [17, 21], ids=["rank 0", "rank 1"])
def test_a_bad_record_on_either_rank_leaves_a_snapshot_that_resumes_exactly(record):
    Path("net.prototxt").write_text(small_net(random=True))
    Path("solver.prototxt").write_text(solver_text())
    write_noise("db", 40)
    train()
    unbroken = weights_in("run_iter_6.caffemodel")
    with damaged_record("db", record):
        assert "Datum" in train(code=1)
    train("--snapshot=run_iter_2.solverstate")
    assert_identical(weights_in("run_iter_6.caffemodel"), unbroken)


@pytest.mark.parametrize(("name", "is_failure"), [("SIGKILL", True), ("SIGTERM", False)])
def test_a_signal_to_rank_1_ends_the_job_and_the_last_snapshot_is_whole(name, is_failure):
    write_noise("db")
    Path("net.prototxt").write_text(small_net())
    Path("solver.prototxt").write_text(solver_text(max_iter=10**7, snapshot=20, base_lr=1e-4))
    noting = ["sh", "-c", 'echo $$ > pid$PMI_RANK; exec "$@"', "sh"]
    with subprocess.Popen([*TWO[:-3], *noting, *TRAIN], stderr=subprocess.PIPE, text=True) as job:
        try:
            assert any("run_iter_60.solverstate" in line for line in job.stderr)
            os.kill(int(Path("pid1").read_text()), getattr(signal, name))
            start = time.monotonic()
            job.communicate(timeout=30)
        finally:
            job.kill()
    assert (bool(job.returncode), time.monotonic() - start < 30) == (is_failure, True)
    newest = max(Path().glob("run_iter_*.solverstate"), key=lambda x: int(x.stem.split("_")[-1]))
    assert read_snapshot(str(newest))[0].state.iteration >= 40


@pytest.mark.parametrize("gpus", ["0,1", "all"])
def test_several_gpus_start_their_own_ranks(gpus):
    write_noise("db")
    Path("net.prototxt").write_text(small_net())
    Path("solver.prototxt").write_text(solver_text())
    train()
    expected = weights_in("run_iter_6.caffemodel")
    log = train(f"--gpu={gpus}", command=TRAIN, environment=emulated_environment())
    assert "Training on 2 ranks" in log
    assert "Using GPUs 0" in log
    assert_close(weights_in("run_iter_6.caffemodel"), expected, 1e-5)


def test_without_mpi4py_the_ranks_do_not_each_train_alone(monkeypatch, caplog):
    monkeypatch.setenv("PMI_SIZE", "2")
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    assert run_main(main, *TRAIN[1:]) == 1
    assert 'the extra "mpi"' in caplog.text


def test_the_tasks_of_an_srun_without_mpi_say_that_they_train_alone(monkeypatch, caplog):
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "4")
    with ranks.joined_process_group() as process_group:
        assert process_group.size == 1
    assert "4 tasks without MPI" in caplog.text


def test_on_windows_the_launcher_is_waited_for_and_its_exit_code_passed_on(monkeypatch):
    Path("launcher").write_text(
        '#!/bin/sh\necho "$2 $OMPI_ALLOW_RUN_AS_ROOT $OMPI_MCA_hwloc_base_binding_policy" > seen\n'
        "exit 3\n"
    )
    Path("launcher").chmod(0o700)
    monkeypatch.setenv("OMPI_MCA_hwloc_base_binding_policy", "socket")
    monkeypatch.setattr(ranks.shutil, "which", lambda *_, **__: "./launcher")
    monkeypatch.setattr(ranks, "signal", mock.Mock())
    monkeypatch.setattr(ranks.os, "execve", mock.Mock())
    with mock.patch.object(sys, "platform", "win32"), pytest.raises(SystemExit, match="3"):
        ranks.relaunch(2)
    assert Path("seen").read_text() == "2 1 socket\n"

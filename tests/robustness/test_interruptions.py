"""Kills, full disks and vanishing folders. KILLS sets how many kills there are."""

import errno
import os
import random
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from cupresso.engine.solver import snapshots
from cupresso.errors import CupressoError
from cupresso.formats import atomic
from cupresso.tools.caffe import main

from support.commands import run_main
from support.training import (
    assert_identical,
    build_solver,
    dense,
    small_net,
    solver_text,
    weights_in,
    write_noise,
)

BIN = Path(sys.executable).parent
AUTO = "train", "--solver=solver.prototxt", "--snapshot=auto"
# A wide layer, so that snapshots take most of a run's time.
WIDE = small_net(random=True).replace(
    dense("scores", "pool"), dense("wide", "pool", 4000) + dense("scores", "wide")
)


@pytest.fixture(autouse=True)
def files(folder):
    write_noise("db")
    Path("net.prototxt").write_text(small_net(random=True))


def train(*flags, **settings):
    Path("solver.prototxt").write_text(solver_text(**settings))
    return run_main(main, *AUTO, *flags)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["BINARYPROTO", "HDF5"])
def test_a_job_that_is_killed_again_and_again_ends_with_the_bits_of_an_unbroken_one(kind):
    Path("net.prototxt").write_text(WIDE)
    settings = {"snapshot_format": kind, "base_lr": 1e-4, "test_iter": 1, "test_interval": 3}
    Path("solver.prototxt").write_text(solver_text(max_iter=10**6, snapshot=1, **settings))
    rng, reached, inside = random.Random(kind), 0, 0
    for _ in range(kills := int(os.environ.get("KILLS", 20)) // 2):
        with subprocess.Popen([BIN / "caffe", *AUTO], stderr=subprocess.PIPE, text=True) as job:
            log = ""
            while "Snapshotting solver state" not in log:
                log += (line := job.stderr.readline())
                assert line, log
            time.sleep(rng.random() * 0.05)
            job.kill()
        assert "Skipping a damaged" not in log
        assert f"Resuming from run_iter_{reached}." in log if reached else "afresh" in log
        steps = [int(x.name.split("_")[2].split(".")[0]) for x in Path().glob("run_iter_*.sol*")]
        reached = max(steps, default=0)
        unfinished = [*Path().glob(".run_*"), *Path().glob(f"run_iter_{reached + 1}.*")]
        inside += bool(unfinished)
        for path in (
            *Path().glob(".run_*"),
            *(x for n in steps if n < reached - 1 for x in Path().glob(f"run_iter_{n}.*")),
        ):
            path.unlink()
    print(f"{inside} of {kills} kills fell inside a snapshot, and the job reached step {reached}")
    assert inside
    assert train(max_iter=reached + 3, **settings) == 0
    assert train(max_iter=reached + 3, snapshot_prefix="whole", **settings) == 0
    ends = (next(Path().glob(f"{x}_iter_{reached + 3}.caffemodel*")) for x in ("run", "whole"))
    assert_identical(*map(weights_in, ends))


def test_auto_starts_afresh_then_resumes_and_passes_over_damage(caplog):
    assert train(snapshot=2) == 0
    assert "starts afresh" in caplog.text
    expected = weights_in("run_iter_6.caffemodel")
    Path("run_iter_6.solverstate").write_bytes(Path("run_iter_6.solverstate").read_bytes()[:-40])
    Path("run_iter_4.caffemodel").unlink()
    assert train("--weights=run_iter_6.caffemodel", snapshot=2) == 0
    assert (caplog.text.count("Skipping a damaged"), "from run_iter_2." in caplog.text) == (2, True)
    assert_identical(weights_in("run_iter_6.caffemodel"), expected)


def test_auto_follows_the_latest_run_and_not_a_longer_one_before_it(caplog):
    build_solver(max_iter=9).solve()
    os.utime("run_iter_9.solverstate", (0, 0))
    build_solver(max_iter=3, base_lr=0.01).solve()
    assert train() == 0
    assert "Resuming from run_iter_3." in caplog.text


def test_auto_does_not_start_afresh_over_a_later_versions_snapshot(monkeypatch, caplog):
    with monkeypatch.context() as patch:
        patch.setattr(snapshots, "RESUME_VERSION", 99)
        build_solver().solve()
    assert train() == 1
    assert "a later version" in caplog.text


@pytest.mark.parametrize("kind", ["BINARYPROTO", "HDF5"])
@pytest.mark.parametrize("flushes", range(3))
def test_a_disk_that_fills_up_loses_no_earlier_snapshot(kind, flushes, monkeypatch, caplog):
    assert train(max_iter=3, snapshot_format=kind) == 0
    before, left = {x: x.read_bytes() for x in Path().glob("run_*")}, [None] * flushes

    def flush(path):
        if not left:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        left.pop()

    with monkeypatch.context() as patch:
        patch.setattr(atomic, "_flush", flush)
        assert train(snapshot_format=kind) == 1
    assert "cannot be written: No space left on device" in caplog.messages[-1]
    assert ({x: x.read_bytes() for x in before}, list(Path().glob(".run*"))) == (before, [])
    assert train(snapshot_format=kind) == 0


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["BINARYPROTO", "HDF5"])
def test_a_write_that_the_system_cuts_short_is_one_message(kind):
    import resource  # which Windows lacks

    Path("net.prototxt").write_text(WIDE)
    assert train(max_iter=3, snapshot_format=kind, base_lr=1e-4) == 0
    Path("solver.prototxt").write_text(solver_text(snapshot_format=kind, base_lr=1e-4))
    before = sorted(Path().iterdir())
    result = subprocess.run(
        [BIN / "caffe", *AUTO, "--minloglevel=2"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000)),
        capture_output=True,
        text=True,
    )
    (message,) = result.stderr.splitlines()
    assert (result.returncode, sorted(Path().iterdir())) == (1, before)
    assert "run_iter_6.caffemodel" in message


def test_a_folder_that_vanishes_is_made_anew_or_named(caplog):
    solver = build_solver(snapshot=1, snapshot_prefix="out/run")
    solver.step()
    shutil.rmtree("out")
    solver.step()
    assert "has vanished" in caplog.text
    Path("out").rename("moved")
    Path("out").touch()
    with pytest.raises(CupressoError, match='cannot write snapshots to "out"'):
        solver.step()
    build_solver().restore("moved/run_iter_2.solverstate")


@pytest.mark.slow
def test_a_killed_converter_leaves_nothing_under_the_final_name():
    script = """
import os, signal
from cupresso.formats.databases.database import new_database
with new_database("new", 1) as put:
    for number in range(12):
        put(b"%02d" % number, bytes(1 << 20))
    os.kill(os.getpid(), signal.SIGKILL)
"""
    assert subprocess.run([sys.executable, "-Pc", script]).returncode == -9
    assert not Path("new").exists()
    assert next(Path().glob(".new.*/data.mdb")).stat().st_size > 1 << 20

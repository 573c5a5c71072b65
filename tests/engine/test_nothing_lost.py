"""Runs that share a prefix, cannot save, meet a bad record or are resumed."""

import json
import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest

from cupresso.engine.solver.snapshots import read_snapshot
from cupresso.engine.solver.solver import Solver
from cupresso.errors import CupressoError
from cupresso.formats.models import blobs
from cupresso.tools.caffe import main

from support.commands import run_main
from support.nets import layer
from support.training import (
    assert_identical,
    build_solver,
    damaged_record,
    data_layer,
    dense,
    small_net,
    solver_text,
    weights_of,
    write_noise,
)


@pytest.fixture(autouse=True)
def files(folder):
    write_noise("db", 40)
    Path("net.prototxt").write_text(small_net(random=True))


def seeds_of(pattern):
    return Counter(read_snapshot(str(x))[0].state.resume.seed for x in Path().rglob(pattern))


def test_jobs_that_share_a_prefix_at_once_keep_every_pair():
    solvers = [build_solver(random_seed=seed) for seed in range(3)]

    def take_snapshots(solver):
        for solver.iteration in range(12):
            solver.snapshot()

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(take_snapshots, solvers))
    assert seeds_of("*.solverstate") == dict.fromkeys(range(3), 12)
    assert not list(Path().glob(".*"))


def test_a_run_replaces_its_own_pair_but_not_one_that_has_taken_its_place():
    first, second = build_solver(random_seed=1), build_solver(random_seed=2)
    for solver in (first, first, second, first):
        solver.snapshot()
    assert seeds_of("*.solverstate") == {1: 2, 2: 1}


@pytest.mark.parametrize(
    ("settings", "refused"),
    [
        ({}, None),
        ({"type": "Adam"}, "solverstate"),
        ({"snapshot_diff": True}, "caffemodel"),
        ({"type": "Adam", "snapshot_format": "HDF5"}, None),
    ],
)
def test_what_a_binary_proto_cannot_hold_is_refused_at_the_start(monkeypatch, settings, refused):
    solver = build_solver(**settings)
    size = sum(x.nbytes for x in weights_of(solver.net).values())
    monkeypatch.setattr(blobs, "MAX_PROTO_BYTES", (16 << 20) + size)
    if refused:
        with pytest.raises(CupressoError, match=f"{refused}: .* Set snapshot_format: HDF5"):
            solver.solve()
    else:
        solver.solve()
    assert solver.iteration == (0 if refused else 6)


def test_a_disk_with_no_room_for_a_snapshot_is_refused_at_the_start(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=900, used=800))
    solver = build_solver()
    with pytest.raises(CupressoError, match="are free"):
        solver.solve()
    assert solver.iteration == 0


@pytest.mark.parametrize(
    ("settings", "reached"),
    [
        ({}, 5),
        ({"iter_size": 2, "lr_policy": "multistep", "gamma": 0.5, "stepvalue": [2, 2]}, 2),
        ({"test_iter": 4, "test_interval": 2}, 2),
    ],
    ids=["plain", "second batch", "in a test"],
)
def test_a_bad_record_leaves_a_snapshot_that_resumes_exactly(settings, reached):
    # An earlier layer has already taken its batch when the damaged one is read.
    write_noise("other")
    other = data_layer("other").replace('"data"', '"more"').replace('"label"', '"unused"')
    net = other + layer("Silence", "", "unused", "", "quiet")
    net += dense("aside", "more", 1, "loss_weight: 0.01") + small_net(random=True)
    settings = settings | {"max_iter": 8, "average_loss": 7}
    unbroken = build_solver(net, snapshot_prefix="whole", **settings)
    unbroken.solve()
    unbroken.close()
    with (
        damaged_record("db", 21),
        closing(build_solver(**settings)) as broken,
        pytest.raises(CupressoError, match="Datum"),
    ):
        broken.solve()
    resumed = build_solver(**settings)
    resumed.restore(f"run_iter_{reached}.solverstate")
    resumed.solve()
    assert_identical(weights_of(resumed.net), weights_of(unbroken.net))
    assert resumed.window.losses() == unbroken.window.losses()


@pytest.mark.parametrize("start", [2, 3, 6])
def test_metrics_after_a_resume_are_those_of_an_unbroken_run(start):
    text = solver_text(snapshot=1, display=1, test_iter=1, test_interval=3)
    Path("solver.prototxt").write_text(text)

    def train(*flags):
        assert run_main(main, "train", "--solver=solver.prototxt", "--metrics=m", *flags) == 0
        return [json.loads(line) | {"seconds": 0} for line in Path("m").read_text().splitlines()]

    unbroken = train()
    with Path("m").open("a") as file:
        file.write('{"phase": "tr')
    assert train(f"--snapshot=run_iter_{start}.solverstate") == unbroken
    assert train() == unbroken


def test_a_request_to_stop_ends_the_whole_demo(monkeypatch, capsys):
    stages = []

    def stop(solver):
        stages.append(solver)
        solver.requests.stop = True

    monkeypatch.setattr(Solver, "solve", stop)
    assert (run_main(main, "demo", "--cpu"), len(stages)) == (1, 1)
    assert "The demo was stopped" in capsys.readouterr().err

"""The best snapshot, patience and targets; and a resume with every setting that Caffe lacks."""

import os
import re
from pathlib import Path

import pytest

from cupresso.engine.solver import snapshots
from cupresso.errors import CupressoError

from support.nets import layer
from support.training import (
    assert_identical,
    build_solver,
    small_net,
    weights_in,
    weights_of,
    write_noise,
)

# w gains 1 at each iteration, so "miss" is |iteration - 5| and "hit" its negative.
WALK = (
    layer("Parameter", "parameter_param { shape { dim: 1 } }", "", "w", "w")
    + layer("Reduction", "loss_weight: -1", "w", "loss", "loss")
    + layer("Power", "include { phase: TEST } power_param { shift: -5 }", "w", "off", "off")
    + layer("AbsVal", "include { phase: TEST }", "off", "distance", "distance")
    + layer("Power", "include { phase: TEST }", "distance", "miss", "miss")
    + layer("Power", "include { phase: TEST } power_param { scale: -1 }", "distance", "hit", "hit")
    + layer("Tile", "include { phase: TEST } tile_param { axis: 0 tiles: 2 }", "w", "two", "two")
)
WALKING = {"base_lr": 1, "momentum": 0, "max_iter": 20, "test_iter": 1, "test_interval": 1}

pytestmark = pytest.mark.usefixtures("folder")


def walk(watch, state=None, **settings):
    solver = build_solver(WALK, extra=f"watch {{ {watch} }}", **WALKING | settings)
    if state:
        solver.restore(state)
    solver.solve()
    return solver.iteration


def position(path="run_best.caffemodel"):
    return weights_in(path)["w 0"].item()


@pytest.mark.parametrize(
    ("watch", "settings", "end", "best"),
    [
        ('minimize: "miss"', {}, 20, 5),
        ('maximize: "miss"', {}, 20, 20),
        ('maximize: "hit" patience: 3', {}, 8, 5),
        ('minimize: "miss" patience: 2', {"test_interval": 2}, 8, 4),  # 6 only equals 4
        ('minimize: "miss" target: 2', {}, 3, 3),
        ('maximize: "hit" target: -1.5', {}, 4, 4),
        ('minimize: "miss" target: 0', {}, 5, 5),
    ],
)
def test_where_a_run_ends_and_which_weights_are_kept(watch, settings, end, best):
    assert walk(watch, **settings) == end == position(f"run_iter_{end}.caffemodel")
    assert position() == best


@pytest.mark.parametrize("state", ["iter_3", "iter_6", "best"])
def test_a_resumed_run_stops_where_an_unbroken_one_does(state):
    walk('minimize: "miss" patience: 4', snapshot=3)
    assert walk('minimize: "miss" patience: 4', f"run_{state}.solverstate") == 9
    assert position() == 5
    assert not Path("previous/run_best.caffemodel").exists()


def test_a_stopped_run_goes_on_with_more_patience():
    walk('minimize: "miss" patience: 2')
    assert walk('minimize: "miss" patience: 6', "run_iter_7.solverstate") == 11


def test_another_runs_best_moves_aside():
    walk('minimize: "miss"')
    walk('minimize: "miss"', max_iter=2)
    assert (position(), position("previous/run_best.caffemodel")) == (2, 5)


@pytest.mark.parametrize("step", ["write_state", "replace"])
def test_the_best_pair_resumes_wherever_its_writing_is_cut_short(monkeypatch, step):
    owner = snapshots if step == "write_state" else os
    real = getattr(owner, step)

    def die_at_the_third_best(path, *rest):
        pending = Path("run_best.caffemodel.new")
        if pending.exists() and str(path).startswith("run_best") and position(pending) == 2:
            raise KeyboardInterrupt
        return real(path, *rest)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(owner, step, die_at_the_third_best)
        walk('minimize: "miss"')
    solver = build_solver(**WALKING)
    solver.restore("run_best.solverstate")
    assert solver.iteration == weights_of(solver.net)["w 0"].item() == 1 + (step == "replace")


@pytest.mark.parametrize(
    ("watch", "message"),
    [
        ('minimize: "mis"', 'test net #0 has no output "mis". Did you mean "miss"?'),
        ('minimize: "two"', '"two" has 2 values'),
        ('minimize: "miss" test_net: 1', "test net #1, which is never tested"),
        ('minimize: "miss" maximize: "hit"', "either maximize or minimize"),
        ("patience: 3", "either maximize or minimize"),
    ],
)
def test_a_watch_that_cannot_work_is_refused_before_the_first_iteration(watch, message):
    with pytest.raises(CupressoError, match=rf"solver.prototxt:\d+: .*{re.escape(message)}"):
        build_solver(WALK, extra=f"watch {{ {watch} }}", **WALKING)


@pytest.mark.parametrize("backend", ["reference", "cpu", "cuda"])
@pytest.mark.parametrize("ending", ["", ".h5"])
def test_everything_that_caffe_lacks_resumes_to_the_same_bits(backend, ending):
    write_noise("db")
    net = small_net(random=True).replace("decay_mult: 2", "decay_mult: 2 max_norm: 0.5")
    net = net.replace("backend: LMDB", "shuffle: true first_record: 2 num_records: 17")
    net = net.replace("crop_size: 6", "pad: 1 crop_size: 6")
    settings = {"lr_policy": "cosine", "min_lr": 0.01, "warmup_iter": 5, "final_momentum": 0.5}
    settings |= {"weight_decay": 0.1, "decoupled_weight_decay": True, "max_iter": 12}
    settings |= {"test_iter": 2, "test_interval": 2, "extra": 'watch { minimize: "loss" }'}
    settings |= {"snapshot": 3, "snapshot_format": "HDF5" if ending else "BINARYPROTO"}
    unbroken = build_solver(net, backend, **settings)
    unbroken.solve()
    for state in ("iter_3", "iter_6", "best"):
        resumed = build_solver(net, backend, snapshot_prefix=state, **settings)
        resumed.restore(f"run_{state}.solverstate{ending}")
        resumed.solve()
        assert_identical(weights_of(resumed.net), weights_of(unbroken.net))
        assert resumed.watch.best == unbroken.watch.best

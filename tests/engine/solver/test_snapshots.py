import logging
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from cupresso.engine.execution.executor import Executor
from cupresso.errors import CupressoError
from cupresso.formats.models.states import read_state, write_state
from cupresso.formats.models.weights import read_weights

from support.training import (
    assert_identical,
    build_solver,
    data_layer,
    dense,
    loss_layer,
    small_net,
    weights_in,
    weights_of,
    write_noise,
)

# Everything that carries state from one iteration to the next.
BUSY = {"lr_policy": "multistep", "gamma": 0.5, "stepvalue": [2, 5], "iter_size": 2}
BUSY |= {"average_loss": 4, "display": 1, "test_iter": 2, "test_interval": 3, "max_iter": 8}


@pytest.fixture(autouse=True)
def files(folder):
    write_noise("db")
    Path("net.prototxt").write_text(small_net(random=True))


@pytest.fixture(params=["BINARYPROTO", "HDF5"])
def kind(request):
    return request.param


def pair(kind, iteration, prefix="run"):
    ending = ".h5" * (kind == "HDF5")
    return [Path(f"{prefix}_iter_{iteration}.{x}{ending}") for x in ("caffemodel", "solverstate")]


def train(state=None, backend="reference", **settings):
    solver = build_solver(None, backend, **settings)
    if state:
        solver.restore(str(state))
    solver.solve()
    return weights_of(solver.net)


def figures(logged):
    """The lines that hold losses, scores and rates, less the times."""
    return [line.split("iters)")[-1] for line in logged if " = " in line]


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("stop", [3, 4])
def test_a_resumed_run_has_the_bits_and_the_log_of_an_unbroken_one(messages, kind, backend, stop):
    settings = BUSY | {"snapshot_format": kind, "random_seed": None}
    unbroken = train(None, backend, snapshot=stop, **settings)
    logged = messages()
    rest = logged[next(n for n, line in enumerate(logged) if "solver state" in line) :]
    assert_identical(train(pair(kind, stop)[1], backend, **settings), unbroken)
    assert figures(messages()) == figures(rest)


def test_the_forward_pass_after_the_last_snapshot_does_not_show_in_a_longer_run():
    train(**BUSY | {"max_iter": 3})
    assert_identical(train("run_iter_3.solverstate", **BUSY), train(**BUSY))


@pytest.mark.parametrize("passes", [9, 10], ids=["first batch", "last batch"])
def test_a_stop_during_a_test_leaves_later_scores_as_they_were(messages, monkeypatch, passes):
    train(**BUSY)
    unbroken = figures(messages())
    solver, run, calls = build_solver(**BUSY), Executor.run, []

    def run_then_stop(executor, request):
        calls.append(executor)
        solver.requests.stop = len(calls) >= passes
        return run(executor, request)

    with monkeypatch.context() as patch:
        patch.setattr(Executor, "run", run_then_stop)
        solver.solve()
    assert calls[passes - 1].net is solver.test_nets[0]
    messages()
    train(f"run_iter_{solver.iteration}.solverstate", **BUSY)
    resumed = figures(messages())
    assert len(resumed) > 9
    assert resumed == unbroken[-len(resumed) :]


@pytest.mark.parametrize("prefix", ["far/run", "renamed"])
def test_a_pair_resumes_after_a_move_even_if_another_run_has_taken_its_place(kind, prefix):
    unbroken = train(snapshot=3, snapshot_format=kind)
    Path("far").mkdir()
    for old, new in zip(pair(kind, 3), pair(kind, 3, prefix), strict=True):
        old.rename(new)
    train(snapshot=3, snapshot_format=kind, random_seed=8)
    assert_identical(train(pair(kind, 3, prefix)[1]), unbroken)


def test_another_runs_snapshots_move_aside_and_still_resume(messages, kind):
    first = train(snapshot=3, snapshot_format=kind)
    second = train(snapshot=3, snapshot_format=kind, random_seed=8)
    weights, state = pair(kind, 3)
    assert f"Moved {weights}, of another run, to {Path('previous', weights)}" in messages()
    assert (first["conv 0"] != second["conv 0"]).all()
    assert_identical(weights_in(pair(kind, 6)[0]), second)
    assert_identical(train("previous" / state, snapshot_prefix="again"), first)


def test_resuming_a_finished_run_leaves_its_snapshot_alone():
    train()
    train("run_iter_6.solverstate")
    assert not Path("previous").exists()


def test_shared_parameters_and_awkward_names_resume(kind):
    shared = 'param { name: "w" }'
    net = data_layer() + dense("a/1", "data") + dense("b", "a/1", 3, shared)
    Path("net.prototxt").write_text(net + dense("c", "b", 3, shared) + loss_layer("c"))
    unbroken = train(snapshot=3, snapshot_format=kind, base_lr=0.001)
    assert len(read_state(pair(kind, 3)[1]).history) == 5
    assert_identical(train(pair(kind, 3)[1], base_lr=0.001), unbroken)


def test_snapshot_diff_saves_the_last_step(kind):
    train(snapshot=5, snapshot_diff=True, snapshot_format=kind)
    (conv,) = (each for each in read_weights(pair(kind, 6)[0]) if each.name == "conv")
    before = weights_in(pair(kind, 5)[0])["conv 0"]
    np.testing.assert_array_equal(before - conv.blobs[0].diff, conv.blobs[0].data)


@pytest.mark.parametrize(
    ("prefix", "expected"), [(None, "solver"), ("new/", "new/solver"), ("a/b/c", "a/b/c")]
)
def test_the_prefix_defaults_to_the_solvers_name_and_its_folder_is_made(prefix, expected):
    train(snapshot_prefix=prefix, max_iter=1)
    assert all(path.is_file() for path in pair("BINARYPROTO", 1, expected))


def test_a_requested_snapshot_makes_its_folder_in_a_run_that_planned_none():
    solver = build_solver(snapshot_prefix="new/run", snapshot_after_train=False)
    solver.requests.snapshot = True
    solver.solve()
    assert sorted(Path("new").iterdir()) == pair("BINARYPROTO", 1, "new/run")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"snapshot_prefix": "net.prototxt/run"}, "cannot write snapshots"),
        ({"snapshot_format": "HDF5"}, "that of an earlier layer too"),
    ],
)
def test_a_snapshot_that_would_fail_does_so_before_the_first_iteration(settings, message):
    solver = build_solver(small_net().replace('name: "scores"', 'name: "conv"'), **settings)
    with pytest.raises(CupressoError, match=message):
        solver.solve()
    assert solver.iteration == 0


def restored(solver, path):
    """All that decides how the run goes on."""
    solver.restore(str(path))
    arrays = [*weights_of(solver.net).values()]
    arrays += map(solver.session.backend.read, solver.optimiser.arena.history)
    counters = solver.iteration, solver.optimiser.schedule.current_step, solver.session.seed
    return counters, solver.net.progress(), [array.tobytes() for array in arrays]


def damage_each(kind, which, caplog, damages):
    """How many of `damages` were refused. The others must have been harmless."""
    train(snapshot_format=kind, **BUSY)
    solver, paths = build_solver(**BUSY), pair(kind, 8)
    expected, refused = restored(solver, paths[1]), 0
    caplog.set_level(logging.WARNING, "cupresso")
    for number, content in enumerate(damages(paths[which].read_bytes())):
        paths[which].write_bytes(content)
        caplog.clear()
        try:
            outcome = restored(solver, paths[1])
        except CupressoError as error:
            assert "run_iter_8" in str(error)
            refused += 1
        else:
            # A state whose own entry has lost its name is one of Caffe's, for all a reader knows.
            assert outcome == expected or "no place in the data" in caplog.text, number
    return refused


def flips(positions):
    def damages(content):
        for position in positions(content):
            damaged = bytearray(content)
            damaged[position] ^= 1 << position % 8
            yield damaged

    return damages


@pytest.mark.parametrize("which", [0, 1], ids=["weights", "state"])
def test_a_truncated_snapshot_is_refused(caplog, kind, which):
    def damages(content):
        return [content[: len(content) * part // 20] for part in range(20)]

    assert damage_each(kind, which, caplog, damages) == 20


@pytest.mark.parametrize("which", [0, 1], ids=["weights", "state"])
def test_a_flipped_bit_is_refused_or_harmless(caplog, kind, which):
    step = 3 if kind == "BINARYPROTO" else 151
    assert damage_each(kind, which, caplog, flips(lambda content: range(0, len(content), step)))


@pytest.mark.parametrize("counter", ["iteration", "current_step"])
def test_a_changed_counter_is_damage(kind, counter):
    train(snapshot_format=kind)
    path = pair(kind, 6)[1]
    write_state(path, replace(read_state(path), **{counter: 4}), kind == "HDF5")
    with pytest.raises(CupressoError, match="this state is damaged"):
        train(path)


def test_weights_that_are_missing_or_of_another_iteration_are_refused():
    train(snapshot=3)
    shutil.move("run_iter_6.caffemodel", "run_iter_3.caffemodel")
    with pytest.raises(CupressoError, match="are missing"):
        train("run_iter_6.solverstate")
    with pytest.raises(CupressoError, match="not those saved with"):
        train("run_iter_3.solverstate")


def test_the_history_of_another_solver_type_is_refused():
    solver = build_solver()
    solver.optimiser.rule.name = "AdaGrad"
    with pytest.raises(CupressoError, match="a state of AdaGrad, but the solver is SGD"):
        train(solver.snapshot())


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("num_output: 3", "num_output: 5", "history 2 has shape"),
        ("num_output: 3", "num_output: 3 bias_term: false", "the history has 4 entries"),
        ('name: "scores"', 'name: "other"', "no weights for other"),
    ],
)
def test_a_changed_net_is_not_resumed(old, new, message):
    train()
    with pytest.raises(CupressoError, match=f"{message}.*--weights"):
        build_solver(small_net(random=True).replace(old, new)).restore("run_iter_6.solverstate")


def test_fine_tuning_loads_by_name_and_lists_what_is_left(messages, kind):
    trained = train(snapshot_format=kind)
    renamed = small_net(random=True).replace('name: "scores"', 'name: "fresh"')
    solver = build_solver(renamed, weights=str(pair(kind, 6)[0]))
    tuned, logged = weights_of(solver.net), messages()
    np.testing.assert_array_equal(tuned["conv 0"], trained["conv 0"])
    np.testing.assert_array_equal(tuned["fresh 0"], weights_of(build_solver().net)["fresh 0"])
    assert "Ignoring source layer scores" in logged
    assert "No weights were given for these layers: fresh" in logged


def test_of_several_weight_files_the_last_wins():
    train(snapshot=3)
    solver = build_solver(weights="run_iter_6.caffemodel, run_iter_3.caffemodel")
    assert_identical(weights_of(solver.net), weights_in("run_iter_3.caffemodel"))


def test_a_layer_whose_shared_weights_are_not_in_the_file_is_listed(messages):
    shared = 'param { name: "w" } param { name: "b" }'
    net = (
        data_layer() + dense("a", "data") + dense("b", "a", 3, shared) + dense("c", "b", 3, shared)
    )
    build_solver(net, snapshot_format="HDF5").snapshot()
    build_solver(
        net.replace('name: "b" type', 'name: "new" type'), weights="run_iter_0.caffemodel.h5"
    )
    assert "No weights were given for these layers: new, c" in messages()

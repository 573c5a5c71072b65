"""`caffe train --tensorboard`, read back with TensorBoard's own reader."""

import sys
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from cupresso.formats.training_log import read_log
from cupresso.tools.caffe import main

from support.commands import run_main
from support.training import dense, small_net, solver_text, write_noise

FOLDER = "runs/größe 1"
FLAGS = "train", "--solver=solver.prototxt", f"--tensorboard={FOLDER}"


@pytest.fixture(autouse=True)
def project(folder):
    write_noise("db")
    Path("net.prototxt").write_text(small_net())
    Path("solver.prototxt").write_text(solver_text(display=2, snapshot=4))


def read_events():
    events = EventAccumulator(FOLDER).Reload()
    return {
        tag: [(x.step, x.value) for x in events.Scalars(tag)] for tag in events.Tags()["scalars"]
    }


def test_the_events_hold_what_the_log_shows(capsys):
    settings = {"display": 2, "test_iter": [1, 2], "test_interval": 3, "gamma": 0.9}
    Path("solver.prototxt").write_text(solver_text(lr_policy="exp", **settings))
    assert run_main(main, *FLAGS, "--metrics=run.jsonl") == 0
    Path("run.log").write_text(capsys.readouterr().err, encoding="utf-8")
    curves = read_log("run.log").curves
    shown = {f"{x.source.replace(' #', '')}/{x.name}": values for x, values in curves.items()}
    events = read_events()
    assert {"solver/lr", "solver/loss", "train/loss", "test1/accuracy"} < set(events) == set(shown)
    for tag, values in shown.items():
        assert dict(events[tag]) == pytest.approx(values, rel=1e-5)
    assert Path("run.jsonl").read_text()


def test_each_element_of_a_small_output_has_a_curve():
    Path("net.prototxt").write_text(
        small_net() + dense("few", "pool", 1) + dense("many", "pool", 26)
    )
    assert run_main(main, *FLAGS) == 0
    tags = {tag for tag in read_events() if "loss" not in tag}
    assert tags == {"solver/lr", *(f"train/few/{item}" for item in range(4))}


@pytest.mark.parametrize(
    ("flags", "steps"), [(["--snapshot=run_iter_4.solverstate"], [0, 2, 4, 5]), ([], [0, 5])]
)
def test_a_later_run_replaces_the_curves_from_its_first_iteration_on(flags, steps):
    assert run_main(main, *FLAGS) == 0
    Path("solver.prototxt").write_text(solver_text(display=1 if flags else 5, max_iter=5))
    assert run_main(main, *FLAGS, *flags) == 0
    assert [step for step, _ in read_events()["solver/loss"]] == steps


def test_a_file_in_the_folders_place_is_named_and_kept(caplog):
    before = Path("net.prototxt").read_text()
    assert run_main(main, *FLAGS[:2], "--tensorboard=net.prototxt") == 1
    assert "net.prototxt: cannot be used as a folder" in caplog.text
    assert Path("net.prototxt").read_text() == before


def test_a_missing_writer_names_the_extra(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "tensorboardX.event_file_writer", None)
    assert run_main(main, *FLAGS) == 1
    assert 'the extra "tensorboard"' in caplog.text
    assert not Path("runs").exists()

"""The small SSD of examples/ssd, from its scenes to its mAP."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest

from cupresso.engine.solver.solver import Solver
from cupresso.errors import CupressoError
from cupresso.layers.forks.ssd.multibox_loss import MultiBoxLoss
from cupresso.protos.prototxt import read_solver

from support.backends import backend_named
from support.nets import assert_close, layer
from support.training import ROOT, assert_identical, weights_of

EXAMPLE = ROOT / "examples/ssd"


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scenes")
    runpy.run_path(str(EXAMPLE / "make_scenes.py"))["main"](folder, 1000)
    return folder


def build(scenes, backend, net=None, batch=None, **settings):
    text = net or (EXAMPLE / "digit_ssd.prototxt").read_text()
    text = re.sub(r"batch_size: \d+", f"batch_size: {batch}", text) if batch else text
    Path("net.prototxt").write_text(text.replace("examples/ssd/", f"{scenes.as_posix()}/"))
    source = read_solver(EXAMPLE / "solver.prototxt")
    for name, value in {"net": "net.prototxt", "snapshot_prefix": "run", **settings}.items():
        setattr(source.message, name, value)
    return Solver(source, backend_named(backend), "solver.prototxt")


def tiny_net(classes=11, extra=""):
    """One convolution for the offsets and one for the scores, on the example's training scenes."""
    source = 'data_param { source: "examples/ssd/scenes_train_lmdb" batch_size: 2 }'
    text = layer("AnnotatedData", f"{source} transform_param {{ scale: 0.01 }}", "", "data label")
    for name, outputs in (("offsets", 4), ("scores", classes)):
        head = f"convolution_param {{ num_output: {outputs} kernel_size: 1 stride: 24 }}"
        text += layer("Convolution", head, "data", name, name)
    text += layer("PriorBox", "prior_box_param { min_size: 24 }", "scores data", "priors", "priors")
    loss = f"multibox_loss_param {{ num_classes: {classes} }}"
    return text + layer("MultiBoxLoss", loss, "offsets scores priors label", "loss", "loss") + extra


@pytest.mark.slow
def test_it_learns_and_resumes_exactly(scenes, folder):
    whole = build(scenes, "cpu", max_iter=350, snapshot=330, test_interval=350)
    whole.solve()
    assert whole.scores[0].means[0].values[0] > 0.6
    resumed = build(scenes, "cpu", max_iter=350, test_interval=350)
    resumed.restore("run_iter_330.solverstate")
    resumed.solve()
    assert_identical(weights_of(resumed.net), weights_of(whole.net))
    np.testing.assert_equal(resumed.scores[0].means, whole.scores[0].means)


@pytest.mark.parametrize("backend", ["cpu", pytest.param("cuda", marks=pytest.mark.slow)])
def test_a_new_number_of_boxes_needs_no_new_recording(backend, scenes, folder, monkeypatch):
    solver, expected = (build(scenes, name, tiny_net()) for name in (backend, "reference"))
    counts, recordings, forward = set(), [], MultiBoxLoss.forward
    for _ in range(12):
        expected.step()
        counts.add(expected.net.sources[0].inputs[1].shape)
    monkeypatch.setattr(MultiBoxLoss, "forward", lambda *x: recordings.append(1) or forward(*x))
    for _ in range(12):
        solver.step()
    assert len(counts) >= 4
    assert len(recordings) <= 2
    assert_close(weights_of(solver.net), weights_of(expected.net), 1e-3)


@pytest.mark.parametrize("extra", ["", layer("Silence", "", "label", "", "second_reader")])
def test_a_label_past_the_classes_names_its_record(extra, scenes, folder):
    solver = build(scenes, "reference", tiny_net(10, extra))
    with pytest.raises(CupressoError, match=r"scenes_train_lmdb.*0000.* has a box with label 10, "):
        solver.solve()

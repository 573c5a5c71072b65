"""Each solver type against its formula in float64, and against real Caffe across a resume."""

from pathlib import Path

import numpy as np
import pytest

from cupresso.errors import CupressoError
from cupresso.formats.models.states import read_state

from support.nets import assert_close, layer
from support.real_caffe import Job, run_jobs
from support.training import build_solver, small_net, solver_text, weights_of, write_noise

# The loss is the sum of the squares of the weights, so the gradient is twice the weights.
BOWL = layer(
    "Parameter", "param { lr_mult: 2 } parameter_param { shape { dim: 5 } }", "", "w", "w"
) + layer("Reduction", "loss_weight: 1 reduction_param { operation: SUMSQ }", "w", "loss")

SETTINGS = {
    "SGD": {"momentum": 0.9},
    "Nesterov": {"momentum": 0.9},
    "AdaGrad": {"momentum": None, "delta": 1e-3},
    "RMSProp": {"momentum": 0, "rms_decay": 0.9, "delta": 1e-3},
    "AdaDelta": {"momentum": 0.9, "delta": 1e-3},
    "Adam": {"momentum": 0.9, "momentum2": 0.99, "delta": 1e-3},
}


def formula(kind, g, h, v, rate, t):
    """The step and the new history."""
    if kind in ("SGD", "Nesterov"):
        new = 0.9 * h + rate * g
        return (new if kind == "SGD" else 1.9 * new - 0.9 * h), [new]
    if kind == "Adam":
        h, v = 0.9 * h + 0.1 * g, 0.99 * v + 0.01 * g**2
        return rate * np.sqrt(1 - 0.99**t) / (1 - 0.9**t) * h / (np.sqrt(v) + 1e-3), [h, v]
    h = h + g**2 if kind == "AdaGrad" else 0.9 * h + 0.1 * g**2
    if kind == "AdaDelta":
        move = g * np.sqrt((v + 1e-3) / (h + 1e-3))
        return rate * move, [h, 0.9 * v + 0.1 * move**2]
    return rate * g / (np.sqrt(h) + 1e-3), [h]


@pytest.mark.parametrize("backend", ["reference", "cpu", "cuda"])
@pytest.mark.parametrize("kind", SETTINGS)
def test_weights_and_history_follow_the_formula(folder, kind, backend):
    solver = build_solver(BOWL, backend, type=kind, weight_decay=0.5, **SETTINGS[kind])
    w, history = np.array([-2, -0.5, 0, 1, 3]), [np.zeros(5)] * 2
    solver.net.backend.write(solver.net.parameters[0].data, w)
    for t in range(1, 6):
        solver.step()
        step, history = formula(kind, 2.5 * w, history[0], history[-1], 2 * 0.05, t)
        w = w - step
    assert_close(weights_of(solver.net)["w 0"], w)
    assert_close([blob.data for blob in read_state(solver.snapshot()).history], history)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"type": "AdaGrad"}, "solver.prototxt:4: AdaGrad takes no momentum"),
        ({"type": "RMSProp", "momentum": 0, "rms_decay": 1}, "rms_decay is 1, but must be"),
        ({"type": "Adam", "momentum": 1}, "momentum is 1, but must be"),
        ({"type": "adam"}, 'Did you mean "Adam"'),
    ],
)
def test_impossible_settings_are_refused(folder, settings, message):
    with pytest.raises(CupressoError, match=message):
        build_solver(BOWL, **settings)


def test_the_history_of_another_type_is_refused(folder):
    state = build_solver(BOWL).snapshot()
    with pytest.raises(CupressoError, match="a state of SGD, but the solver is Nesterov"):
        build_solver(type="Nesterov").restore(state)


TRAIN = """
    solver = caffe.get_solver(path)
    if state:
        solver.restore(state)
    else:
        solver.net.copy_from("start_iter_0.caffemodel")
    solver.step(20 - solver.iter)
    for name, blobs in solver.net.params.items():
        for index, blob in enumerate(blobs):
            results["%s %d" % (name, index)] = blob.data.copy()
"""


@pytest.mark.caffe
@pytest.mark.parametrize("suffix", ["", ".h5"])
@pytest.mark.parametrize("kind", SETTINGS)
def test_twenty_steps_match_caffe_also_when_either_resumes_the_other(folder, kind, suffix):
    # Ten steps take a whole number of epochs, so Caffe's return to the first record is harmless.
    write_noise("db", count=20)
    settings = {"type": kind, "base_lr": 0.02, "weight_decay": 0.01, "iter_size": 2, "snapshot": 10}
    settings |= {"clip_gradients": 3, "lr_policy": "multistep", "stepvalue": 7, "gamma": 0.5}
    settings |= {**SETTINGS[kind], "snapshot_format": "HDF5" if suffix else "BINARYPROTO"}
    build_solver(small_net(), snapshot_prefix="start").snapshot()
    Path("theirs.prototxt").write_text(solver_text(snapshot_prefix="theirs", **settings))
    Path("again.prototxt").write_text(solver_text(snapshot_prefix="again", **settings))
    ours = build_solver(None, "cpu", weights="start_iter_0.caffemodel", max_iter=20, **settings)
    ours.solve()
    jobs = [
        Job(TRAIN, {"path": "theirs.prototxt", "state": ""}),
        Job(TRAIN, {"path": "again.prototxt", "state": f"run_iter_10.solverstate{suffix}"}),
    ]
    expected, resumed_by_caffe = run_jobs(jobs, folder)
    resumed = build_solver(None, "cpu", max_iter=20, snapshot_prefix="resumed", **settings)
    resumed.restore(f"theirs_iter_10.solverstate{suffix}")
    resumed.solve()
    for actual in (weights_of(ours.net), resumed_by_caffe, weights_of(resumed.net)):
        assert_close(actual, expected, 1e-4)

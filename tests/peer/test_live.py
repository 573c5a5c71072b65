"""Against a running Caffe. `pytest -s` shows the measured errors."""

from pathlib import Path

import numpy as np
import pytest

from cupresso.engine.solver.solver import Solver
from cupresso.formats.datasets.cifar import read_cifar_batch
from cupresso.formats.datasets.sample import mnist_sample
from cupresso.formats.models.blobs import write_mean
from cupresso.protos.prototxt import read_solver
from cupresso.tools.caffe import main

from support import comparisons
from support.backends import CPU_WIDTHS, backend_named
from support.commands import run_main
from support.comparisons import MIDWAY, RECORDED, last_weights, steps_job, under
from support.nets import assert_close
from support.peers import external_data, run_real_caffe
from support.programs import relative_error
from support.real_caffe import run_jobs
from support.recording import assert_same_log, comparable_log, read_recording, record
from support.stepwise import assert_same_steps, set_weights
from support.training import weights_in, weights_of, write_images

pytestmark = [pytest.mark.caffe, pytest.mark.usefixtures("folder")]


def assert_follows_caffe(path, backend, caffe):
    """`caffe` is the result of a `steps_job` that watched every step."""
    weights, gradients = (
        [under(f"{step} {role} ", caffe) for step in range(len(caffe["losses"]))]
        for role in ("weights", "gradient")
    )
    assert_same_steps(Solver(read_solver(path), backend).net, weights, caffe["losses"], gradients)


def test_the_recording_is_what_caffe_answers(folder):
    record(folder)
    (arrays, logs), (kept_arrays, kept_logs) = read_recording(folder), read_recording(RECORDED)
    assert (arrays.keys(), logs.keys()) == (kept_arrays.keys(), kept_logs.keys())
    assert_close(kept_arrays, arrays, 1e-4)
    for name, lines in logs.items():
        assert_same_log(kept_logs[name], lines)


@pytest.mark.parametrize("width", CPU_WIDTHS)
def test_lenet_stays_with_caffe_for_twenty_steps(width):
    path = comparisons.write_lenet()
    (caffe,) = run_jobs([steps_job(path, 20, range(21))], ".")
    assert_follows_caffe(path, backend_named(width), caffe)
    comparisons.sum_lenet_directly()
    solver = Solver(read_solver(path), backend_named(width))
    assert_close(weights_of(solver.net), under("0 weights ", caffe), 1e-6)
    set_weights(solver.net, under("0 weights ", caffe))
    loss_errors, weight_errors = [], []
    for step, loss in enumerate(caffe["losses"], 1):
        solver.step()
        ours, theirs = weights_of(solver.net), under(f"{step} weights ", caffe)
        loss_errors.append(relative_error(solver.window.mean(), loss))
        weight_errors += [relative_error(ours[name], theirs[name]) for name in theirs]
    print(f"LeNet: losses {np.max(loss_errors):.1e}, weights {np.max(weight_errors):.1e}")
    assert np.max(loss_errors) <= 1e-4
    assert np.max(weight_errors) <= 1e-4


def cifar10():
    images, labels = read_cifar_batch(external_data() / "data" / "cifar10" / "data_batch_1.bin")
    return images[:2000], labels[:2000]


def digits_on_noise():
    """The noise keeps MAX pooling from meeting ties, which rounding would decide."""
    digits, labels = (array[:2000] for array in mnist_sample())
    noise = np.random.RandomState(0).randint(0, 128, (2000, 3, 32, 32), np.uint8)
    return noise + np.pad(digits // 2, [(0, 0), (0, 0), (2, 2), (2, 2)]), labels


@pytest.mark.parametrize(
    "data", [digits_on_noise, pytest.param(cifar10, marks=pytest.mark.external)]
)
def test_cifar10_quick_gives_caffes_gradients_from_caffes_weights(data):
    """The net is chaotic, so that Caffe drifts even from itself. Each step starts level."""
    path, (images, labels) = (
        comparisons.copy_example("cifar10", "cifar10_quick_solver.prototxt"),
        data(),
    )
    write_images("examples/cifar10/cifar10_train_lmdb", images, labels)
    write_images("examples/cifar10/cifar10_test_lmdb", images[:100], labels[:100])
    write_mean("examples/cifar10/mean.binaryproto", images.mean(0))
    (caffe,) = run_jobs([steps_job(path, 20, range(20))], ".")
    for width in CPU_WIDTHS:
        assert_follows_caffe(path, backend_named(width), caffe)


@pytest.mark.parametrize("name", MIDWAY)
def test_caffe_scores_our_weights_and_resumes_our_state_as_its_own(name):
    arrays, logs = read_recording(RECORDED)
    comparisons.write_trainings()
    assert run_main(main, "train", f"-solver={name}.prototxt") == 0
    Path(last_weights(name)).unlink()
    weights, state = map(MIDWAY[name].format, ("caffemodel", "solverstate"))

    flags = "-model=net.prototxt", f"-weights={weights}", "-iterations=3"
    scored = run_real_caffe("caffe", "test", *flags, cwd=".")
    assert_same_log(comparable_log(scored.stderr), logs["test"])
    flags = f"-solver={name}.prototxt", f"-snapshot={state}"
    resumed = run_real_caffe("caffe", "train", *flags, cwd=".")
    assert_same_log(comparable_log(resumed.stderr), logs[f"{name} resumed"])
    assert_close(weights_in(last_weights(name)), under(f"{name} resumed: ", arrays))

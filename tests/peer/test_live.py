"""Against a running Caffe. `pytest -s` shows the measured errors."""

from pathlib import Path

import numpy as np
import pytest

from cupresso.backends.plan import Workspace
from cupresso.engine.replay import Replayer
from cupresso.engine.solver import Solver
from cupresso.formats.blobs import write_mean
from cupresso.formats.cifar import read_cifar_batch
from cupresso.formats.sample import mnist_sample
from cupresso.protos.prototxt import read_solver
from cupresso.tools.caffe import main

from support import comparisons
from support.backends import backend_named
from support.commands import run_main
from support.comparisons import MIDWAY, RECORDED, last_weights, steps_job, under
from support.nets import assert_close
from support.peers import external_data, run_real_caffe
from support.programs import relative_error
from support.real_caffe import run_jobs
from support.recording import assert_same_log, comparable_log, read_recording, record
from support.training import weights_in, weights_of, write_images

pytestmark = [pytest.mark.caffe, pytest.mark.usefixtures("folder")]


def named_blobs(net):
    return {f"{x.name} {n}": blob for x in net.layers for n, blob in enumerate(x.blobs)}


def set_weights(net, arrays):
    for name, blob in named_blobs(net).items():
        net.backend.write(blob.data, arrays[name])


def test_the_recording_is_what_caffe_answers(folder):
    record(folder)
    (arrays, logs), (kept_arrays, kept_logs) = read_recording(folder), read_recording(RECORDED)
    assert (arrays.keys(), logs.keys()) == (kept_arrays.keys(), kept_logs.keys())
    assert_close(kept_arrays, arrays, 1e-4)
    for name, lines in logs.items():
        assert_same_log(kept_logs[name], lines)


def test_lenet_stays_with_caffe_for_twenty_steps():
    path = comparisons.write_lenet()
    (caffe,) = run_jobs([steps_job(path, 20, range(21))], ".")
    solver = Solver(read_solver(path), backend_named("cpu"))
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

    net = Solver(read_solver(path), backend_named("cpu")).net
    replayer = Replayer(
        net, Workspace(net.backend), lambda ops, trace: net.record_backward(ops, trace, False)
    )
    loss_errors, errors = [], []
    for step, loss in enumerate(caffe["losses"]):
        set_weights(net, under(f"{step} weights ", caffe))
        loss_errors.append(relative_error(replayer.run().loss(), loss))
        ours = {name: net.backend.read(blob.diff) for name, blob in named_blobs(net).items()}
        theirs = under(f"{step} gradient ", caffe)
        errors.append(np.max([relative_error(ours[name], theirs[name]) for name in theirs]))
    print(f"{data.__name__}: losses {np.max(loss_errors):.1e}; the worst blob's gradient", end=" ")
    print(f"{np.median(errors):.1e} at the median step and {np.max(errors):.1e} at worst")
    assert np.max(loss_errors) <= 1e-5
    assert np.median(errors) <= 1e-4
    assert np.max(errors) <= 1e-2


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

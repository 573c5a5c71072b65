"""Against what Caffe 1.0 once answered, so that these need no Caffe."""

import numpy as np
import pytest

from cupresso.backends.cpu import backend as cpu_backend
from cupresso.backends.cpu.machine import host_machine
from cupresso.engine.solver.solver import Solver
from cupresso.protos.prototxt import read_solver
from cupresso.tools.caffe import main

from support import comparisons
from support.backends import CPU_WIDTHS, backend_named
from support.commands import run_main
from support.comparisons import MIDWAY, PASSES, RECORDED, TRAININGS, last_weights, thinned, under
from support.nets import assert_close
from support.recording import assert_same_log, comparable_log, read_recording
from support.stepwise import assert_same_steps, losses_and_gradients
from support.training import weights_in, weights_of

ARRAYS, LOGS = read_recording(RECORDED)
pytestmark = pytest.mark.usefixtures("folder")


@pytest.fixture(params=[16, 8, 4])
def every_width(request, monkeypatch):
    """Commands run the kernels of each vector width, whatever the processor has."""
    monkeypatch.setattr(cpu_backend, "host_machine", lambda _: host_machine(request.param))


@pytest.mark.parametrize("backend", ["reference", *CPU_WIDTHS])
@pytest.mark.parametrize("name", PASSES)
def test_layers_give_caffes_tops_and_gradients(name, backend):
    actual = comparisons.rig_for(name, backend).run().arrays()
    for key, expected in under(f"{name}: ", ARRAYS).items():
        # Where no gradient arrives, Caffe's diff keeps its zeros.
        assert_close(actual.get(key, np.zeros_like(expected)), expected, 1e-5, key)


@pytest.mark.usefixtures("every_width")
@pytest.mark.parametrize("name", TRAININGS)
def test_a_seeded_training_gives_caffes_weights_and_log(capsys, name):
    comparisons.write_trainings()
    assert run_main(main, "train", f"-solver={name}.prototxt") == 0
    assert_close(weights_in(last_weights(name)), under(f"{name}: ", ARRAYS))
    assert_same_log(comparable_log(capsys.readouterr().err, set_up=name == "fixed"), LOGS[name])


@pytest.mark.usefixtures("every_width")
@pytest.mark.parametrize("name", MIDWAY)
def test_caffes_state_resumes_as_it_does_in_caffe(capsys, name):
    comparisons.write_trainings()
    state = RECORDED / MIDWAY[name].format("solverstate")
    assert run_main(main, "train", f"-solver={name}.prototxt", f"-snapshot={state}") == 0
    assert_close(weights_in(last_weights(name)), under(f"{name} resumed: ", ARRAYS))
    assert_same_log(comparable_log(capsys.readouterr().err), LOGS[f"{name} resumed"])


@pytest.mark.usefixtures("every_width")
@pytest.mark.parametrize("name", MIDWAY)
def test_caffes_weights_score_as_they_do_in_caffe(capsys, name):
    comparisons.write_trainings()
    weights = RECORDED / MIDWAY[name].format("caffemodel")
    assert run_main(main, "test", "-model=net.prototxt", "-weights", weights, "-iterations=3") == 0
    assert_same_log(comparable_log(capsys.readouterr().err), LOGS["test"])


@pytest.mark.parametrize("name", CPU_WIDTHS)
def test_lenet_starts_from_caffes_weights_and_stays_with_it(name):
    path, backend = comparisons.write_lenet(), backend_named(name)
    with_winograd = Solver(read_solver(path), backend).net
    comparisons.sum_lenet_directly()
    solver, losses, weights = Solver(read_solver(path), backend), [], []
    assert_close(thinned(weights_of(solver.net)), under("lenet 0: ", ARRAYS), 1e-6)
    for _ in range(20):
        weights.append(weights_of(solver.net))
        solver.step()
        losses.append(solver.window.mean())
    np.testing.assert_allclose(losses, ARRAYS["lenet: losses"], rtol=1e-4)
    assert_close(thinned(weights_of(solver.net)), under("lenet 20: ", ARRAYS), 1e-4)

    _, gradients = losses_and_gradients(Solver(read_solver(path), backend).net, weights)
    assert_same_steps(with_winograd, weights, ARRAYS["lenet: losses"], gradients)

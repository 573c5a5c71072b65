"""A script's steps on a GPU, which do not wait for it."""

from pathlib import Path

import pytest

import caffe
from cupresso.errors import CupressoError

from support.gpu import ON_REAL_GPU
from support.training import small_net, solver_text, write_noise


@pytest.fixture
def solver(folder, gpu):
    write_noise("db")
    Path("net.prototxt").write_text(small_net())
    Path("solver.prototxt").write_text(solver_text(display=1000))
    caffe.set_mode_gpu()
    return caffe.get_solver("solver.prototxt")


@pytest.mark.skipif(ON_REAL_GPU, reason="only the emulator counts")
def test_a_step_is_one_upload_and_one_graph_and_does_not_wait(solver, gpu):
    for _ in range(5):
        solver.step(1)
    machine = gpu._cupy._machine
    machine.graph_launches = machine.kernel_launches = machine.uploads = machine.waits = 0
    for _ in range(10):
        solver.step(1)
    assert (machine.graph_launches, machine.uploads) == (10, 10)
    assert machine.kernel_launches == machine.waits == 0


@pytest.mark.parametrize("then", [lambda x: x.step(1), lambda x: x.net.save("bad.caffemodel")])
def test_an_error_comes_once_the_script_has_waited_for_the_gpu(solver, gpu, then):
    solver.step(1)
    solver.net.params["scores"][0].data[...] = float("nan")
    solver.step(1)
    gpu.synchronize()
    with pytest.raises(CupressoError, match="NaN or infinite at iteration 1"):
        then(solver)
    assert not Path("bad.caffemodel").exists()

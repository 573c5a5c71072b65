"""The host code: graphs, uploads, threads and what gets compiled."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from cupresso.backends.cuda import CudaBackend
from cupresso.backends.cuda.runtime import uploads
from cupresso.backends.ir.expr import Constant, maximum
from cupresso.backends.ir.geometry import ConvGeometry, Window
from cupresso.backends.ir.ops import Map
from cupresso.backends.ir.program import Program
from cupresso.backends.ir.tensor import Tensor
from cupresso.backends.plan import Plan, Workspace

from support.backends import backend_named
from support.gpu import cuda_backend, emulated_cupy
from support.programs import relative_error, run, variable


@pytest.fixture
def gpu():
    return backend_named("cuda")


def training_step(backend, batch, size):
    """A plan that takes a tiny convnet one step downhill, and the weights that it changes."""
    rng = np.random.default_rng(0)
    x, weights, bias = (
        variable(backend, rng.standard_normal(shape, np.float32))
        for shape in [(batch, 16, size, size), (6, 16, 3, 3), (6, 1, 1)]
    )
    geometry = ConvGeometry(Window((size, size), (size, size), (3, 3), (1, 1), (1, 1), (1, 1)))
    halving = Window((size, size), (size // 2, size // 2), (2, 2), (2, 2), (0, 0), (1, 1))
    ops = Program()
    x = ops.channels_last(x)
    pooled, argmax_indices = ops.max_pool(
        maximum(ops.convolve(x, weights, geometry) + bias, 0), halving
    )
    dy = ops.pool_gradient(pooled, halving, argmax_indices)
    _, weight_gradient = ops.convolve_gradients(x, weights, dy, geometry)
    ops.assign(weights, weights - weight_gradient * 1e-4)
    ops.assign(bias, bias - ops.sum(dy, (0, 2, 3))[0] * 1e-4)
    return Plan(ops, Workspace(backend)), (weights, bias)


def train(backend, steps=3):
    plan, parameters = training_step(backend, batch=4, size=18)
    for _ in range(steps):
        plan.run()
    return np.concatenate([backend.read(tensor).ravel() for tensor in parameters])


def test_a_replayed_graph_equals_eager_launches_bit_for_bit(gpu, monkeypatch):
    replayed = train(gpu)
    monkeypatch.setattr(gpu, "eager", True)
    assert train(gpu).tobytes() == replayed.tobytes()
    assert relative_error(replayed, train(backend_named("float64"))) < 1e-5


def test_a_step_is_one_graph_launch_unless_eager():
    with emulated_cupy() as cupy:
        backend, machine = CudaBackend(), cupy._machine
    machine.graph_launches = 0
    train(backend, steps=2)
    assert (machine.graph_launches, machine.kernel_launches) == (2, 0)
    backend.eager = True
    train(backend, steps=1)
    assert machine.graph_launches == 2
    assert machine.kernel_launches > 5


def test_new_batch_and_image_sizes_compile_nothing():
    with emulated_cupy() as cupy:
        backend = CudaBackend()
    for size in (3, 40):  # A long sum is cut into parts, and a second kernel adds those.
        training_step(backend, 3, size)[0].segments()
    compiled = len(cupy._machine.sources)
    for batch in (1, 2, 7, 64):
        for size in (2, 5, 16, 63):
            training_step(backend, batch, size)[0].segments()
    assert len(cupy._machine.sources) == compiled


def test_a_graph_owns_its_memory_and_then_frees_it():
    with emulated_cupy() as cupy:
        backend = CudaBackend()
    gc.collect()
    before = cupy._machine.allocated
    replay = backend.prepare([Map((Tensor.dense((1000,), persistent=True),), (Constant(2.0),))])
    replay()
    backend.synchronize()
    assert cupy._machine.allocated == before + 4000
    del replay
    gc.collect()
    assert cupy._machine.allocated == before


def test_uploads_are_ordered_with_kernels_and_leave_the_array_free(gpu):
    array = np.zeros(5, np.float32)
    x, total = variable(gpu, array), variable(gpu, array)
    add = gpu.prepare([Map((total,), (total + x,))])
    for value in range(50):
        array[:] = value
        gpu.write(x, array)
        add()
    array[:] = np.nan
    assert gpu.read(total).tolist() == [sum(range(50))] * 5


def test_small_uploads_travel_together_and_stay_in_order(gpu):
    counts, halves, total = (variable(gpu, np.zeros(300, kind)) for kind in ("i", "f", "f"))
    add = gpu.prepare([Map((total,), (total + counts * halves,))])
    for step in range(20):
        gpu.write(counts, -1)
        gpu.write(halves, np.arange(300) / 2)
        gpu.write(counts, step)
        add()
    np.testing.assert_array_equal(gpu.read(total), np.arange(300) / 2 * sum(range(20)))


def test_postponed_work_runs_before_whatever_comes_next(gpu):
    x = variable(gpu, np.ones(3, np.float32))
    double, add = (gpu.prepare([Map((x,), (value,))]) for value in (x * 2, x + 1))
    for _ in range(4):
        gpu.run_with_next(double)
        add()
    gpu.run_with_next(double)
    assert gpu.read(x).tolist() == [62] * 3
    gpu.run_with_next(double)
    gpu.write(x, 5)
    assert gpu.read(x).tolist() == [5] * 3


def test_a_large_upload_goes_round_the_ring_in_chunks(monkeypatch):
    monkeypatch.setattr(uploads, "_CHUNK_BYTES", 640)
    gpu, array = cuda_backend(), np.arange(10001, dtype=np.float32)
    np.testing.assert_array_equal(gpu.read(variable(gpu, array)), array)


def test_new_memory_is_zeros_and_may_be_empty(gpu):
    assert gpu.download(gpu.allocate(37)).tolist() == [0] * 37
    nothing = gpu.allocate(0).view(np.float32)
    gpu.upload(nothing, np.zeros(0, np.float32))
    assert gpu.download(nothing).size == 0


def test_any_thread_can_use_a_back_end_on_the_second_device():
    with emulated_cupy():
        backend = CudaBackend(1)

    def add_one(value):
        return run(backend, lambda ops, x: x + 1, np.full(3, value, np.float32)).tolist()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(add_one, range(40))) == [[value + 1] * 3 for value in range(40)]

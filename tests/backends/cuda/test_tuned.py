"""What a training step gets beyond other plans: autotuning, horizontal fusion and device data."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from cupresso.backends.cuda import CudaBackend, device_properties
from cupresso.backends.cuda.kernels.gemm import TILES, Gemm, launches
from cupresso.backends.cuda.runtime import tuning
from cupresso.backends.ir.geometry import ConvGeometry, Window
from cupresso.backends.ir.program import Program
from cupresso.backends.ir.tensor import Tensor
from cupresso.backends.lowering import PlanOptions
from cupresso.backends.plan import Plan, Workspace
from cupresso.engine.solver.solver import Solver
from cupresso.formats.models.blobs import write_mean
from cupresso.layers.data import device_dataset
from cupresso.protos.prototxt import parse_solver

from support.backends import backend_named
from support.gpu import ON_REAL_GPU, cuda_backend, emulated_cupy
from support.nets import normal
from support.programs import relative_error, run, variable
from support.training import (
    ROOT,
    assert_identical,
    build_solver,
    data_layer,
    small_net,
    solver_text,
    weights_of,
    write_noise,
)

GEOMETRY = ConvGeometry(Window((9, 8), (9, 8), (3, 3), (1, 1), (1, 1), (1, 1)))
IMAGES = normal(2, 17, 9, 8), normal(35, 17, 3, 3)


@pytest.fixture
def gpu():
    return backend_named("cuda")


def convolved(gpu, tile, monkeypatch, uses_tf32):
    monkeypatch.setattr(gpu, "uses_tf32", uses_tf32)

    def lower(op):
        parts = type(gpu).lower(gpu, op)
        return [replace(x, tile=tile) if isinstance(x, Gemm) else x for x in parts]

    monkeypatch.setattr(gpu, "lower", lower)
    return run(gpu, lambda ops, x, w: ops.convolve(x, w, GEOMETRY), *IMAGES)


@pytest.mark.parametrize("uses_tf32", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_every_tile_gives_the_same_bits(gpu, uses_tf32, monkeypatch):
    first, *others = (convolved(gpu, tile, monkeypatch, uses_tf32) for tile in TILES)
    assert [each.tobytes() == first.tobytes() for each in others] == [True] * 5


def test_tf32_rounds_the_factors_to_ten_bits_and_no_more(gpu, monkeypatch):
    if ON_REAL_GPU and int(dict(device_properties(gpu.device))["Major revision number"]) < 8:
        pytest.skip("this card has no TF32")

    def exact(*arrays):
        return run(
            backend_named("float64"), lambda ops, x, w: ops.convolve(x, w, GEOMETRY), *arrays
        )

    def rounded(x):
        fraction, exponent = np.frexp(x)
        return np.ldexp(np.trunc(fraction * 2**11 + np.sign(x) / 2), exponent - 11)

    found = convolved(gpu, TILES[0], monkeypatch, uses_tf32=True)
    # PTX leaves the rounding of a tensor core's sums open, so a card may truncate them.
    assert relative_error(found, exact(*map(rounded, IMAGES))) < (1e-5 if ON_REAL_GPU else 2e-6)
    assert 1e-4 < relative_error(found, exact(*IMAGES)) < 1e-3


@pytest.mark.parametrize("winner", [1, 4])
def test_the_fastest_tile_by_the_cards_clock_wins_and_is_remembered(winner, monkeypatch, tmp_path):
    monkeypatch.setenv("CUPRESSO_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tuning, "_MIN_FLOPS", 0)
    with emulated_cupy(checked=False) as cupy:
        backend, machine = CudaBackend(), cupy._machine

    def product(rows):
        ops = Program()
        ops.matmul(Tensor.dense((rows, 5)), Tensor.dense((5, 3)))
        return backend.lower(ops.operations[0])[0]

    fastest = launches(replace(product(9), tile=TILES[winner]))[0].source
    machine.milliseconds = lambda run: 1 if run.source == fastest else 2
    assert tuning.with_best_tile(product(9), backend).tile == TILES[winner]
    machine.graph_launches = 0
    assert tuning.with_best_tile(product(9), backend).tile == TILES[winner]
    assert machine.graph_launches == 0

    # A product that takes a second runs once, and keeps its tile.
    machine.milliseconds = lambda run: 1000
    assert tuning.with_best_tile(product(10), backend).tile == TILES[0]
    assert machine.graph_launches == 1


def test_really_timing_each_kind_of_product_changes_no_bit(monkeypatch, tmp_path):
    monkeypatch.setenv("CUPRESSO_CACHE_DIR", str(tmp_path))
    for name, value in (("_MIN_FLOPS", 0), ("_LONGEST", np.inf), ("_COPIES", 1), ("_ROUNDS", 1)):
        monkeypatch.setattr(tuning, name, value)
    monkeypatch.setattr(tuning, "TILES", TILES[:2])
    gpu, results = backend_named("cuda"), []
    strided = ConvGeometry(Window((9, 8), (5, 4), (3, 3), (2, 2), (1, 1), (1, 1)))
    x, w = (variable(gpu, array) for array in IMAGES)
    left, right = variable(gpu, normal(9, 2100)), variable(gpu, normal(2100, 17))
    for tunes in (True, False):
        ops = Program()
        y = ops.convolve(x, w, strided)
        kept = [y, *ops.convolve_gradients(x, w, y, strided), ops.matmul(left, right)]
        kept = [ops.keep(tensor) for tensor in kept]
        plan = Plan(ops, Workspace(gpu), PlanOptions(tunes=tunes))
        plan.run()
        results.append([gpu.read(tensor).tobytes() for tensor in kept])
    assert any(isinstance(op, Gemm) and op.partials is not None for op in plan.ops)
    assert len([*tmp_path.rglob("tile_*")]) >= 4
    assert results[0] == results[1]


def test_horizontal_fusion_and_a_device_dataset_change_no_bit(folder, monkeypatch):
    write_noise("db")
    results = []
    for is_tuned in (True, False):
        if not is_tuned:
            monkeypatch.setattr(CudaBackend, "tune", lambda self, ops: list(ops))
            monkeypatch.setattr(device_dataset, "MAX_BYTES", 0)
        solver = build_solver(small_net(random=True), "cuda", max_iter=8, clip_gradients=1)
        solver.solve()
        results.append(weights_of(solver.net))
        assert solver.net.sources[0].inputs[0].shape == ((4,) if is_tuned else (4, 2, 6, 6))
    assert_identical(*results)


@pytest.mark.parametrize(
    "transform", ["", "pad: 2 crop_size: 9 mirror: true", 'mean_file: "mean" pad: 1 crop_size: 7']
)
@pytest.mark.parametrize("choice", ["", "shuffle: true first_record: 3"])
def test_resident_data_give_the_batches_that_the_host_would_cut(
    transform, choice, folder, monkeypatch
):
    write_noise("db")
    write_mean("mean", normal(2, 8, 8))
    net = data_layer(transform=transform).replace("batch_size", f"{choice} batch_size")
    batches = []
    for has_device_memory in (True, False):
        monkeypatch.setattr(backend_named("reference"), "has_device_memory", has_device_memory)
        solver = build_solver(net)
        batches.append([])
        for _ in range(7):
            solver.step()
            batches[-1] += [output.values for output in solver.executor.outputs()]
        assert len(solver.net.sources[0].inputs[0].shape) == (1 if has_device_memory else 4)
    for ours, expected in zip(*batches, strict=True):
        np.testing.assert_array_equal(ours, expected)


def test_a_state_of_resident_data_resumes_on_streamed_data(folder, monkeypatch):
    write_noise("db")
    (whole := build_solver(small_net(random=True), max_iter=9)).solve()
    with monkeypatch.context() as patch:
        patch.setattr(backend_named("reference"), "has_device_memory", True)
        build_solver(max_iter=4).solve()
    (resumed := build_solver(max_iter=9)).restore("run_iter_4.solverstate")
    resumed.solve()
    assert_identical(weights_of(resumed.net), weights_of(whole.net))


def test_between_displays_a_step_is_one_graph_with_no_allocation_and_no_wait(folder):
    write_noise("db")
    Path("net.prototxt").write_text(small_net(random=True))
    with emulated_cupy() as cupy:
        solver = Solver(parse_solver(solver_text(display=1000)), CudaBackend())
    solver.step()
    machine = cupy._machine
    machine.graph_launches = machine.kernel_launches = machine.allocations = machine.waits = 0
    for _ in range(55):
        solver.step()
    counts = machine.graph_launches, machine.kernel_launches, machine.allocations, machine.waits
    assert counts == (55, 0, 0, 0)


def test_cifar10_quick_takes_at_most_32_launches(folder, monkeypatch):
    """Two of them check that the gradients are finite, which must end before the update starts."""
    monkeypatch.setattr(tuning, "_MIN_FLOPS", np.inf)
    Path("examples/cifar10").mkdir(parents=True)
    write_noise("examples/cifar10/cifar10_train_lmdb", shape=(3, 32, 32))
    write_mean("examples/cifar10/mean.binaryproto", normal(3, 32, 32))
    text = solver_text(net=str(ROOT / "examples/cifar10/cifar10_quick_train_test.prototxt"))
    solver = Solver(parse_solver(text), cuda_backend())
    solver.trainer.follow_settings()
    (stage,) = solver.executor.stages(solver.trainer._requests[0])
    stage.batch_sources[0].load()
    assert len(solver.executor.compile(stage).plan.ops) <= 32

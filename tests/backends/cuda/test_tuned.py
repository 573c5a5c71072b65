"""What a training step gets beyond other plans: autotuning, horizontal fusion and device data."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from cupresso.backends.cuda import CudaBackend
from cupresso.backends.cuda.kernels import gemm
from cupresso.backends.cuda.kernels.convolutions import Pack
from cupresso.backends.cuda.kernels.gemm import Gemm, launches
from cupresso.backends.cuda.kernels.maps import SummingMap
from cupresso.backends.cuda.kernels.tiles import Tile
from cupresso.backends.cuda.runtime import tuning
from cupresso.backends.ir.expr import tanh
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
from support.gpu import cuda_backend, emulated_cupy
from support.nets import layer, normal
from support.programs import relative_error, variable
from support.training import (
    ROOT,
    XAVIER,
    assert_identical,
    build_solver,
    data_layer,
    dense,
    loss_layer,
    small_net,
    solver_text,
    weights_of,
    write_noise,
)

IMAGES = normal(2, 17, 9, 8), normal(35, 17, 3, 3)


@pytest.fixture
def gpu():
    return backend_named("cuda")


@pytest.mark.parametrize("winner", [Tile(64, 64), Tile(32, 64)])
def test_the_fastest_tile_by_the_cards_clock_wins_and_is_remembered(winner, monkeypatch, tmp_path):
    monkeypatch.setenv("CUPRESSO_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tuning, "_MIN_FLOPS", 0)
    with emulated_cupy(checked=False) as cupy:
        backend, machine = CudaBackend(), cupy._machine

    def product(rows):
        ops = Program()
        ops.matmul(Tensor.dense((rows, 5)), Tensor.dense((5, 63)))
        return backend.lower(ops.operations[0])[0]

    fastest = launches(replace(product(60), tile=winner))[0].source
    machine.milliseconds = lambda run: 1 if run.source == fastest else 2
    assert tuning.with_best_tile(product(60), backend).tile == winner
    machine.graph_launches = 0
    assert tuning.with_best_tile(product(60), backend).tile == winner
    assert machine.graph_launches == 0

    # A product that takes a second runs once, and gets the likely tile.
    machine.milliseconds = lambda run: 1000
    assert tuning.with_best_tile(product(61), backend).tile == Tile(32, 32)
    assert machine.graph_launches == 1


def test_really_timing_each_kind_of_product_changes_no_bit(monkeypatch, tmp_path):
    monkeypatch.setenv("CUPRESSO_CACHE_DIR", str(tmp_path))
    for name, value in (("_MIN_FLOPS", 0), ("_LONGEST", np.inf), ("_COPIES", 1), ("_ROUNDS", 1)):
        monkeypatch.setattr(tuning, name, value)
    monkeypatch.setattr(gemm, "TILES", (Tile(64, 32), Tile(32, 32)))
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


def merged_and_plain(gpu, build, *arrays):
    """Return the operations that a tuned plan starts from, after checking that no bit changes."""
    results = []
    for tunes in (False, True):
        ops = Program()
        kept = [ops.keep(x) for x in build(ops, *(variable(gpu, array) for array in arrays))]
        plan = Plan(ops, Workspace(gpu), PlanOptions(tunes=tunes))
        plan.run()
        results.append([gpu.read(tensor).tobytes() for tensor in kept])
    assert results[0] == results[1]
    lowered = [part for op in plan.lowering.fused for part in plan.lowering.parts(op)]
    return gpu.specialise(lowered, plan.lowering.kept)


@pytest.mark.parametrize(("changes", "packs"), [(False, 1), (True, 2)])
def test_weights_are_packed_once_unless_they_change(gpu, changes, packs):
    strided = ConvGeometry(Window((9, 8), (5, 4), (3, 3), (2, 2), (1, 1), (1, 1)))

    def build(ops, x, w):
        y = ops.convolve(x, w, strided)
        if changes:
            ops.assign(w, w * 2)
        return y, ops.deconvolve(y, w, strided)

    assert sum(isinstance(op, Pack) for op in merged_and_plain(gpu, build, *IMAGES)) == packs


def test_a_mean_is_the_epilogue_of_its_sum_unless_the_sum_is_needed_too(gpu):
    def build(ops, x):
        needed = ops.sum(x * x, 0)
        return ops.sum(x, 0) * 0.25, needed * 0.5, needed

    kinds = [type(op).__name__ for op in merged_and_plain(gpu, build, normal(600, 64))]
    assert kinds == ["Reductions", "Map"]


def test_small_maps_join_where_each_position_stands_alone(gpu):
    def build(ops, x, state):
        doubled = ops.map(x * 2)
        ops.assign(state, state + doubled)
        return doubled, state * x, doubled[::-1] + x, ops.map(state + 1)

    joined, *others = merged_and_plain(gpu, build, normal(40), normal(40) + 1)
    assert [len(op.targets) for op in (joined, *others)] == [4, 1]


@pytest.mark.parametrize("units", [132, 131])
def test_the_map_of_a_loop_adds_up_the_split_product_before_it(gpu, units):
    def build(ops, h, w):
        with ops.loop(3) as at:
            ops.assign(at(h[1:]), tanh(ops.matmul(at(h[:-1]), w)))
        return [h]

    (loop,) = merged_and_plain(gpu, build, normal(4, 3, units), normal(units, units) / 9)
    product, finishing = loop.body
    assert (product.splits, product.finishes, type(finishing)) == (2, False, SummingMap)


def test_horizontal_fusion_and_a_device_dataset_change_no_bit(folder, monkeypatch):
    write_noise("db")
    results = []
    for is_tuned in (True, False):
        if not is_tuned:
            monkeypatch.setattr(CudaBackend, "tune", lambda self, ops, kept: list(ops))
            monkeypatch.setattr(device_dataset, "MAX_BYTES", 0)
        solver = build_solver(small_net(random=True), "cuda", max_iter=8, clip_gradients=1)
        solver.solve()
        results.append(weights_of(solver.net))
        assert solver.net.sources[0].inputs[0].shape == ((4,) if is_tuned else (4, 2, 6, 6))
    assert_identical(*results)


@pytest.mark.slow
@pytest.mark.parametrize("batch", [4, 16])
def test_a_step_in_bf16_follows_the_one_in_float32(folder, batch):
    """It has a first layer, a depthwise one, BatchNorm, a shortcut and fully connected layers."""

    def normalised(top, bottom, settings):
        settings = f"convolution_param {{ num_output: 16 {settings} {XAVIER} }}"
        text = layer("Convolution", settings, bottom, top, top)
        kinds = ("BatchNorm", "Scale", "TanH")
        return text + "".join(layer(kind, "", top, top, f"{top} {kind}") for kind in kinds)

    write_noise("db")
    net = data_layer(batch=batch) + normalised("a", "data", "kernel_size: 3 stride: 2")
    net += normalised("b", "a", "kernel_size: 3 pad: 1 group: 16")
    net += normalised("c", "b", "kernel_size: 3 pad: 1") + layer("Eltwise", "", "a c", "sum")
    net += layer("Pooling", "pooling_param { pool: AVE kernel_size: 2 }", "sum", "pool", "pool")
    net += dense("hidden", "pool", 21) + dense("scores", "hidden") + loss_layer("scores")
    steps = []
    for backend, extra in (("reference", ""), ("cuda", "precision: BF16")):
        (solver := build_solver(net, backend, extra)).step()
        steps.append(solver.net.backend.read(solver.optimiser.arena.gradients))
    assert ":bf16" in str(solver.executor.latest[0].plan)
    assert 1e-4 < relative_error(steps[1], steps[0]) < 3e-2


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


def test_between_displays_a_step_is_one_upload_and_one_graph_with_no_allocation_and_no_wait(folder):
    write_noise("db")
    Path("net.prototxt").write_text(small_net(random=True))
    with emulated_cupy() as cupy:
        solver = Solver(parse_solver(solver_text(display=1000)), CudaBackend())
    for _ in range(3):  # The graph that also unpacks the upload is made once a step repeats.
        solver.step()
    solver.session.backend.synchronize()
    machine = cupy._machine
    machine.graph_launches = machine.kernel_launches = machine.allocations = machine.waits = 0
    machine.uploads = 0
    for _ in range(55):
        solver.step()
    assert (machine.graph_launches, machine.uploads) == (55, 55)
    assert machine.kernel_launches == machine.allocations == machine.waits == 0


def test_cifar10_quick_takes_at_most_32_launches(folder, monkeypatch):
    """Two of them check that the gradients are finite, which must end before the update starts."""
    monkeypatch.setattr(tuning, "_MIN_FLOPS", np.inf)
    Path("examples/cifar10").mkdir(parents=True)
    write_noise("examples/cifar10/cifar10_train_lmdb", shape=(3, 32, 32))
    write_mean("examples/cifar10/mean.binaryproto", normal(3, 32, 32))
    text = solver_text(net=str(ROOT / "examples/cifar10/cifar10_quick_train_test.prototxt"))
    solver = Solver(parse_solver(text), cuda_backend())
    solver.trainer.follow_settings()
    (stage,) = solver.executor.stages(solver.trainer._requests[True][0])
    stage.batch_sources[0].load()
    assert len(solver.executor.compile(stage).plan.ops) <= 32

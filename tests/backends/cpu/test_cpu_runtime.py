"""The cpu back end's threads and kernel cache."""

import ctypes
import os
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import llvmlite.binding as llvm
import numpy as np
import pytest

from cupresso.backends.cpu import CpuBackend, machine
from cupresso.backends.cpu.kernels import sparse_matmul as sparse_kernel
from cupresso.backends.cpu.kernels.gemm import Gemm
from cupresso.backends.cpu.kernels.scatter import ScatterKernel
from cupresso.backends.cpu.runtime import compiler
from cupresso.backends.cpu.runtime.compiler import Compiler
from cupresso.backends.cpu.runtime.thread_pool import MainLoop, WorkerLoop, pool_for
from cupresso.backends.cpu.winograd.kernels import WinogradBackward
from cupresso.engine.execution.executor import Executor
from cupresso.engine.execution.stages import Request
from cupresso.engine.net.net import Net
from cupresso.layers.core.context import Session
from cupresso.protos import caffe_pb2 as pb
from cupresso.protos.prototxt import parse_net

from support.backends import backend_named
from support.nets import input_layers, layer, normal
from support.programs import run
from support.training import dense, loss_layer

SCATTER_ARGUMENTS = ["target", "rows", "index", "count", "height", "width"]


def convolution(bottom, top, settings):
    settings = f'convolution_param {{ {settings} weight_filler {{ type: "xavier" }} }}'
    return layer("Convolution", settings, bottom, top, top)


def gradients(
    backend, batch, height, width, channels=20, wide="num_output: 16 kernel_size: 3 pad: 1"
):
    """Of a net with direct, Winograd and strided convolutions, both poolings and a product."""
    text = (
        input_layers({"data": (batch, 3, height, width), "label": (batch,)})
        + convolution("data", "a", f"num_output: {channels} kernel_size: 5 pad: 2")
        + layer("ReLU", "", "a", "a", "relu")
        + layer("Pooling", "pooling_param { kernel_size: 3 stride: 2 }", "a", "b", "b")
        + convolution("b", "c", wide)
        + convolution("c", "d", "num_output: 9 kernel_size: 3 pad: 1 stride: 2")
        + layer("Pooling", "pooling_param { pool: AVE kernel_size: 2 }", "d", "e", "e")
        + dense("scores", "e", 10)
        + loss_layer("scores")
    )
    net = Net(parse_net(text), pb.NetState(phase=pb.TRAIN), Session(backend, 0))
    net.fill()
    backend.write(net.sources[0].inputs[0].data, normal(batch, 3, height, width))
    executor = Executor(net)
    executor.run(Request(executor.layers, executor.layers))
    return np.concatenate([backend.read(blob.diff).ravel() for blob in net.parameters])


def test_the_thread_count_changes_no_bit():
    expected = gradients(CpuBackend(1), 37, 33, 30)
    assert expected.any()
    for threads in (2, 3, 7):
        for pause in (0, 0.05):  # long enough for the helpers to fall asleep
            time.sleep(pause)
            assert gradients(CpuBackend(threads), 37, 33, 30).tobytes() == expected.tobytes()


@pytest.mark.parametrize("lanes", [4, 8, 16])
@pytest.mark.parametrize(
    "wide",
    [
        "num_output: 50 kernel_size: 5",
        "num_output: 42 kernel_size: 3 pad: 1 group: 2",
        "num_output: 19 kernel_size: 8 pad: 3",
    ],
)
def test_many_threads_share_a_small_winograd_layer_and_change_no_bit(wide, lanes, monkeypatch):
    def on(threads):
        backend, tasks = CpuBackend(threads, lanes), []
        link = backend.link

        def note(ops, binding):
            tasks.extend(op.tasks for op in ops if isinstance(op.kernel, WinogradBackward))
            return link(ops, binding)

        monkeypatch.setattr(backend, "link", note)
        return gradients(backend, 13, 23, 23, 38, wide).tobytes(), min(tasks)

    (expected, few), (found, many) = on(2), on(16)
    assert found == expected
    assert few == 2 and many >= 8


@pytest.mark.parametrize("threads", [2, 8])
def test_after_five_input_sizes_fifty_more_compile_nothing(threads, monkeypatch):
    backend, needed = CpuBackend(threads), []
    address = backend.compiler.address

    def note(kernel, names=(), bfloat16=()):
        needed[-1].add((kernel, tuple(names)))
        return address(kernel, names, bfloat16)

    monkeypatch.setattr(backend.compiler, "address", note)
    for size in np.random.default_rng(0).integers((1, 14, 14), (20, 50, 50), (55, 3)).tolist():
        needed.append(set())
        gradients(backend, *size)
    assert not set.union(*needed[5:]) - set.union(*needed[:5])


@pytest.mark.parametrize("threads", [1, 3])
def test_a_second_caller_works_alone_until_the_helpers_are_free(threads):
    """Each job is a Python function here, so that it can wait for the other caller."""
    pool, calls = pool_for(CpuBackend(threads).compiler, threads), []
    first_began, second_began, first_ended = (threading.Event() for _ in range(3))
    together = threading.Barrier(threads, timeout=30)

    def run_jobs(*jobs):
        signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)
        entries = [(signature(lambda *_, f=f: calls.append(f())), tasks) for f, tasks in jobs]
        rows = [(ctypes.cast(entry, ctypes.c_void_p).value, 0, tasks) for entry, tasks in entries]
        pool.run(np.array(rows, np.int64), 0)

    def first():
        run_jobs((lambda: first_began.set() or second_began.wait(30), 1))
        first_ended.set()

    with ThreadPoolExecutor(1) as executor:
        executor.submit(first)
        assert first_began.wait(30)
        run_jobs(
            (lambda: second_began.set() or first_ended.wait(30), 1),
            (lambda: together.wait() >= 0, threads),
        )
    assert calls == [True] * (2 + threads)


@pytest.mark.parametrize("threads", [1, 2])
def test_callers_that_run_at_once_change_no_bit(threads):
    def on(batch):
        return gradients(CpuBackend(threads), batch, 33, 30).tobytes()

    batches = [37, 20, 9] * 4
    with ThreadPoolExecutor(3) as executor:
        assert list(executor.map(on, batches)) == [on(batch) for batch in batches[:3]] * 4


def test_threads_follow_the_setting_and_else_the_containers_quota(monkeypatch, tmp_path):
    monkeypatch.setattr("cupresso.backends.cores._CPU_LIMIT", limit := tmp_path / "cpu.max")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64), raising=False)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    for text, threads in (("max 100000", 64), ("250000 100000", 3)):
        limit.write_text(text)
        assert machine.default_threads() == threads
    monkeypatch.setenv("OMP_NUM_THREADS", "5")
    assert machine.default_threads() == 5


def test_the_cache_saves_compiling_and_survives_damage(monkeypatch, tmp_path):
    monkeypatch.setenv("CUPRESSO_CACHE_DIR", str(tmp_path))
    compiled, optimised = [], Compiler.optimised
    monkeypatch.setattr(Compiler, "optimised", lambda *a: compiled.append(1) or optimised(*a))

    def compiles():
        compiled.clear()
        assert Compiler(machine.host_machine()).address(ScatterKernel(), SCATTER_ARGUMENTS)
        return bool(compiled)

    assert [compiles(), compiles()] == [True, False]
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(entry.read_bytes()[:-9])
    assert [compiles(), compiles()] == [True, False]


@pytest.mark.parametrize("name", ["ir/formula.py", "cpu/codegen/llvm_ir.py", "cpu/new/folder.py"])
def test_a_change_to_any_source_of_the_back_ends_compiles_anew(name, monkeypatch, tmp_path):
    sources = shutil.copytree(compiler._SOURCES, tmp_path / "backends")
    monkeypatch.setattr(compiler, "_SOURCES", sources)
    monkeypatch.setenv("CUPRESSO_CACHE_DIR", str(tmp_path / "cache"))

    def entries():
        Compiler(machine.host_machine()).address(ScatterKernel(), SCATTER_ARGUMENTS)
        return len(os.listdir(tmp_path / "cache"))

    assert [entries(), entries()] == [1, 1]
    (sources / name).parent.mkdir(exist_ok=True)
    (sources / name).write_text("changed = True")
    assert entries() == 2


def test_a_cache_that_cannot_be_written_only_warns(monkeypatch, tmp_path, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("CUPRESSO_CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert Compiler(machine.host_machine()).address(ScatterKernel(), SCATTER_ARGUMENTS)
    assert "CUPRESSO_CACHE_DIR" in caplog.text


def test_a_process_exits_cleanly_while_its_helpers_spin():
    script = (
        "from cupresso.backends import cpu, plan; from cupresso.backends.ir import program, tensor;"
        "x, ops = tensor.Tensor.dense((10**6,), persistent=True), program.Program();"
        "ops.assign(x, x + 1);"
        "plan.Plan(ops, plan.Workspace(cpu.CpuBackend(4))).run()"
    )
    subprocess.run([sys.executable, "-P", "-c", script], check=True, timeout=60)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("triple", "processor", "lanes", "instruction"),
    [
        ("x86_64-unknown-linux-gnu", "znver4", 16, "vfmadd231ps\t%zmm"),
        ("aarch64-unknown-linux-gnu", "neoverse-n1", 4, "fmla\tv"),
    ],
)
def test_kernels_compile_for_other_processors(triple, processor, lanes, instruction):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    compiler = Compiler.__new__(Compiler)
    compiler.machine = machine.Machine(triple, processor, "", lanes, 32)
    compiler._target = compiler._target_machine()
    for kernel in (MainLoop(), WorkerLoop()):
        assert compiler._target.emit_object(compiler.optimised(kernel, [], "kernel"))
    assert instruction in compiler._target.emit_assembly(
        compiler.optimised(Gemm(lanes), [], "gemm")
    )


@pytest.mark.parametrize("name", ["cpu-16", "cpu-8", "cpu-4"])
@pytest.mark.parametrize("is_turned", [False, True])
def test_skipping_the_zeros_of_a_product_changes_no_bit(name, is_turned, monkeypatch):
    rng = np.random.default_rng(0)
    left, right, bias = (rng.standard_normal(x, np.float32) for x in ((130, 300), (300, 141), 141))
    sparse = left * (rng.random(left.shape) < 0.1)
    mixed = np.vstack([sparse[:70], left[70:]])
    right[7], sparse[:, 7], mixed[:, 7] = 0, 0, 0

    def product(a, b=right):
        def build(ops, a, b, bias):
            return [ops.matmul(a.transpose() if is_turned else a, b) + bias]

        return run(backend_named(name), build, a.T.copy() if is_turned else a, b, bias)[0]

    np.testing.assert_allclose(product(sparse), sparse @ right + bias, atol=1e-4)
    np.testing.assert_array_equal(product(sparse)[:70], product(mixed)[:70])
    for poison in (np.nan, np.inf, -np.inf):
        poisoned = right.copy()
        poisoned[7, 140] = poison
        assert (np.isnan(product(sparse, poisoned)) == (np.arange(141) == 140)).all()

    # With the sparse kernel's launch left out, only a dense product gets a result.
    try_sparse = sparse_kernel.try_sparse

    def without_product(*operands):
        launches, switch = try_sparse(*operands)
        return launches[:-1], switch

    expected = product(sparse), product(mixed)
    monkeypatch.setattr(sparse_kernel, "try_sparse", without_product)
    assert not np.array_equal(product(sparse), expected[0])
    np.testing.assert_array_equal(product(mixed), expected[1])


def test_a_matmul_that_packs_a_large_transposed_left_side_gives_the_product():
    rng = np.random.default_rng(0)
    left, right = rng.standard_normal((301, 2003), "f").T, rng.standard_normal((301, 70), "f")
    product = run(CpuBackend(), lambda ops, a, b: ops.matmul(a, b), left, right)
    np.testing.assert_allclose(product, left.astype(float) @ right, atol=1e-3)

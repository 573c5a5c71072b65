"""The emulator stands in for a GPU, so it must catch the bugs that are planted here."""

import gc

import numpy as np
import pytest

from cupresso.backends.cuda import CudaBackend
from cupresso.backends.cuda.codegen import kernel
from cupresso.backends.cuda.runtime import graphs, uploads
from cupresso.backends.ir.expr import Constant
from cupresso.backends.ir.ops import Map

from support.gpu import emulated_cupy
from support.programs import run, variable


@pytest.fixture
def cupy():
    with emulated_cupy() as module:
        yield module


def ones(*shape):
    return np.ones(shape, np.float32)


def multiply(backend):
    run(backend, lambda ops, left, right: ops.matmul(left, right), ones(70, 40), ones(40, 5))


def multiply_in_tf32(backend):
    backend.uses_tf32 = True
    run(backend, lambda ops, left, right: ops.matmul(left, right), ones(30, 80), ones(80, 8))


def add_one(backend):
    run(backend, lambda ops, x: x[1:] + 1, ones(9))


def add_up(backend):
    run(backend, lambda ops, x: ops.sum(x, 1), ones(3, 100))


KERNEL_BUGS = {
    "a stray read that never reaches the result": (
        multiply,
        "min(first + outer + i * SPACING, last)",
        "first + outer + i * SPACING",
        "read out of bounds",
    ),
    "no barrier after a panel has arrived": (
        multiply,
        "__syncthreads();  // This stage",
        "// This stage",
        "has not been waited for|uninitialised",
    ),
    "a wait for one group of copies too few": (
        multiply,
        "wait_for_copies<STAGES - 2>",
        "wait_for_copies<STAGES - 1>",
        "a copy that has not been waited for",
    ),
    "copies that arrive among the sums": (
        multiply,
        "wait_for_copies<0>();",
        "",
        "a copy that has not been waited for",
    ),
    "a barrier before the wait, not after it": (
        multiply_in_tf32,
        "    if constexpr (HAS_ASYNC_COPIES) {\n      wait_for_copies<STAGES - 2>();\n    }\n"
        "    __syncthreads();",
        "__syncthreads();\nwait_for_copies<STAGES - 2>();",
        "has not been waited for|race with another thread's write",
    ),
    "a tensor instruction in only some lanes": (
        multiply_in_tf32,
        "multiply_in_warp<sizeof",
        "if (threadIdx.x % 32) multiply_in_warp<sizeof",
        "divergent warp",
    ),
    "a misaligned asynchronous copy": (
        multiply_in_tf32,
        "SPACING, 0), from, inside",
        "SPACING, 0), from + 1, inside",
        "misaligned",
    ),
    "two blocks with one tile": (
        multiply,
        "tile / tiles_across * T::ROWS",
        "0",
        "race with another thread's write, in thread 0 of block 1",
    ),
    "a misaligned vector": (
        add_one,
        "if (step != 0) {\n      values",
        "if (true) {\n      values",
        "misaligned",
    ),
    "one shared array running into the next": (
        multiply,
        "values[32 * T::warp_down() +",
        "values[32 * T::warp_down() + 40 +",
        "array index out of bounds|write out of bounds",
    ),
    "a store for an output that does not exist": (
        add_up,
        "if (lane < count) {",
        "if (lane <= count) {",
        "write out of bounds|race",
    ),
    "a barrier that only some threads reach": (
        add_up,
        "  if (role.member == 0) {",
        "  if (role.member == 0) {\n__syncthreads();",
        "divergent barrier",
    ),
    "an index that overflows": (
        add_up,
        "team = block * partition.teams",
        "team = 0x40000000 * partition.teams",
        "signed overflow",
    ),
    "a field that the host leaves out": (
        add_up,
        "  int adjacent;\n",
        "  int adjacent;\n  int forgotten;\n",
        "missing initializer",
    ),
}


@pytest.mark.parametrize("bug", KERNEL_BUGS)
def test_a_bug_planted_in_a_kernel_is_caught(cupy, monkeypatch, bug):
    program, right, wrong, message = KERNEL_BUGS[bug]
    backend, read_header = CudaBackend(), kernel._read_header
    cupy._machine.architectures = ()
    monkeypatch.setattr(
        kernel, "_read_header", lambda name: read_header(name).replace(right, wrong)
    )
    with pytest.raises(cupy._Fault, match=message):
        program(backend)


@pytest.mark.parametrize(
    ("kind", "stride", "conflicts"),
    [("int", 1, 0), ("int", 0, 0), ("int", 2, 1), ("int", 32, 31), ("Quad", 1, 0), ("Quad", 2, 4)],
)
def test_bank_conflicts_are_counted(cupy, kind, stride, conflicts):
    source = f"""
    struct alignas(16) Quad {{ int at[4]; }};
    extern "C" __global__ void read(int* x, int stride) {{
      __shared__ {kind} values[1024];
      for (int i = threadIdx.x; i < 1024; i += 32) values[i] = reinterpret_cast<{kind}*>(x)[i % 32];
      __syncthreads();
      reinterpret_cast<{kind}*>(x)[threadIdx.x] = values[threadIdx.x * stride];
    }}"""
    cupy._machine.architectures, cupy._machine.bank_conflicts = (), 0
    with cupy.cuda.Stream() as stream:
        arguments = cupy.empty(128, np.int32), np.int32(stride)
        cupy.RawModule(source).get_function("read")((1,), (32,), arguments)
        stream.synchronize()
    assert cupy._machine.bank_conflicts == conflicts


FILL = 'extern "C" __global__ void fill(float* x, int value) { x[threadIdx.x] = value; }'


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("x[0] = INFINITY;", "NVRTC fails"),
        ("float all[99]; for (int i = 0; i < n; ++i) all[i] = x[i]; x[0] = all[n / 2];", "spills"),
    ],
)
def test_nvrtc_refuses_what_a_gpu_would_not_take_or_run_well(cupy, body, message):
    module = cupy.RawModule(f'extern "C" __global__ void bad(float* x, int n) {{ {body} }}')
    with pytest.raises(cupy._Fault, match=message):
        module.get_function("bad")


def test_arguments_of_the_wrong_type_or_count_are_refused(cupy):
    fill, three = cupy.RawModule(FILL).get_function("fill"), np.int32(3)
    with cupy.cuda.Stream():
        x = cupy.empty(4, np.float32)
        for arguments in [(x, 3), (x, np.int64(3)), (x.view(np.int32), three), (ones(4), three)]:
            with pytest.raises(cupy._Fault, match="wrong type"):
                fill((1,), (4,), arguments)
        with pytest.raises(cupy._Fault, match="expected 2 arguments"):
            fill((1,), (4,), (x,))
        with pytest.raises(cupy._Fault, match="cannot launch 0 blocks"):
            fill((0,), (4,), (x, three))
        fill((1,), (4,), (x, three))
        assert x.get().tolist() == [3, 3, 3, 3]


@pytest.mark.parametrize(
    "misuse",
    [
        lambda cupy, stream, x: cupy.empty(1, np.float32),
        lambda cupy, stream, x: cupy.RawModule(FILL).get_function("fill"),
        lambda cupy, stream, x: x.get(),
        lambda cupy, stream, x: x.set(ones(4)),
        lambda cupy, stream, x: stream.synchronize(),
    ],
    ids=["allocating", "compiling", "downloading", "uploading", "waiting"],
)
def test_only_launches_can_be_captured(cupy, misuse):
    with cupy.cuda.Stream() as stream:
        x = cupy.empty(4, np.float32)
        stream.begin_capture()
        with pytest.raises(cupy._Fault, match="under capture"):
            misuse(cupy, stream, x)


def test_work_on_the_wrong_device_or_stream_is_caught(cupy):
    memory = CudaBackend(1).allocate(4)
    with pytest.raises(cupy._Fault, match="default stream"):
        memory.get()
    cupy.cuda.Device(0).use()
    with cupy.cuda.Stream(), pytest.raises(cupy._Fault, match="while device 0 is current"):
        memory.get()


def test_opening_a_device_that_nobody_asked_for_is_caught(cupy):
    with pytest.raises(cupy._Fault, match="back to device 0 opens it"), cupy.cuda.Device(1):
        pass


def test_the_pool_keeps_freed_blocks_and_a_small_array_pins_a_large_one(cupy):
    machine, pool = cupy._machine, cupy.get_default_memory_pool()
    with cupy.cuda.Stream():
        cupy.empty(2**20, np.uint8)
        assert (machine.allocated, machine.reserved) == (0, 2**20)
        small = cupy.empty(1, np.uint8)
    pool.free_all_blocks()
    assert machine.reserved == 2**20
    del small
    pool.free_all_blocks()
    assert machine.reserved == 0


def test_reading_an_event_too_soon_is_caught(cupy):
    stream = cupy.cuda.Stream()
    with pytest.raises(cupy._Fault, match="has not happened"):
        cupy.cuda.get_elapsed_time(stream.record(), stream.record())


def test_a_graph_that_outlives_its_memory_is_caught(cupy, monkeypatch):
    enqueue = graphs._enqueue

    def enqueue_and_forget(calls):
        enqueue(calls)
        calls.clear()

    backend = CudaBackend()
    monkeypatch.setattr(graphs, "_enqueue", enqueue_and_forget)
    replay = backend.prepare([Map((variable(backend, ones(3)),), (Constant(2.0),))])
    gc.collect()
    with pytest.raises(cupy._Fault, match="freed memory"):
        replay()


@pytest.mark.parametrize("waits", [True, False])
def test_pinned_memory_that_is_reused_too_soon_spoils_the_copy(cupy, monkeypatch, waits):
    monkeypatch.setattr(uploads, "_CHUNK_BYTES", 512)
    backend, values = CudaBackend(), np.arange(5000, dtype=np.float32)
    if not waits:
        monkeypatch.setattr(uploads.Uploader, "_wait_for_room", lambda self: None)
    assert np.array_equal(backend.read(variable(backend, values)), values) == waits


def test_pinned_memory_that_is_dropped_too_soon_spoils_the_copy(cupy):
    backend = CudaBackend()
    tensor = variable(backend, ones(3))
    backend._uploader._pinned = None
    assert np.isnan(backend.read(tensor)).all()

"""Kernels at the sizes where the cuda back end changes its method, and at its limits."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from cupresso.backends.cuda import CudaBackend, check_once
from cupresso.backends.cuda.codegen import kernel
from cupresso.backends.cuda.codegen.index_space import divisor
from cupresso.backends.cuda.codegen.kernel import Kernel
from cupresso.backends.cuda.kernels import maps, primitives, reductions
from cupresso.backends.ir.expr import maximum
from cupresso.backends.ir.geometry import ConvGeometry, Window
from cupresso.backends.ir.precision import Precision
from cupresso.backends.ir.program import Program
from cupresso.backends.ir.tensor import DType, Tensor, positions
from cupresso.engine.execution.devices import open_backend, usable_precision
from cupresso.errors import CupressoError

from support.backends import backend_named
from support.gpu import cuda_backend, emulated_cupy
from support.programs import relative_error, run


@pytest.fixture
def gpu():
    return backend_named("cuda")


def normal(*shapes):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def assert_conforms(gpu, build, *arrays):
    expected = run(backend_named("float64"), build, *arrays)
    for actual, wanted in zip(run(gpu, build, *arrays), expected, strict=True):
        assert relative_error(actual, wanted) < 2e-6


@pytest.mark.parametrize("value", [1, 2, 3, 7, 25, 641, 2**16, 10**9 + 7, 2**31 - 1])
def test_a_divisor_is_exact_up_to_the_largest_index(value):
    fields, top = divisor(value).fields, 2**31 - 1
    for dividend in (0, value - 1, value, top // value * value - 1, top // value * value, top):
        high = dividend * int(fields["multiplier"]) >> 32
        assert (high + dividend) % 2**32 >> fields["shift"] == dividend // value


@pytest.mark.parametrize(
    ("channels", "groups", "window"),
    [
        ((120, 250), 2, Window((5, 4), (5, 4), (3, 3), (1, 1), (1, 1), (1, 1))),
        ((6, 12), 6, Window((20, 21), (20, 21), (3, 3), (1, 1), (1, 1), (1, 1))),
        ((8, 8), 8, Window((9, 7), (5, 7), (3, 5), (2, 1), (1, 2), (1, 1))),
        ((5, 7), 1, Window((23, 19), (5, 2), (4, 3), (4, 6), (3, 0), (2, 4))),
        ((5, 7), 1, Window((2, 3), (1, 1), (3, 3), (5, 5), (1, 1), (1, 1))),
    ],
    ids=[
        "wide groups",
        "thin groups split",
        "depthwise in vectors",
        "stride shares a factor with dilation",
        "long stride",
    ],
)
def test_convolution_by_each_method(gpu, channels, groups, window):
    (inputs, outputs), geometry = channels, ConvGeometry(window, groups)

    def build(ops, x, w, dy):
        return ops.convolve(x, w, geometry), *ops.convolve_gradients(x, w, dy, geometry)

    filters = (outputs, inputs // groups, *window.kernel)
    arrays = normal((2, inputs, *window.input), filters, (2, outputs, *window.output))
    assert_conforms(gpu, build, *arrays)


def test_matmul_of_reversed_stepped_and_broadcast_views(gpu):
    def build(ops, left, right):
        repeated = right[:1].broadcast_to((70, 9))
        return ops.matmul(left[::-1, ::2], right[::-1]), ops.matmul(left[:, 70:], repeated)

    assert_conforms(gpu, build, *normal((67, 140), (70, 9)))


def test_long_maxima_and_sums_over_separate_axes(gpu):
    def build(ops, x):
        return ops.max(x, (0, 2)), ops.sum(x, (0, 2)), ops.max(x), ops.argmax(x, 0)

    assert_conforms(gpu, build, *normal((700, 3, 40)))


def test_a_map_over_more_axes_than_usual(gpu):
    (x,) = normal((2, 3, 2, 3, 2, 3))
    result = run(gpu, lambda ops, x: ops.copy(x.transpose()), x)
    np.testing.assert_array_equal(result, x.T)


@pytest.mark.parametrize(("count", "width"), [(300, 5), (1100, 8)])
def test_scatter_add_sorts_many_rows_with_frequent_and_invalid_indices(gpu, count, width):
    (rows,), rng = normal((count, width)), np.random.default_rng(0)
    index = np.where(rng.random(count) < 0.6, 7, rng.integers(-3, 43, count))
    assert_conforms(gpu, lambda ops, rows, index: [ops.scatter_add(rows, index, 40)], rows, index)


def test_scatter_add_only_clears_the_rows_that_no_index_names(gpu):
    def blocks(height):
        ops = Program()
        ops.scatter_add(Tensor.dense((8192, 512)), Tensor.dense((8192,), DType.INT), height)
        _, scatter = gpu.lower(ops.operations[0])
        return [launch.blocks for launch in primitives.launches(scatter)]

    assert blocks(50_000) == blocks(50)


@pytest.mark.parametrize("shape", [(3, 8, 33, 5), (2, 64, 6, 8), (5, 6, 7, 9)])
@pytest.mark.parametrize("is_channels_last", [True, False])
def test_threads_that_take_many_rounds(gpu, monkeypatch, shape, is_channels_last):
    monkeypatch.setattr(maps, "_WANTED_THREADS", 8)
    monkeypatch.setattr(reductions, "_WANTED_BLOCKS", 2)
    monkeypatch.setattr(reductions, "_MIN_ROUNDS_IN_SPLIT", 1)
    x, y, scale, mask = normal(shape, shape, (1, shape[1], 1, 1), (shape[0], 1, *shape[2:]))
    if is_channels_last:
        x, y = (np.moveaxis(np.moveaxis(each, 1, -1).copy(), -1, 1) for each in (x, y))

    def build(ops, x, y, scale, mask):
        mapped = (
            x * y,
            x * scale,
            x * mask,
            x * scale * mask + positions(shape),
            x[:, 1:] * y[:, :-1],
        )
        return *mapped, *(ops.sum(each, (0, 2, 3)) for each in (x * y, x * scale, x * mask))

    assert_conforms(gpu, build, x, y, scale, mask)


def test_a_loop_whose_rows_are_aligned_only_at_some_steps(gpu):
    def build(ops, x):
        with ops.loop(4) as at:
            ops.assign(at(x[:, :8]), at(x[:, :8]) * 2)
        return [x]

    assert_conforms(gpu, build, *normal((4, 9)))


def test_the_self_check_passes_once_and_is_remembered(monkeypatch, tmp_path):
    monkeypatch.setenv("CUPRESSO_CACHE_DIR", str(tmp_path))
    check_once(cuda_backend(), backend_named("reference"))
    check_once(cuda_backend(), None)
    monkeypatch.setattr(CudaBackend, "versions", (99, 0))
    with pytest.raises(AttributeError):  # Another driver is checked anew, which needs a CPU.
        check_once(cuda_backend(), None)


@pytest.mark.parametrize(
    ("precision", "right", "wrong", "culprit"),
    [
        ("float32", "{ total += other.total; }", "{ total -= other.total; }", "reduce_axes"),
        pytest.param(
            "bf16", "2 * slot + second", "2 * slot + 1 - second", "gemm", marks=pytest.mark.slow
        ),
    ],
)
def test_a_wrong_kernel_is_an_error_that_names_it(
    precision, right, wrong, culprit, monkeypatch, tmp_path
):
    monkeypatch.setenv("CUPRESSO_CACHE_DIR", str(tmp_path))
    read_header = kernel._read_header
    monkeypatch.setattr(
        kernel, "_read_header", lambda name: read_header(name).replace(right, wrong)
    )
    with emulated_cupy(), pytest.raises(CupressoError, match=f"wrongly: .*kernels? .*{culprit}"):
        usable_precision(open_backend(0, asked_by="solver_mode"), Precision(precision))
    assert len([*tmp_path.glob("checked_*")]) == (precision == "bf16")


def test_constants_wrap_and_overflow_as_32_bit_numbers(gpu):
    x = np.int32([1, -5])
    wrapped, huge = run(gpu, lambda ops, x: (x * 0x9E3779B9, maximum(x, 1e60)), x)
    assert wrapped.view(np.uint32).tolist() == [0x9E3779B9, -5 * 0x9E3779B9 % 2**32]
    assert huge.tolist() == [np.inf, np.inf]


def test_more_elements_than_an_index_can_count_are_refused(gpu):
    with pytest.raises(CupressoError, match=r"4,294,967,296 elements.*batch_size"):
        run(gpu, lambda ops: ops.sum(positions((1, 1)).broadcast_to((2**16, 2**16))))


def test_arguments_that_do_not_fit_are_refused():
    with pytest.raises(OverflowError, match="32 bits for size"):
        Kernel("unused").declare("size", 2**31)
    with pytest.raises(TypeError, match="for name but got str"):
        Kernel("unused").declare("name", "conv1")
    crowded = Kernel("unused")
    for number in range(400):
        crowded.declare(f"operand{number}", Tensor.dense((1,)))
    with pytest.raises(CupressoError, match="4096"):
        crowded.launch(1)


@pytest.mark.slow
def test_every_kernel_of_the_suite_compiles_without_spills_for_every_architecture():
    root = Path(__file__).parents[3]
    command = [sys.executable, "-Pm", "pytest", "tests/backends", "-k", "cuda", "-m", "not slow"]
    environment = os.environ | {"CUPRESSO_TEST_ARCHITECTURES": "all", "CUPRESSO_TEST_GPU": "0"}
    result = subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout

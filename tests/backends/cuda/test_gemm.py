"""The GEMM's tiles, layouts and methods."""

from dataclasses import replace

import numpy as np
import pytest

from cupresso.backends.cuda import CudaBackend
from cupresso.backends.cuda.kernels.gemm import Gemm
from cupresso.backends.cuda.kernels.tiles import TILES, Method
from cupresso.backends.ir.geometry import ConvGeometry
from cupresso.backends.ir.ops import Map
from cupresso.backends.ir.tensor import DType, Tensor, positions

from support.backends import backend_named
from support.convolutions import convolution_arrays, window
from support.gpu import ON_REAL_GPU, emulated_cupy
from support.nets import normal
from support.programs import relative_error, run, variable

METHODS = {
    "float32": (Method.FLOAT32, DType.REAL),
    "tf32": (Method.TENSOR_CORES, DType.REAL),
    "bf16": (Method.TENSOR_CORES, DType.BFLOAT16),
}
QUICK = {("float32", "CF"), ("tf32", "FC"), ("bf16", "FC")}


@pytest.fixture
def gpu():
    return backend_named("cuda")


def multiply(gpu, name, tile, left, right):
    """Return `left` times the transpose of `right`. Each keeps its order in memory."""
    (method, dtype), copies, sides = METHODS[name], [], []
    if method is Method.TENSOR_CORES and not gpu.has_bfloat16:
        pytest.skip("this card has no TF32 or bf16")
    for array in (left, right):
        given = variable(gpu, array)
        sides.append(Tensor.dense(given.shape, dtype, given.order, persistent=True))
        copies.append(Map((sides[-1],), (given,)))
    target = Tensor.dense((1, len(left), len(right)), persistent=True)
    op = Gemm(target, positions((len(left),)), *(x[None] for x in sides), left.shape[1], method)
    gpu.prepare([*copies, replace(op, tile=tile)])()
    return gpu.read(target)[0]


def small_integers(orders, rows, columns, depth):
    """Every method multiplies these exactly."""
    rng = np.random.default_rng(0)
    pairs = zip((rows, columns), orders, strict=True)
    return [rng.integers(-9, 10, (size, depth)).astype("f", order) for size, order in pairs]


def variants():
    for name in METHODS:
        for orders in ("CC", "CF", "FC", "FF"):
            for tile in TILES:
                is_quick = (name, orders) in QUICK and tile == TILES[0]
                marks = () if is_quick else pytest.mark.slow
                yield pytest.param(
                    name,
                    orders,
                    tile,
                    marks=marks,
                    id=f"{name}-{orders}-{tile.rows}x{tile.columns}",
                )


@pytest.mark.parametrize(("name", "orders", "tile"), list(variants()))
def test_each_tile_is_exact_at_its_edges_and_has_no_bank_conflict(
    gpu, name, orders, tile, monkeypatch
):
    left, right = small_integers(orders, tile.rows + 8, tile.columns - 8, 104)
    if not ON_REAL_GPU:
        monkeypatch.setattr(gpu._cupy._machine, "bank_conflicts", 0)
    np.testing.assert_array_equal(multiply(gpu, name, tile, left, right), left @ right.T)
    assert ON_REAL_GPU or gpu._cupy._machine.bank_conflicts == 0


@pytest.mark.slow
@pytest.mark.parametrize("name", METHODS)
@pytest.mark.parametrize("orders", ["CF", "FC"])
@pytest.mark.parametrize("tile", [tile for tile in TILES if not tile.is_large])
def test_operands_that_are_not_aligned(gpu, name, orders, tile):
    left, right = small_integers(orders, 67, 35, 71)
    np.testing.assert_array_equal(multiply(gpu, name, tile, left, right), left @ right.T)


@pytest.mark.slow
@pytest.mark.parametrize("name", METHODS)
def test_every_tile_gives_the_same_bits(gpu, name):
    left, right = normal(40, 104), np.asfortranarray(normal(24, 104))
    assert len({multiply(gpu, name, tile, left, right).tobytes() for tile in TILES}) == 1


def test_tf32_keeps_ten_bits_with_no_bias_and_keeps_nan(gpu):
    values = np.exp2(np.random.default_rng(0).uniform(-8, 8, (32, 32))).astype("f", order="F")
    values[0, 0] = np.uint32(0x7FFFFFFF).view("f")  # the NaN that a card makes
    found = multiply(gpu, "tf32", TILES[0], values, np.eye(32, dtype="f"))
    assert np.isnan(found[0]).all()
    errors = found[1:] / values[1:] - 1
    assert not (found[1:].view(np.uint32) & 0x1FFF).any()
    assert np.abs(errors).max() < 2**-10 * 0.64
    assert abs(errors.mean()) < 3e-5


def gradients(backend, channels):
    geometry = ConvGeometry(window((7, 6), 3, stride=2, pad=1))

    def build(ops, x, w, dy):
        return ops.convolve(x, w, geometry), *ops.convolve_gradients(x, w, dy, geometry)

    return run(backend, build, *convolution_arrays(2, *channels, geometry))


@pytest.mark.slow
@pytest.mark.parametrize("channels", [(16, 128), (5, 7)])
def test_a_convolution_in_tf32(gpu, channels, monkeypatch):
    monkeypatch.setattr(gpu, "uses_tf32", gpu.has_bfloat16)
    for found, exact in zip(
        gradients(gpu, channels), gradients(backend_named("float64"), channels), strict=True
    ):
        assert relative_error(found, exact) < 5e-4


@pytest.mark.parametrize("channels", [(8, 12), pytest.param((5, 7), marks=pytest.mark.slow)])
def test_a_card_with_no_asynchronous_copies_or_tensor_instructions(channels):
    with emulated_cupy() as cupy:
        cupy._machine.capability = (7, 5)
        older = CudaBackend(uses_tf32=True)
    assert not older.has_bfloat16
    for found, exact in zip(
        gradients(older, channels), gradients(backend_named("float64"), channels), strict=True
    ):
        assert relative_error(found, exact) < 2e-6

"""Conformance in bf16. A processor with no such instructions emulates them here."""

from dataclasses import replace

import numpy as np
import pytest

from cupresso.backends.cpu.kernels.gemm import Gemm
from cupresso.backends.cpu.machine import host_machine
from cupresso.backends.cpu.runtime.compiler import Compiler
from cupresso.backends.ir.expr import maximum, where
from cupresso.backends.ir.geometry import ConvGeometry
from cupresso.backends.ir.precision import Precision

from support.backends import backend_named
from support.convolutions import CONVOLUTIONS, convolution_arrays, window
from support.programs import relative_error, run

EXACT = backend_named("float64")
BACKENDS = ["reference", "cpu-16", pytest.param("cpu-8", marks=pytest.mark.slow)]
WITH_GPU = [*BACKENDS, pytest.param("cuda", marks=pytest.mark.slow)]


def rounded(x):
    """Keep the upper half of each float32, rounding to the nearest and ties to even."""
    bits = np.asarray(x, np.float32).view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(np.float32)


def in_bf16(name, build, *arrays):
    return run(backend_named(name), build, *arrays, precision=Precision.BF16)


def assert_exact_products(name, build, *arrays):
    """Operands that bfloat16 holds exactly leave only the error of float32 sums."""
    arrays = [rounded(x) for x in arrays]
    pairs = zip(in_bf16(name, build, *arrays), run(EXACT, build, *arrays), strict=True)
    for actual, expected in pairs:
        assert relative_error(actual, expected) < 2e-5


@pytest.mark.parametrize("name", BACKENDS)
@pytest.mark.parametrize("case", CONVOLUTIONS)
def test_a_convolution_and_its_gradients_sum_in_float32(name, case):
    geometry = CONVOLUTIONS[case][-1]

    def build(ops, x, w, dy):
        return ops.convolve(x, w, geometry), *ops.convolve_gradients(x, w, dy, geometry)

    assert_exact_products(name, build, *convolution_arrays(*CONVOLUTIONS[case]))


@pytest.mark.parametrize("name", BACKENDS)
@pytest.mark.parametrize("orders", ["CC", "CF", "FC", "FF"])
@pytest.mark.parametrize("sizes", [(50, 17, 3), (64, 401, 35), (301, 32, 300), (1030, 19, 1)])
def test_a_matmul_rounds_its_operands_to_the_nearest(name, orders, sizes):
    rng = np.random.default_rng(0)
    a = rng.standard_normal(sizes[:2]).astype(np.float32, order=orders[0])
    b = rng.standard_normal(sizes[1:]).astype(np.float32, order=orders[1])
    product = in_bf16(name, lambda ops, a, b: ops.matmul(a, b) + 1, a, b)
    assert relative_error(product, rounded(a).astype(float) @ rounded(b) + 1) < 1e-6


@pytest.mark.parametrize("name", ["reference", "cpu-16", "cpu-4"])
def test_rounding_takes_ties_to_even_and_keeps_infinity_and_nan(name):
    ulp = 2.0**-7
    given = [1 + ulp / 2, 1 + 1.5 * ulp, 1 + 0.51 * ulp, -1 - 0.49 * ulp, np.inf, np.nan, 3.4e38]
    wanted = [1, 1 + 2 * ulp, 1 + ulp, -1, np.inf, np.nan, np.inf]
    a = np.zeros((64, 16), np.float32)
    a[: len(given), 0] = given
    product = in_bf16(name, lambda ops, a, b: ops.matmul(a, b), a, np.ones((16, 1), np.float32))
    np.testing.assert_array_equal(product[: len(given), 0], wanted)


@pytest.mark.parametrize("name", WITH_GPU)
@pytest.mark.parametrize(
    "case",
    [
        *(
            "first layer",
            "one channel",
            "5x5 unpadded",
            "3x3 wide",
            "3x3 grouped",
            "dilated",
            "3-D",
        ),
        *(
            "1x1",
            "1x1 strided",
            "depthwise",
            "3x3 wide, strided",
            "6x6 wide, grouped",
            "random 1",
            "groups of 4",
            "3x3 to few channels",
        ),
    ],
)
def test_each_method_reads_and_writes_activations_in_bfloat16(name, case):
    """The convolution lies between two that copy, so that all its activations are temporaries."""
    batch, *channels, geometry = CONVOLUTIONS[case]
    if name == "cuda":  # It stores activations in bfloat16 if the channels come in eights.
        if channels == [geometry.groups] * 2:
            channels, geometry = [24, 24], replace(geometry, groups=24)
        else:
            channels = [count + -count % (8 * geometry.groups) for count in channels]
    x, w, dy = map(rounded, convolution_arrays(batch, *channels, geometry))
    x[..., : x.shape[-1] // 2] = 0  # Winograd's checks then compute some outputs directly.

    def build(ops, x, w, dy, inputs, outputs):
        def copied(images, identity):
            return ops.convolve(images, identity, ConvGeometry(window(images.shape[2:], 1)))

        x, dy = copied(x, inputs), copied(dy, outputs)
        y = ops.map(maximum(ops.convolve(x, w, geometry), 0))
        dx, dw = ops.convolve_gradients(x, w, dy, geometry)
        return copied(y, outputs), copied(ops.map(where(x > 0, dx, 0)), inputs), dw

    ones = (1,) * geometry.window.rank
    identities = [np.eye(n, dtype="f").reshape(n, n, *ones) for n in (x.shape[1], len(w))]
    y, dx, dw = in_bf16(name, build, x, w, dy, *identities)
    exact_y, exact_dx, exact_dw = run(EXACT, build, x, w, dy, *identities)
    for actual, exact in ((y, exact_y), (dx, exact_dx)):
        np.testing.assert_allclose(actual, exact, rtol=2**-7, atol=1e-4 * np.abs(exact).max())
    np.testing.assert_array_equal(y, rounded(y))
    assert relative_error(dw, exact_dw) < 2e-5


@pytest.mark.skipif(not host_machine().is_x86, reason="LLVM has only this machine's architecture")
def test_the_micro_kernel_for_zen_4_multiplies_with_the_dot_product_instruction():
    zen = replace(
        host_machine(16), processor="znver4", features="", registers=32, has_bfloat16=True
    )
    compiler = Compiler(zen)
    assembly = compiler._target.emit_assembly(compiler.optimised(Gemm(16, True), (), "gemm"))
    assert assembly.count("vdpbf16ps") > 200
    assert "vfmadd" not in assembly

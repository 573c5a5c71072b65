"""The densities that a recorded program knows, and the kernels that they choose."""

import pytest

from cupresso.backends.cpu.kernels import conv_sparse

from support.nets import LayerHarness, layer, normal
from support.programs import relative_error

CONVOLUTION = layer("Convolution", "convolution_param { num_output: 12 kernel_size: 5 }", tops="c")
PARTS = {
    "2x2": ("Pooling", "pooling_param { pool: MAX kernel_size: 2 stride: 2 }"),
    "4x4": ("Pooling", "pooling_param { pool: MAX kernel_size: 4 stride: 4 }"),
    "overlapping": ("Pooling", "pooling_param { pool: MAX kernel_size: 3 stride: 1 }"),
    "global": ("Pooling", "pooling_param { pool: MAX global_pooling: true }"),
    "average": ("Pooling", "pooling_param { pool: AVE kernel_size: 2 stride: 2 }"),
    "maxout": ("Maxout", "maxout_param { pieces: 3 }"),
    "wide_maxout": ("Maxout", "maxout_param { pieces: 12 }"),
    **{kind: (kind, "") for kind in ("ReLU", "PReLU", "TanH", "Dropout", "Bias", "LRN")},
}
DENSITIES = {
    "2x2": 1 / 4,
    "ReLU 4x4": 1 / 16,
    "TanH Dropout global": 1 / 64,
    "Bias maxout 2x2 Dropout": 1 / 12,
    "PReLU wide_maxout": 1 / 12,
    "2x2 ReLU 2x2": 1 / 16,
    "overlapping": 36 / 64,
    "average": 1,
    "LRN 4x4": 1,
}


def harness(parts, backend):
    text, bottom = CONVOLUTION, "c"
    for number, part in enumerate(parts.split()):
        text += layer(*PARTS[part], bottom, top := f"t{number}", top)
        bottom = top
    return LayerHarness(text, {"x": normal(3, 6, 12, 12)}, backend)


@pytest.mark.parametrize("parts", DENSITIES)
def test_a_convolution_knows_how_many_zeros_its_gradient_must_have(parts, monkeypatch):
    seen = []

    def note(op, dense_speed):
        seen.append(op.density)
        return False

    monkeypatch.setattr(conv_sparse, "is_applicable", note)
    harness(parts, "cpu")
    assert seen == [pytest.approx(DENSITIES[parts])]


@pytest.mark.parametrize(("parts", "is_sparse"), [("ReLU 4x4", True), ("LRN 4x4", False)])
def test_only_a_sparse_gradient_takes_the_sparse_kernels(parts, is_sparse, monkeypatch):
    lowered, lower = [], conv_sparse.lower_gradients
    monkeypatch.setattr(
        conv_sparse, "lower_gradients", lambda op, machine: lowered.append(op) or lower(op, machine)
    )
    actual, expected = (harness(parts, name).run().arrays() for name in ("cpu", "float64"))
    assert bool(lowered) == is_sparse
    assert max(relative_error(actual[name], expected[name]) for name in expected) < 2e-5

import numpy as np
import pytest

from cupresso.backends.ir.program import Program
from cupresso.backends.ir.tensor import channels_last

from support.cases import (
    Case,
    CaseChecks,
    check_error,
)
from support.nets import (
    assert_close,
    build_net,
    check_backends_agree,
    check_gradients,
    input_layers,
    layer,
    normal,
    record_forward,
    run_layers,
)

X = normal(2, 6, 4, 5)


def concat(settings, axis, sizes):
    shapes = [(*X.shape[:axis], size, *X.shape[axis + 1 :]) for size in sizes]
    inputs = [normal(*shape, seed=number) for number, shape in enumerate(shapes)]
    return Case(
        "Concat", f"concat_param {{ {settings} }}", inputs, lambda *xs: np.concatenate(xs, axis)
    )


def cut(settings, axis, pieces):
    tops = pieces if isinstance(pieces, int) else len(pieces) + 1
    return Case(
        "Slice", f"slice_param {{ {settings} }}", [X], lambda x: np.split(x, pieces, axis), tops
    )


def crop(settings, shape, window):
    return Case(
        "Crop",
        f"crop_param {{ {settings} }}",
        [X, normal(*shape)],
        lambda x, _: x[window],
        constant=(1,),
    )


def reshape(settings, shape, kind="Reshape"):
    return Case(kind, f"{kind.lower()}_param {{ {settings} }}", [X], lambda x: x.reshape(shape))


ON_GPU = [
    concat("", 1, [2, 3]),
    Case("Tile", "tile_param { tiles: 3 }", [X], lambda x: np.tile(x, (1, 3, 1, 1))),
]
CASES = [
    *ON_GPU,
    concat("", 1, [2]),
    concat("concat_dim: 0", 0, [1, 2, 1]),
    concat("axis: -1", 3, [1, 4]),
    cut("", 1, 3),
    cut("", 1, 1),
    cut("slice_dim: 0", 0, 2),
    cut("axis: -1 slice_point: [1, 4]", 3, [1, 4]),
    crop("", (1, 1, 2, 3), np.s_[:, :, :2, :3]),
    crop("axis: 1 offset: 1", (9, 2, 3, 3), np.s_[:, 1:3, 1:4, 1:4]),
    crop("axis: -2 offset: [0, 2]", (1, 1, 4, 3), np.s_[:, :, :, 2:]),
    Case("Tile", "tile_param { axis: 0 tiles: 1 }", [X], lambda x: x),
    Case("Tile", "tile_param { axis: -1 tiles: 2000 }", [normal(2, 1)], lambda x: np.tile(x, 2000)),
    reshape("", (2, 120), "Flatten"),
    reshape("axis: 0 end_axis: -2", (48, 5), "Flatten"),
    reshape("axis: 2 end_axis: 1", (2, 6, 1, 4, 5), "Flatten"),
    reshape("shape { dim: [0, -1, 10] }", (2, 12, 10)),
    reshape("shape { dim: [0, 2, -1] } axis: 1 num_axes: 2", (2, 6, 2, 2, 5)),
    reshape("shape { dim: 1 } axis: -1", (2, 6, 4, 5, 1)),
    reshape("shape { dim: [1, 1] } num_axes: 0", (1, 1, 2, 6, 4, 5)),
    Case("Reshape", "", [normal(1, 1)], lambda x: x.reshape(())),
]


class TestEachCase(CaseChecks):
    cases = for_caffe = CASES
    on_gpu = ON_GPU


def test_convolutions_read_slices_and_write_into_a_concatenation():
    settings = "convolution_param { num_output: 3 kernel_size: 1 }"
    text = layer("Convolution", settings, tops="whole") + layer(
        "Slice", "slice_param { axis: 0 }", "whole", "a b", "cut"
    )
    text += layer("Convolution", settings, "a b", "c d", "both")
    text += layer("Concat", "concat_param { axis: 0 }", "d c", "y", "join")
    check_gradients(text, {"x": X[:, :, :3]})
    check_backends_agree(text, {"x": X[:, :, :3]})


@pytest.mark.parametrize(
    ("kind", "settings", "bottoms"),
    [
        ("Concat", "", "x y"),
        ("Tile", "tile_param { tiles: 2 }", "y"),
        ("LRN", "", "y"),
        ("BatchReindex", "", "y index"),
    ],
)
def test_a_new_tensor_keeps_the_layout_of_a_convolution(kind, settings, bottoms):
    text = input_layers({"x": X.shape, "index": (3,)})
    text += layer("Convolution", "convolution_param { num_output: 3 kernel_size: 1 }")
    net = build_net(text + layer(kind, settings, bottoms, "z", "new"))
    assert record_forward(net, Program()).tensors[net.outputs[-1]].is_dense(channels_last(4))


def test_work_in_place_on_a_view_leaves_its_source_alone():
    text = layer("Slice", "", tops="a b") + layer("Flatten", "", tops="flat", name="flat")
    text += layer("TanH", "", "a", "a", "one") + layer("Sigmoid", "", "flat", "flat", "two")
    assert_close(check_gradients(text, {"x": X}).tops["b"], X[:, 3:])


def test_an_empty_bottom_adds_nothing_to_a_concatenation():
    result = run_layers(layer("Concat", "", "none x"), {"none": X[:, :0], "x": X}, "cpu")
    assert_close(result.tops["y"], X)
    assert result.gradients["none"].shape == (2, 0, 4, 5)


def test_hundreds_of_slices_join_up_again():
    names, x = " ".join(f"piece{number}" for number in range(600)), normal(2, 600)
    result = run_layers(
        layer("Slice", tops=names) + layer("Concat", "", names, name="join"), {"x": x}, "cpu"
    )
    assert_close(result.tops["y"], x)
    assert_close(result.gradients["x"], result.top_gradients["y"])


def test_a_silenced_blob_is_no_output_and_has_a_gradient_of_zero():
    result = check_gradients(
        layer("Slice", tops="y rest") + layer("Silence", "", "rest", "", "hush"), {"x": X}
    )
    assert list(result.tops) == ["y"]
    assert not result.gradients["x"][:, 3:].any()


@pytest.mark.parametrize(
    ("kind", "settings", "shapes", "tops", "message"),
    [
        ("Concat", "", [(2, 3), (3, 3)], "y", '"x0" has shape (2, 3) and "x1" has (3, 3)'),
        ("Concat", "", [(2, 3), (2,)], "y", "may differ on axis 1 only"),
        ("Concat", "axis: 0 concat_dim: 0", [(2,)], "y", "either axis or concat_dim"),
        ("Slice", "", [(2, 3)], "a b", "size 3, which does not divide among 2 tops"),
        ("Slice", "slice_point: [1, 2]", [(2, 3)], "a b", "2 tops need 1 slice_point(s), not 2"),
        ("Slice", "slice_point: [2, 2]", [(2, 3)], "a b c", "must rise"),
        ("Slice", "slice_point: 4", [(2, 3)], "a b", "at most 3"),
        ("Crop", "axis: 1 offset: 2", [(2, 3), (2, 2)], "y", "2 at offset 2 does not fit into 3"),
        ("Crop", "axis: 1 offset: [0, 0]", [(2, 3), (2, 2)], "y", "offset is given 2 times"),
        ("Crop", "axis: 0", [(2, 3), (2,)], "y", "second bottom needs 2 axes"),
        ("Tile", "", [(2, 3)], "y", "set tiles"),
        ("Tile", "tiles: 2000000000", [(2, 3)], "y", "more than 2,147,483,647 elements"),
        ("Flatten", "axis: 2 end_axis: 0", [(2, 3, 4)], "y", "end_axis 0 lies before axis 2"),
        ("Flatten", "", [(2, 3)], "x0", "cannot work in place"),
        (
            "Reshape",
            "shape { dim: [4, -1] }",
            [(2, 3)],
            "y",
            "6 elements, which do not make (4, -1)",
        ),
        ("Reshape", "shape { dim: [-1, -1] }", [(2, 3)], "y", "only one may be negative"),
        ("Reshape", "shape { dim: [-2, 3] }", [(2, 3)], "y", "it must be -1"),
        ("Reshape", "shape { dim: [2, 3, 0] }", [(2, 3)], "y", "no size to copy"),
        ("Reshape", "axis: 1 num_axes: 2", [(2, 3)], "y", "do not lie within"),
    ],
)
def test_mistakes_are_named(kind, settings, shapes, tops, message):
    check_error(kind, f"{kind.lower()}_param {{ {settings} }}", shapes, message, tops)

import numpy as np
import pytest

from cupresso.errors import CupressoError

from support.nets import (
    FAST_BACKENDS,
    assert_close,
    check_backends_agree,
    check_gradients,
    layer,
    normal,
    run_layers,
)


@pytest.mark.parametrize("shape", [(3, 6), (2, 6, 3, 4)])
@pytest.mark.parametrize("pieces", [None, 1, 3, 6])
@pytest.mark.parametrize("backend", FAST_BACKENDS)
def test_maxout_takes_the_largest_of_adjacent_channels(shape, pieces, backend):
    text = layer("Maxout", f"maxout_param {{ pieces: {pieces} }}" if pieces else "")
    x, pieces = normal(*shape), pieces or 2
    expected = np.maximum.reduce([x[:, piece::pieces] for piece in range(pieces)])
    assert_close(check_gradients(text, {"x": x}).tops["y"], expected)
    check_backends_agree(text, {"x": x}, [backend])


def test_maxout_works_between_convolution_and_pooling():
    text = layer("Convolution", "convolution_param { num_output: 6 kernel_size: 2 }", "x", "c", "c")
    text += layer("Maxout", "maxout_param { pieces: 3 }", "c", "m")
    text += layer("Pooling", "pooling_param { kernel_size: 2 }", "m", "y", "pool")
    check_gradients(text, {"x": normal(2, 3, 5, 4)})
    check_backends_agree(text, {"x": normal(2, 3, 5, 4)}, ["cpu"])


@pytest.mark.parametrize("pieces", [3, 11])
def test_the_first_of_equal_pieces_gets_the_whole_gradient(pieces):
    text, x = layer("Maxout", f"maxout_param {{ pieces: {pieces} }}"), [[1] + [3] * (pieces - 1)]
    result = run_layers(text, {"x": x}, "cpu", top_gradients={"y": [[2]]})
    assert result.tops["y"].tolist() == [[3]]
    assert result.gradients["x"].tolist() == [[0, 2] + [0] * (pieces - 2)]


@pytest.mark.parametrize("setting", ["pieces: 3", "chgroup_sz: 3", "num_output: 2"])
def test_the_spellings_of_forks_take_adjacent_channels_too(setting):
    result = run_layers(
        layer("Maxout", f"maxout_param {{ {setting} }}"), {"x": [[1, 5, 3, 2, 0, 4]]}
    )
    assert result.tops["y"].tolist() == [[5, 4]]


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("num_output: 4", "6 channels do not divide into 4 units"),
        ("pieces: 2 num_output: 3", "only one"),
    ],
)
def test_the_spellings_of_forks_are_checked(setting, message):
    with pytest.raises(CupressoError, match=message):
        run_layers(layer("Maxout", f"maxout_param {{ {setting} }}"), {"x": normal(1, 6)})


@pytest.mark.parametrize("pieces", [0, 4])
def test_pieces_must_divide_the_channels(pieces):
    with pytest.raises(CupressoError, match=f"6 channels do not divide into groups of {pieces}"):
        run_layers(layer("Maxout", f"maxout_param {{ pieces: {pieces} }}"), {"x": normal(1, 6)})

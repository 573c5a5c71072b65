import numpy as np
import pytest

from cupresso.backends.backend import strided
from cupresso.backends.ir.tensor import Tensor


def random_view(random):
    """A tensor, and the view of its elements' numbers that NumPy makes in the same steps."""
    shape = random.choice([1, 2, 3, 4, 6], random.integers(1, 5)).tolist()
    tensor, array = Tensor.dense(shape), np.arange(np.prod(shape)).reshape(shape)
    if random.random() < 0.5:
        axes = random.permutation(len(shape)).tolist()
        tensor, array = tensor.transpose(*axes), array.transpose(axes)
    choices = [slice(None)] * 4 + [0, -1, slice(1, None), slice(None, None, 2), slice(-2, 9)]
    choices += [slice(None, None, -1), slice(3, 0, -2)]
    index = [
        choices[n] for n in random.integers(len(choices), size=random.integers(len(shape) + 1))
    ]
    if random.random() < 0.3:
        index.insert(random.integers(len(index) + 1), None)
    tensor, array = tensor[tuple(index)], array[(*index, ...)]
    if random.random() < 0.2:
        shape = (2, *(3 if size == 1 else size for size in array.shape))
        tensor, array = tensor.broadcast_to(shape), np.broadcast_to(array, shape)
    return tensor, array


def random_shape(random, size):
    shape = []
    for _ in range(random.integers(4)):
        shape.append(int(random.choice([n for n in range(1, size + 1) if size % n == 0])))
        size //= shape[-1]
    return (*shape, size)


def elements(tensor):
    return strided(np.arange(tensor.buffer.size), tensor)


def test_views_hold_the_elements_that_numpys_do():
    random = np.random.default_rng(0)
    for _ in range(1000):
        tensor, array = random_view(random)
        np.testing.assert_array_equal(elements(tensor), array, strict=True)
        assert tensor.span == (range(array.min(), array.max() + 1) if array.size else range(0))
        if array.size:
            assert tensor.is_dense() == array.flags.c_contiguous


def test_reshaping_gives_a_view_exactly_when_numpys_does():
    random, outcomes = np.random.default_rng(1), []
    for _ in range(2000):
        tensor, array = random_view(random)
        if array.size:
            shape = random_shape(random, array.size)
            view, expected = tensor.reshaped(shape), array.reshape(shape)
            outcomes.append(view is not None)
            assert outcomes[-1] == np.may_share_memory(expected, array), (tensor, shape)
            if view is not None:
                np.testing.assert_array_equal(elements(view), expected, strict=True)
    assert 0.1 < np.mean(outcomes) < 0.9


def test_impossible_views_are_refused():
    tensor = Tensor.dense((2, 3))
    with pytest.raises(IndexError):
        tensor[2]
    with pytest.raises(ValueError, match="cannot reshape"):
        tensor.reshaped((4,))
    with pytest.raises(ValueError, match="cannot broadcast"):
        tensor.broadcast_to((3,))

"""The sample of MNIST that ships with the package. data/mnist/README.md gives the credit."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from .idx import read_mnist

_FOLDER = Path(__file__).parents[2] / "data" / "mnist"


def mnist_sample() -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    """Return images of shape (5000, 1, 28, 28) and their labels, in a fixed random order."""
    return read_mnist(
        _FOLDER / "sample-images-idx3-ubyte.gz", _FOLDER / "sample-labels-idx1-ubyte.gz"
    )

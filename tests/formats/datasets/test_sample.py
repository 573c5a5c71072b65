import gzip

import numpy as np
import pytest

from cupresso.formats.datasets.sample import mnist_sample

from support.peers import external_data


def test_sample_is_balanced_and_shuffled():
    images, labels = mnist_sample()
    assert (images.shape, images.dtype) == ((5000, 1, 28, 28), np.uint8)
    assert np.bincount(labels).tolist() == [500] * 10
    assert np.bincount(labels[-1000:]).min() > 70


@pytest.mark.external
def test_every_sample_is_a_training_digit_with_its_label():
    def unpack(name, header):
        return gzip.decompress((external_data() / "data/mnist" / name).read_bytes())[header:]

    pixels = unpack("train-images-idx3-ubyte.gz", 16)
    labels = enumerate(unpack("train-labels-idx1-ubyte.gz", 8))
    official = {pixels[784 * index : 784 * (index + 1)]: label for index, label in labels}
    images, labels = mnist_sample()
    assert [official[image.tobytes()] for image in images] == labels.tolist()

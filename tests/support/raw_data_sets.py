"""Small random data sets in the files that MNIST and CIFAR-10 are published as."""

import struct

import numpy as np

CIFAR_FILES = [f"data_batch_{number}.bin" for number in range(1, 6)] + ["test_batch.bin"]


def write_mnist(folder, stem="train", count=12):
    """Returns the paths of the images and the labels, then their arrays."""
    random = np.random.default_rng(count)
    images = random.integers(0, 256, (count, 28, 28), np.uint8)
    labels = (np.arange(count) % 10).astype(np.uint8)
    images_path = folder / f"{stem}-images-idx3-ubyte"
    labels_path = folder / f"{stem}-labels-idx1-ubyte"
    images_path.write_bytes(struct.pack(">4I", 2051, count, 28, 28) + images.tobytes())
    labels_path.write_bytes(struct.pack(">2I", 2049, count) + labels.tobytes())
    return images_path, labels_path, images, labels


def write_cifar(folder, count=3):
    """Returns the records, of shape (6 files, count, label and pixels)."""
    records = np.random.default_rng(0).integers(0, 256, (6, count, 3073), np.uint8)
    records[..., 0] %= 10
    for name, batch in zip(CIFAR_FILES, records, strict=True):
        (folder / name).write_bytes(batch.tobytes())
    return records

"""Contrast normalisation and ZCA whitening of CIFAR-10, as in Maxout Networks.

Reads the databases of create_cifar10.sh, and writes whitened_train_lmdb and whitened_test_lmdb
beside them. It needs about 2 GB of memory and 1 GB of disk.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import lmdb
import numpy as np
from numpy.typing import NDArray

import caffe
from caffe.proto import caffe_pb2

Rows = NDArray[np.float32]  # one for each image

IMAGE_NORM = 55
# Added to each eigenvalue, so that the faintest directions, which are noise, stay faint.
EIGENVALUE_BIAS = 0.1
BLOCK = 1000


def normalise_contrast(images: Rows) -> Rows:
    images = images - images.mean(axis=1, keepdims=True)
    norms = np.linalg.norm(images, axis=1, keepdims=True)
    images *= IMAGE_NORM / np.maximum(norms, 1e-8)  # An image of one colour stays zero.
    return images


def fit_zca(images: Rows) -> tuple[Rows, Rows]:
    """Return the mean to subtract, and the symmetric matrix to multiply by."""
    mean = images.mean(axis=0, dtype=np.float64)
    blocks = (images[start : start + BLOCK] - mean for start in range(0, len(images), BLOCK))
    values, vectors = np.linalg.eigh(sum(block.T @ block for block in blocks) / len(images))
    matrix = vectors / np.sqrt(values + EIGENVALUE_BIAS) @ vectors.T
    return mean.astype(np.float32), matrix.astype(np.float32)


def read(path: Path) -> tuple[Rows, list[int], tuple[int, ...]]:
    """Return the normalised images, their labels and the shape of one image."""
    with lmdb.open(str(path), readonly=True, lock=False) as database, database.begin() as records:
        datums = [caffe_pb2.Datum.FromString(value) for _, value in records.cursor()]
    images = np.array([caffe.io.datum_to_array(datum) for datum in datums], np.float32)
    rows = normalise_contrast(images.reshape(len(images), -1))
    return rows, [datum.label for datum in datums], images.shape[1:]


def write(path: Path, images: Rows, labels: list[int]) -> None:
    with tempfile.TemporaryDirectory(prefix=".new.", dir=path.parent) as folder:
        with lmdb.open(f"{folder}/db", map_size=2 * images.nbytes + 2**26) as database:
            for start in range(0, len(images), BLOCK):
                with database.begin(write=True) as records:
                    for n in range(len(images))[start : start + BLOCK]:
                        datum = caffe.io.array_to_datum(images[n], labels[n])
                        records.put(b"%05d" % n, datum.SerializeToString())
        # An old database stays until the new one is whole.
        if path.exists():
            path.rename(f"{folder}/old")
        Path(folder, "db").rename(path)
    print(f"Created {path}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=Path(__file__).parent.parent)
    folder = parser.parse_args().folder
    for part in ("train", "test"):
        images, labels, shape = read(folder / f"cifar10_{part}_lmdb")
        if part == "train":
            mean, matrix = fit_zca(images)
        images -= mean
        write(folder / f"whitened_{part}_lmdb", (images @ matrix).reshape(-1, *shape), labels)


if __name__ == "__main__":
    try:
        main()
    except (OSError, lmdb.Error) as error:
        sys.exit(f"{error}. Has examples/cifar10/create_cifar10.sh run, and is there room?")

"""Makes strips of 2 to 5 handwritten digits from the 5,000 in data/mnist.

Run it from the repository's root. Each of the three sets has digits of its own: settings are
chosen on the validation strips, and the test strips are for the final figure alone.
"""

import argparse
import gzip
from pathlib import Path

import h5py
import numpy as np
from PIL import Image

HEIGHT, WIDTH = 24, 104
LONGEST = 5
BLANK = 10  # which also pads the labels of a short strip
DIGITS = {"train": range(3500), "validation": range(3500, 4000), "test": range(4000, 5000)}
HELD_OUT_STRIPS = 2000


def read_digits():
    """Return the images (5000, 28, 28) and their labels, which are already shuffled."""

    def read(name, header):
        path = Path(__file__).resolve().parents[2] / "data" / "mnist" / f"sample-{name}-ubyte.gz"
        return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header)

    return read("images-idx3", 16).reshape(-1, 28, 28), read("labels-idx1", 8)


def draw(digit, centre, random, is_distorted):
    """Return a strip that holds one digit. Distortion turns, shears and stretches it a little."""
    to_digit = np.eye(2) * 28 / HEIGHT
    if is_distorted:
        to_digit = to_digit @ (
            np.eye(2) + random.uniform(-1, 1, (2, 2)) * [[0.2, 0.3], [0.2, 0.15]]
        )
    offset = 14 - to_digit @ centre
    coefficients = np.column_stack([to_digit, offset]).ravel().tolist()
    return Image.fromarray(digit).transform(
        (WIDTH, HEIGHT), Image.Transform.AFFINE, coefficients, Image.Resampling.BILINEAR
    )


def make_strips(images, labels, count, random, is_distorted):
    """Return strips (count, 1, HEIGHT, WIDTH) and their labels (count, LONGEST)."""
    strips = np.zeros((count, 1, HEIGHT, WIDTH), np.uint8)
    sequences = np.full((count, LONGEST), BLANK, np.uint8)
    for strip, sequence in zip(strips, sequences, strict=True):
        chosen = random.integers(len(images), size=random.integers(2, LONGEST + 1))
        sequence[: len(chosen)] = labels[chosen]
        across = np.cumsum(random.uniform(15, 20, len(chosen)))
        across -= across[0]
        across += random.uniform(10, WIDTH - 10 - across[-1])
        for digit, x in zip(images[chosen], across, strict=True):
            centre = x, HEIGHT / 2 + random.uniform(-2, 2)
            np.maximum(strip, draw(digit, centre, random, is_distorted), out=strip)
    return strips, sequences


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--strips", type=int, default=30000, help="how many to train on")
    arguments = parser.parse_args()
    images, labels = read_digits()
    folder = Path("examples/crnn/strips")
    folder.mkdir(parents=True, exist_ok=True)
    for seed, (name, digits) in enumerate(DIGITS.items()):
        is_training = name == "train"
        count = arguments.strips if is_training else min(arguments.strips, HELD_OUT_STRIPS)
        random = np.random.default_rng(seed)
        strips, sequences = make_strips(images[digits], labels[digits], count, random, is_training)
        with h5py.File(folder / f"{name}.h5", "w") as file:
            file["data"], file["label"] = strips, sequences
        (folder / f"{name}.txt").write_text(f"{(folder / name).as_posix()}.h5\n")
        print(f"Wrote {count} strips to {folder / name}.h5")


if __name__ == "__main__":
    main()

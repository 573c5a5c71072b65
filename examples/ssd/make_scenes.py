"""Makes databases of scenes, each with one to four of the embedded digits at various sizes.

Usage: make_scenes.py FOLDER [TRAINING_SCENES]

The training, validation and test scenes are made from separate digits. The label of a digit is
its value plus 1, since label 0 is the background.
"""

import gzip
import sys
from pathlib import Path

import lmdb
import numpy as np
from PIL import Image

import caffe
from caffe.proto import caffe_pb2

SIDE = 96
DIGIT_SIZES = (16, 40)  # the range of a digit's longer side, in pixels


def load_digits():
    def read(name, header):
        path = Path(__file__).resolve().parents[2] / "data" / "mnist" / f"sample-{name}-ubyte.gz"
        return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header)

    return read("images-idx3", 16).reshape(-1, 28, 28), read("labels-idx1", 8)


def resized(digit, longer_side):
    """Return the digit, cut to its ink and scaled."""
    image = Image.fromarray(digit)
    image = image.crop(image.getbbox())
    size = [max(round(side * longer_side / max(image.size)), 1) for side in image.size]
    return np.asarray(image.resize(size, Image.Resampling.BILINEAR))


def make_scene(digits, labels, random):
    pixels = random.integers(0, 48, (SIDE, SIDE), np.uint8)
    is_taken = np.zeros((SIDE, SIDE), bool)
    scene = caffe_pb2.AnnotatedDatum(type=caffe_pb2.AnnotatedDatum.BBOX)
    for number in random.integers(len(digits), size=4):
        ink = resized(digits[number], random.uniform(*DIGIT_SIZES))
        top, left = random.integers(SIDE + 1 - np.array(ink.shape))
        bottom, right = top + ink.shape[0], left + ink.shape[1]
        place = np.s_[top:bottom, left:right]
        if is_taken[place].any():
            continue
        is_taken[place], pixels[place] = True, np.maximum(pixels[place], ink)
        box = caffe_pb2.NormalizedBBox(
            xmin=left / SIDE, ymin=top / SIDE, xmax=right / SIDE, ymax=bottom / SIDE
        )
        scene.annotation_group.add(group_label=int(labels[number]) + 1).annotation.add(bbox=box)
    scene.datum.CopyFrom(caffe.io.array_to_datum(pixels[np.newaxis]))
    return scene


def main(folder, training_scenes=8000):
    digits, labels = load_digits()
    parts = {
        "train": (slice(0, 4000), int(training_scenes)),
        "val": (slice(4000, 4500), 500),
        "test": (slice(4500, 5000), 500),
    }
    for seed, (name, (own, count)) in enumerate(parts.items()):
        random = np.random.default_rng(seed)
        path = Path(folder) / f"scenes_{name}_lmdb"
        if path.exists():
            print(f"{path} exists already, and is kept.")
            continue
        scenes = [make_scene(digits[own], labels[own], random) for _ in range(count)]
        with lmdb.open(str(path), map_size=1 << 30) as database, database.begin(write=True) as out:
            for number, scene in enumerate(scenes):
                out.put(b"%08d" % number, scene.SerializeToString())
        print(f"Wrote {count} scenes to {path}.")


if __name__ == "__main__":
    main(*sys.argv[1:])

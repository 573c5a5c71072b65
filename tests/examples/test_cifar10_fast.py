"""train_fast.sh, on a narrow copy of its net and on noise."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import caffe

from support.training import ROOT, write_noise


@pytest.mark.slow
def test_the_script_ends_with_the_accuracy_of_each_image_added_to_its_mirror_image(folder):
    here = Path("examples/cifar10")
    here.mkdir(parents=True)
    Path("tools").mkdir()
    for name in ("tools/train", "tools/test", "examples/cifar10/train_fast.sh"):
        shutil.copy(ROOT / name, name)
    for path in (ROOT / here).glob("cifar10_fast*.prototxt"):
        text = re.sub(r"num_output: (64|256)", "num_output: 8", path.read_text())
        text = re.sub(r"max_iter: \d+", "max_iter: 2", text)
        (here / path.name).write_text(text.replace("batch_size: 250", "batch_size: 2"))
    write_noise(here / "cifar10_train_lmdb", 30, (3, 32, 32), 10)
    images, labels = write_noise(here / "cifar10_test_lmdb", 80, (3, 32, 32), 10)
    environment = os.environ | {"PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"}
    result = subprocess.run(
        [here / "train_fast.sh", "--cpu"], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert "cifar10_test_lmdb" not in result.stderr

    net = caffe.Net(
        here / "cifar10_fast.prototxt", here / "cifar10_fast_iter_2.caffemodel", caffe.TEST
    )
    x, hits = (images - np.reshape([125, 123, 114], (3, 1, 1))) * 0.016, []
    for image, label in zip(x, labels, strict=True):
        net.blobs["data"].data[:2] = image, image[:, :, ::-1]
        scores = net.forward(start="whiten", end="scores")["scores"]
        hits.append(scores[:2].sum(0).argmax() == label)
    name, value = result.stdout.splitlines()[-1].split(" = ")
    assert (name, float(value)) == ("test accuracy", pytest.approx(np.mean(hits)))

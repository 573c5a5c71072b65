"""`caffe demo`: convert, train, snapshot, resume and test, in a folder that is then removed."""

import contextlib
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

from ...engine.solver.solver import Solver
from ...errors import CupressoError
from ...formats.databases.database import write_database
from ...formats.databases.datum import encode_datum
from ...formats.datasets.sample import mnist_sample
from . import train
from .caffe_flags import CaffeFlags

FLAGS = ("gpu", "cpu")

_EXAMPLES = Path(__file__).parents[2] / "examples" / "mnist"
_TEST_DIGITS = 1000


def run(flags: CaffeFlags) -> None:
    images, labels = mnist_sample()
    records = [
        (b"%08d" % index, encode_datum(image, int(label)))
        for index, (image, label) in enumerate(zip(images, labels, strict=True))
    ]
    scratch = tempfile.TemporaryDirectory(prefix="cupresso-demo-", ignore_cleanup_errors=True)
    with scratch as folder, contextlib.chdir(folder):
        for prototxt in _EXAMPLES.glob("demo_*.prototxt"):
            shutil.copy(prototxt, folder)
        write_database("demo_train_lmdb", records[:-_TEST_DIGITS])
        write_database("demo_test_lmdb", records[-_TEST_DIGITS:])
        first = CaffeFlags(solver="demo_solver.prototxt", gpu=flags.gpu, cpu=flags.cpu)
        state = f"demo_iter_{_train(first).iteration}.solverstate"
        solver = _train(replace(first, solver="demo_solver_lr1.prototxt", snapshot=state))
    scores = {output.name: output.values[0] for output in solver.scores[0].means}
    print(f"test accuracy = {scores['accuracy']:.4f}")


def _train(flags: CaffeFlags) -> Solver:
    solver = train.run(flags)
    solver.close()
    if solver.requests.stop:
        raise CupressoError("The demo was stopped before it had finished.")
    return solver

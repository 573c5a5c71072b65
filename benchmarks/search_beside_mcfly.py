"""mcfly's own job, 8 CNN and DeepConvLSTM candidates for 20 epochs, in mcfly and in Cupresso.

Both get the same split and the same candidates, one thread, and a process of their own, whose
start counts. Cupresso's kernel cache is empty. Each stops early as it sees fit.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from cupresso import search
from cupresso.formats.series.series import read_series
from cupresso.search.data.dataset import Examples
from cupresso.search.data.series import as_series
from cupresso.search.data.targets import encoder_for

_MAX_SHARE, _MAX_MEGABYTES = 0.2, 600
_THREADS = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "TF_NUM_INTRAOP_THREADS",
    "TF_NUM_INTEROP_THREADS",
)
# The same script for both, but for the import.
_JOB = """
import json, numpy as np
import {package} as mcfly
data, models = list(np.load("data.npz").values()), []
for settings, name in json.load(open("candidates.json")):
    family = getattr(mcfly.models, name)(data[0].shape, data[1].shape[1], ["accuracy"])
    models.append((family.create_model(**settings), settings, name))
histories, found, _ = mcfly.train_models_on_samples(*data, models, nr_epochs=20, verbose=False)
print(sum(len(history.epoch) for history in histories), max(found["accuracy"]))
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="the Python of an environment with mcfly and tensorflow-cpu")
    parser.add_argument("files", nargs="+", help="training sets, with classes and equal lengths")
    parser.add_argument("--seed", type=int, default=0, help="seeds the split and the candidates")
    arguments = parser.parse_args()
    for path in arguments.files:
        print(Path(path).name)
        with tempfile.TemporaryDirectory() as folder:
            _prepare(path, arguments.seed, Path(folder))
            ours, megabytes = _run(sys.executable, "cupresso.search", folder)
            share = ours / _run(arguments.python, "mcfly", folder)[0]
        verdict = "met" if share <= _MAX_SHARE and megabytes < _MAX_MEGABYTES else "MISSED"
        print(f"  {share:.3f} of the time; target {_MAX_SHARE} in {_MAX_MEGABYTES} MB: {verdict}")


def _prepare(path: str, seed: int, folder: Path) -> None:
    file = read_series(path)
    series, encoder = as_series(file.series, path), encoder_for(file.labels, path)
    examples = Examples(series, encoder.encode(file.labels, path))
    arrays = []
    for part in examples.split(round(0.8 * len(examples)), np.random.default_rng(seed)):
        arrays += [part.series.values, np.eye(encoder.outputs)[part.targets.astype(int)]]
    np.savez(folder / "data.npz", *arrays)
    kinds = ["CNN", "DeepConvLSTM"]
    models = search.generate_models(series.values.shape, encoder.outputs, 8, kinds, seed=seed)
    (folder / "candidates.json").write_text(json.dumps([each[1:] for each in models]))


def _run(python: str, package: str, folder: str) -> tuple[float, float]:
    """Run the job, and return its processor seconds and peak megabytes."""
    environment = os.environ | dict.fromkeys(_THREADS, "1") | {"CUPRESSO_CACHE_DIR": folder}
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as log:
        script = f"import numpy; numpy.random.seed(0)\n{_JOB.format(package=package)}"
        process = subprocess.Popen(
            [python, "-c", script], cwd=folder, env=environment, stdout=output, stderr=log
        )
        _, status, usage = os.wait4(process.pid, 0)
        for file in (output, log):
            file.seek(0)
        if status:
            raise RuntimeError(log.read())
        epochs, accuracy = output.read().split()[-2:]
    seconds, megabytes = usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6
    line = f"  {package:16}{seconds:7.1f} s{megabytes:7.0f} MB{epochs:>5} epochs"
    print(f"{line}, best validation accuracy {float(accuracy):.2f}", flush=True)
    return seconds, megabytes


if __name__ == "__main__":
    main()

"""Has real Caffe run the comparisons, and keeps its answers in few bytes."""

import contextlib
import json
import re
import shutil
import tempfile

import numpy as np

from support import comparisons
from support.comparisons import MIDWAY, PASSES, TRAININGS, last_weights, thinned, under
from support.peers import run_real_caffe
from support.real_caffe import pass_job, read_arrays, run_jobs
from support.training import log_messages, weights_in

_SET_UP = re.compile(
    r"Creating Layer |Setting up |Top shape: |Memory required |    with loss weight "
    r"|This network produces |Network initialization |Solver scaffolding |Sharing parameters "
    r"|Resuming from |Starting Optimization|\S+ (<-|->) |\S+ (needs|does not need) backward"
)
# Caffe's own workings, and what it says between displays.
_CHATTER = re.compile(r"Restarting data|Waiting for data|Ignoring source|Gradient clip|SGDSolver")


def comparable_log(stderr, set_up=False):
    """The lines from "Solving" on, less the times. With `set_up`, the best-known earlier ones."""
    lines = log_messages(stderr)
    start = next(n for n, line in enumerate(lines) if line.startswith(("Solving", "Running for")))
    lines = [*filter(_SET_UP.match, lines[: start * set_up]), *lines[start:]]
    kept = (line for line in lines if not _CHATTER.match(line))
    return [re.sub(r"\(\S+ iter/s, \S+s/", "(_ iter/s, _s/", line) for line in kept]


def record(target):
    """Writes arrays.npz, logs.json and Caffe's snapshots into the folder `target`."""
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        arrays, logs = _passes_and_lenet(), {}
        comparisons.write_trainings()

        def train(name, label, *flags):
            result = run_real_caffe("caffe", "train", f"-solver={name}.prototxt", *flags, cwd=".")
            logs[label] = comparable_log(result.stderr, set_up=label == "fixed")
            arrays.update(_prefixed(f"{label}: ", weights_in(last_weights(name))))

        for name in TRAININGS:
            train(name, name)
        for name, midway in MIDWAY.items():
            train(name, f"{name} resumed", f"-snapshot={midway.format('solverstate')}")
            for role in ("caffemodel", "solverstate"):
                shutil.copy(midway.format(role), target)
        flags = "-model=net.prototxt", "-weights=binary_iter_3.caffemodel", "-iterations=3"
        logs["test"] = comparable_log(run_real_caffe("caffe", "test", *flags, cwd=".").stderr)

    write_packed(target / "arrays.npz", arrays)
    (target / "logs.json").write_text(json.dumps(logs, indent=0) + "\n")


def write_packed(path, arrays):
    """Stores them as one array, since each entry of an .npz file costs more than most of these."""
    shapes = json.dumps({name: np.shape(array) for name, array in arrays.items()})
    values = np.concatenate([np.ravel(array) for array in arrays.values()], dtype=np.float32)
    np.savez_compressed(path, shapes=shapes, values=values)


def read_recording(folder):
    """The arrays and the logs."""
    return read_packed(folder / "arrays.npz"), json.loads((folder / "logs.json").read_text())


def read_packed(path):
    stored = read_arrays(path)
    shapes = json.loads(stored["shapes"].item())
    parts = np.split(stored["values"], np.cumsum([np.prod(x, dtype=int) for x in shapes.values()]))
    return {name: part.reshape(shapes[name]) for name, part in zip(shapes, parts, strict=False)}


def assert_same_log(actual, expected):
    """The same words, and numbers that differ in their last digits at most."""
    number = re.compile(r"(?<== )\S+|(?<=oss: )\S+")
    assert [number.sub("_", line) for line in actual] == [number.sub("_", x) for x in expected]
    ours, theirs = (np.array(number.findall("\n".join(x)), float) for x in (actual, expected))
    np.testing.assert_allclose(ours, theirs, rtol=1e-4)


def _passes_and_lenet():
    jobs = [pass_job(comparisons.rig_for(name)) for name in PASSES]
    *passes, lenet = run_jobs(
        [*jobs, comparisons.steps_job(comparisons.write_lenet(), 20, [0, 20])], "."
    )
    arrays = {"lenet: losses": lenet["losses"]}
    for step in (0, 20):
        arrays |= _prefixed(f"lenet {step}: ", thinned(under(f"{step} weights ", lenet)))
    for name, results in zip(PASSES, passes, strict=True):
        arrays |= _prefixed(f"{name}: ", results)
    return arrays


def _prefixed(prefix, arrays):
    return {prefix + name: array for name, array in arrays.items()}

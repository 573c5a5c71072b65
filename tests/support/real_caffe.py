"""Runs jobs in the Python 3.6 of real Caffe. It is slow to start, so one process does them all."""

import json
import tempfile
import textwrap
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from support.nets import assert_close
from support.peers import run_real_pycaffe

_WORKER = """
    import json, os, sys
    import caffe, numpy as np

    folder = {folder!r}
    with open(os.path.join(folder, "jobs.json")) as file:
        jobs = json.load(file)
    for number, (script, settings) in enumerate(jobs):
        scope = dict(settings, caffe=caffe, np=np, results=dict(), scratch=folder)
        scope["given"] = dict(np.load(os.path.join(folder, "given%d.npz" % number)))
        print("Starting job", number, file=sys.stderr, flush=True)
        exec(script, scope)
        np.savez(os.path.join(folder, "results%d.npz" % number), **scope["results"])
"""

_PASS = """
    with open(scratch + "/net.prototxt", "w") as file:
        file.write(text)
    net = caffe.Net(scratch + "/net.prototxt", getattr(caffe, phase))
    for name in inputs:
        net.blobs[name].data[...] = given["input " + name]
    for name, blobs in net.params.items():
        for index, blob in enumerate(blobs):
            if "parameter %s %d" % (name, index) in given:
                blob.data[...] = given["parameter %s %d" % (name, index)]
    results["loss"] = net._forward(0, len(net.layers) - 1)
    for name in net.outputs:
        results["top " + name] = net.blobs[name].data.copy()
        if "dy " + name in given:
            net.blobs[name].diff[...] = given["dy " + name]
    if backward:
        net._backward(len(net.layers) - 1, 0)
        for name in inputs:
            results["gradient " + name] = net.blobs[name].diff.copy()
        for name, blobs in net.params.items():
            for index, blob in enumerate(blobs):
                results["gradient %s %d" % (name, index)] = blob.diff.copy()
"""


@dataclass(frozen=True)
class Job:
    """`script` is Python 3.6. It puts arrays into the dictionary `results`.

    It sees `caffe`, `np`, a folder `scratch`, the arrays in the dictionary `given`, and each of
    the `settings` (anything that JSON holds) as a variable.
    """

    script: str
    settings: dict = field(default_factory=dict)
    given: dict = field(default_factory=dict)


def run_jobs(jobs, cwd):
    """The `results` of each job."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        listed = [(textwrap.dedent(job.script), job.settings) for job in jobs]
        (folder / "jobs.json").write_text(json.dumps(listed))
        for number, job in enumerate(jobs):
            np.savez(folder / f"given{number}.npz", **job.given)
        run_real_pycaffe(_WORKER.format(folder=name), cwd)
        return [read_arrays(folder / f"results{number}.npz") for number in range(len(jobs))]


def read_arrays(path):
    with np.load(path) as arrays:
        return dict(arrays)


def pass_job(harness, backward=True):
    """What a `support.nets.LayerHarness` runs. The results are named as in `Result.arrays`."""
    given = {f"input {name}": array for name, array in harness.inputs.items()}
    given |= {f"dy {name}": array for name, array in harness.top_gradients.items()}
    for (name, index), (_, array) in harness.owned_parameters().items():
        given[f"parameter {name} {index}"] = array
    settings = {
        "text": harness.text,
        "inputs": [*harness.inputs],
        "phase": harness.phase,
        "backward": backward,
    }
    return Job(_PASS, settings, given)


def check_with_caffe(rigs, cwd):
    """Compares a first pass of each harness. What has no gradient here must have zeros there."""
    for harness, expected in zip(
        rigs, run_jobs([pass_job(harness) for harness in rigs], cwd), strict=True
    ):
        absent = {name: np.zeros_like(array) for name, array in expected.items()}
        assert_close(absent | harness.run().arrays(), expected, label=harness.text)

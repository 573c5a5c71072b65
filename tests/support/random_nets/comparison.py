"""Runs random nets in real Caffe, through `caffe.Net` and as one plan, and compares all three."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np
from google.protobuf.text_format import MessageToString

import caffe

from support.nets import LayerHarness, input_layers
from support.real_caffe import Job, run_jobs

TOLERANCE = 1e-4

# Both pycaffes run this very script.
_SCRIPT = """
with open(scratch + "/net.prototxt", "w") as file:
    file.write(text)
net = caffe.Net(scratch + "/net.prototxt", getattr(caffe, phase))
for key, array in given.items():
    kind, name = key.split()[:2]
    if kind == "input":
        net.blobs[name].data[...] = array
    elif kind == "parameter":
        net.params[name][int(key.split()[2])].data[...] = array
results["loss"] = net._forward(0, len(net.layers) - 1)
for name, blob in net.blobs.items():
    results["data " + name] = blob.data.copy()
    if "dy " + name in given:
        blob.diff[...] = given["dy " + name]
net.backward()
for name, blob in net.blobs.items():
    results["diff " + name] = blob.diff.copy()
for name, blobs in net.params.items():
    for index, blob in enumerate(blobs):
        results["parameter %s %d" % (name, index)] = blob.data.copy()
        results["gradient %s %d" % (name, index)] = blob.diff.copy()
"""


@dataclass
class Tally:
    counts: Counter = field(default_factory=Counter)
    mismatches: list = field(default_factory=list)
    worst: float = 0  # of the errors within the tolerance

    def judge(self, net, way, key, actual, expected):
        """A gradient or a loss can cancel, as that of a bias under BatchNorm does. What is left is
        rounding error on both sides, so it is measured against the terms that cancelled. Which
        arrays those are was settled in float64, when the net was drawn. Blobs never get this.
        """
        self.counts["arrays"] += 1
        where = f"seed {net.seed}, {way}, {key}"
        if np.shape(actual) != expected.shape:
            self.mismatches.append(f"{where}: shape {np.shape(actual)}, not {expected.shape}")
            return
        expected = expected.astype(np.float64)
        distance, norm = np.linalg.norm(actual - expected), np.linalg.norm(expected)
        self.counts["arrays that are zero in Caffe"] += int(norm == 0)
        if distance > TOLERANCE * norm and net.least_norms.get(key, 0) > norm:
            self.counts["arrays measured against what cancelled"] += 1
            norm = net.least_norms[key]
        error = distance / max(norm, 1e-30)
        if error <= TOLERANCE:
            self.worst = max(self.worst, error)
        else:
            self.mismatches.append(f"{where}: relative error {error:.3g}")


def compare(nets, folder, tally):
    """One Caffe process takes all the nets."""
    jobs = [_job(net, net.twin_layers, {name: name for name in net.names}) for net in nets]
    for net, expected in zip(nets, run_jobs(jobs, folder), strict=True):
        try:
            _compare_live(net, expected, folder, tally)
            # The command line, too, runs these layer by layer.
            if not any(layer.type == "Filter" for layer in net.layers):
                _compare_plan(net, expected, tally)
        except Exception as error:
            error.add_note(f"Seed {net.seed}:\n{prototxt(net, net.layers)}")
            raise


def prototxt(net, layers):
    inputs = input_layers({name: array.shape for name, array in net.inputs.items()})
    return f"force_backward: {str(net.force_backward).lower()} {inputs}\n{_text(layers)}"


def _text(layers):
    return "".join(f"layer {{ {MessageToString(x, as_one_line=True)} }}\n" for x in layers)


def _job(net, layers, names):
    given = {f"input {name}": array for name, array in net.inputs.items()}
    given |= {f"dy {names[name]}": array for name, array in net.top_gradients.items()}
    for name, arrays in net.parameters.items():
        given |= {f"parameter {name} {index}": array for index, array in enumerate(arrays)}
    return Job(_SCRIPT, {"text": prototxt(net, layers), "phase": net.phase}, given)


def _our_keys(net, expected):
    """Our key for each of the twin's arrays that can be seen here.

    Of blobs that share a name, the last leaves its data there and the first its diff.
    """
    last = {ours: theirs for theirs, ours in net.names.items()}
    keys = {}
    for key in expected:
        kind, _, name = key.partition(" ")
        if kind not in ("data", "diff"):
            keys[key] = key
            continue
        blob, bar, branch = name.partition("_")
        ours = net.names[blob]
        is_seen = branch or blob == (last[ours] if kind == "data" else ours)
        if is_seen and not (kind == "diff" and blob in net.without_gradient):
            keys[key] = f"{kind} {ours}{bar}{branch}"
    return keys


def _compare_live(net, expected, folder, tally):
    job, actual = _job(net, net.layers, net.names), {}
    scope = {"caffe": caffe, "scratch": str(folder), "given": job.given, "results": actual}
    exec(job.script, scope | job.settings)
    keys = _our_keys(net, expected)
    assert {key for key in actual if not key.startswith("diff ")} <= set(keys.values())
    for theirs, ours in keys.items():
        tally.judge(net, "caffe.Net", theirs, actual[ours], expected[theirs])
    tally.counts["nets through caffe.Net"] += 1


def _compare_plan(net, expected, tally):
    rig = LayerHarness(
        _text(net.layers),
        net.inputs,
        "cpu",
        parameters=net.parameters,
        top_gradients={net.names[name]: dy for name, dy in net.top_gradients.items()},
        phase=net.phase,
        force=net.force_backward,
    )
    result = rig.run()
    actual = {"loss": result.loss} | {f"data {name}": top for name, top in result.tops.items()}
    for name, x in net.inputs.items():
        if name not in net.without_gradient:
            actual[f"diff {name}"] = result.gradients.get(name, 0 * x)
    for layer in rig.net.layers:
        for index, blob in enumerate(layer.blobs):
            actual[f"parameter {layer.name} {index}"] = rig.net.backend.read(blob.data)
            actual[f"gradient {layer.name} {index}"] = rig.net.backend.read(blob.diff)
    twin_keys = {ours: theirs for theirs, ours in _our_keys(net, expected).items()}
    for ours, array in actual.items():
        tally.judge(net, "one plan", twin_keys[ours], array, expected[twin_keys[ours]])
    tally.counts["nets as one plan"] += 1

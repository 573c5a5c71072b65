"""Runs random nets in real Caffe and through each of our entry points, and compares them."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np
from google.protobuf.text_format import MessageToString

import caffe
from cupresso.engine.execution.inference import Inference

from support.nets import LayerHarness, input_layers
from support.real_caffe import Job, run_jobs

TOLERANCE = 1e-4

# Real Caffe runs this. `_compare_live` does the same, in a random order.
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
            _compare_step(net, expected, folder, tally)
            _compare_inference(net, expected, folder, tally)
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


def _give(live, job):
    """Set all that a pass starts from. An earlier pass may have moved statistics and states."""
    for key, array in job.given.items():
        kind, name, *index = key.split()
        if kind == "input":
            live.blobs[name].data[...] = array
        elif kind == "parameter":
            live.params[name][int(index[0])].data[...] = array
    net = live._executor.net
    for blob in (blob for layer in net.layers for blob in layer.state):
        net.backend.write(blob.data, 0)


def _give_diffs(live, job):
    for name, blob in live.blobs.items():
        if f"dy {name}" in job.given:
            blob.diff[...] = job.given[f"dy {name}"]


def _read(live, key):
    kind, name, *index = key.split()
    blob = live.params[name][int(index[0])] if index else live.blobs[name]
    return (blob.data if kind in ("data", "parameter") else blob.diff).copy()


def _shuffled(keys, random):
    return [list(keys.items())[index] for index in random.permutation(len(keys))]


def _compare_live(net, expected, folder, tally):
    """The first pass keeps nothing, and the third what the script has kept asking for."""
    job, keys = _job(net, net.layers, net.names), _our_keys(net, expected)
    (folder / "net.prototxt").write_text(job.settings["text"])
    live = caffe.Net(folder / "net.prototxt", getattr(caffe, net.phase))
    assert {f"data {name}" for name in live.blobs} <= set(keys.values())
    del keys["loss"]
    random = np.random.default_rng(net.seed)
    for _ in range(3):
        _give(live, job)
        live.clear_param_diffs()
        loss = live._forward(0, len(live.layers) - 1)
        tally.judge(net, "caffe.Net", "loss", loss, expected["loss"])
        order = _shuffled(keys, random)
        early = [pair for pair in order if pair[1].startswith("data ") and random.random() < 0.3]
        for theirs, ours in early:
            tally.judge(net, "caffe.Net", theirs, _read(live, ours), expected[theirs])
        _give_diffs(live, job)
        live.backward()
        for theirs, ours in order:
            tally.judge(net, "caffe.Net", theirs, _read(live, ours), expected[theirs])
    tally.counts["nets through caffe.Net"] += 1


def _compare_step(net, expected, folder, tally):
    """At a rate of 1, a parameter's diff ends as its gradient times its lr_mult."""
    job, keys = _job(net, net.layers, net.names), _our_keys(net, expected)
    (folder / "solver.prototxt").write_text(
        f'net: "{folder / "net.prototxt"}" train_state {{ phase: {net.phase} }} '
        'base_lr: 1 lr_policy: "fixed"'
    )
    solver = caffe.get_solver(folder / "solver.prototxt")
    _give(solver.net, job)
    _give_diffs(solver.net, job)
    solver.step(1)
    layers = {layer.name: layer for layer in solver.net._executor.net.layers}
    for theirs, ours in _shuffled(keys, np.random.default_rng(net.seed)):
        kind, *names = ours.split()
        rate = layers[names[0]].blobs[int(names[1])].owner.lr_mult if kind == "gradient" else 1
        if kind in ("data", "diff", "gradient") and rate:
            tally.judge(
                net, "solver.step", theirs, _read(solver.net, ours) / rate, expected[theirs]
            )
    tally.counts["nets through solver.step"] += 1


def _compare_inference(net, expected, folder, tally):
    """As `caffe.dnn`, `predict` and `export` run a net: for its outputs, with constant weights."""
    job = _job(net, net.layers, net.names)
    live = caffe.Net(folder / "net.prototxt", getattr(caffe, net.phase))
    _give(live, job)
    inference = Inference(live._executor.net)
    wanted = tuple(inference.net.outputs)
    given = {value: net.inputs[value.name] for value in inference.needs(wanted)}
    twin_keys = {ours: theirs for theirs, ours in _our_keys(net, expected).items()}
    for value, array in zip(wanted, inference.run(given, wanted), strict=True):
        theirs = twin_keys[f"data {value.name}"]
        tally.judge(net, "inference", theirs, array, expected[theirs])
    tally.counts["nets through inference"] += 1


def _compare_plan(net, expected, tally):
    harness = LayerHarness(
        _text(net.layers),
        net.inputs,
        "cpu",
        parameters=net.parameters,
        top_gradients={net.names[name]: dy for name, dy in net.top_gradients.items()},
        phase=net.phase,
        force=net.force_backward,
    )
    result = harness.run()
    actual = {"loss": result.loss} | {f"data {name}": top for name, top in result.tops.items()}
    for name, x in net.inputs.items():
        if name not in net.without_gradient:
            actual[f"diff {name}"] = result.gradients.get(name, 0 * x)
    for layer in harness.net.layers:
        for index, blob in enumerate(layer.blobs):
            actual[f"parameter {layer.name} {index}"] = harness.net.backend.read(blob.data)
            actual[f"gradient {layer.name} {index}"] = harness.net.backend.read(blob.diff)
    twin_keys = {ours: theirs for theirs, ours in _our_keys(net, expected).items()}
    for ours, array in actual.items():
        tally.judge(net, "one plan", twin_keys[ours], array, expected[twin_keys[ours]])
    tally.counts["nets as one plan"] += 1

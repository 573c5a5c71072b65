"""Damaged copies of the files that users give us, and what a user would do with each.

Each function takes a seed and works in the current folder. It may raise our own error and no other.
"""

import contextlib
import re
from pathlib import Path

import numpy as np

import caffe
from cupresso.engine.solver.solver import Solver
from cupresso.formats.databases.datum import decode_batch, encode_datum
from cupresso.formats.images import encode_image
from cupresso.formats.series.series import read_series
from cupresso.formats.training_log import read_log, read_tables
from cupresso.layers.core.registry import layer_types
from cupresso.protos import caffe_pb2 as pb
from cupresso.protos.prototxt import read_solver

from support.backends import backend_named
from support.forks import CASES
from support.nets import input_layers
from support.random_nets.comparison import prototxt
from support.random_nets.generator import random_net
from support.training import build_solver, small_net, solver_text, write_noise

NUMBERS = ["0", "1", "2", "3", "-1", "-7", "17", "0.5", "1e38", "nan", "-inf", "65536"]
NUMBERS += ["2147483647", "-2147483648", "4294967295", "4294967296", "99999999999999999999"]
VALUES = np.array([0, 1, -1, 0.5, 7, -300, 1e9, -1e9, 3e38, np.inf, -np.inf, np.nan], np.float32)
SERIES = """@problemName walks
@timeStamps false
@univariate false
@dimensions 2
@equalLength false
@classLabel true slow fast
@data
1,2,3.5:4,5,6:slow
-1,2e3:0,1:fast
7,8,9,10:1,1,2,3:slow
"""
TABLE = "id;time;x;y;label\na;0;1,5;2;up\na;1;2;3;up\nb;0;3;4;down\nb;1;4;5,25;down\n"
SOLVERS = [
    {"lr_policy": "step", "stepsize": 2, "gamma": 0.5, "clip_gradients": 3, "iter_size": 2},
    {"lr_policy": "poly", "power": 2, "type": "Adam", "momentum2": 0.9, "average_loss": 3},
    {"lr_policy": "multistep", "stepvalue": 1, "gamma": 0.1, "weight_decay": 0.01, "display": 1},
    {"lr_policy": "inv", "gamma": 0.1, "power": 0.7, "snapshot": 1, "snapshot_format": "HDF5"},
    {"lr_policy": "exp", "gamma": 0.9, "min_lr": 0.001, "type": "AdaDelta", "delta": 1e-6},
    {
        "lr_policy": "sigmoid",
        "gamma": 2,
        "stepsize": 1,
        "final_momentum": 0.5,
        "final_momentum_iter": 2,
    },
]


def mutated_text(text, rng):
    for _ in range(rng.integers(1, 3)):
        pattern, choices = [
            (r"(?<![\w\"])-?\d[\d.e-]*", NUMBERS),
            (r"(?<![\w\"])-?\d[\d.e-]*", NUMBERS),
            (r"(?<![\w\"])-?\d[\d.e-]*", NUMBERS[:7]),
            (r'(?<=type: ")\w+', sorted(layer_types())),
            (r'\w+: ("[^"]*"|\S+)', ["", *re.findall(r'\w+: (?:"[^"]*"|\S+)', text)]),
            (r"true|false", ["true", "false"]),
            (r"(?s).", ["", *"{}[]:,;\"'#\\\n\t@? é\0"]),
        ][rng.integers(7)]
        if matches := list(re.finditer(pattern, text)):
            start, stop = matches[rng.integers(len(matches))].span()
            text = text[:start] + choices[rng.integers(len(choices))] + text[stop:]
    return text


def mutated_bytes(content, rng):
    data = bytearray(content)
    for _ in range(rng.integers(1, 4)):
        # Headers decide the most, so they are hit the most.
        start = int(rng.random() ** rng.integers(1, 4) * len(data))
        stop = start + int(
            rng.choice(
                [0, 1, 1, 1, 4, 8, 64, len(data)], p=[0.1, 0.2, 0.2, 0.2, 0.1, 0.1, 0.05, 0.05]
            )
        )
        length = stop - start if rng.random() < 0.8 and stop < len(data) else rng.integers(5)
        data[start:stop] = [rng.bytes(length), b"\xff" * length, bytes(length)][rng.integers(3)]
    return bytes(data)


def _run_live(text, rng):
    """Half of the time on inputs that no layer should trust as labels, indices or boxes."""
    Path("net.prototxt").write_text(text, "utf-8")
    net = caffe.Net("net.prototxt", caffe.TRAIN)
    is_wild = rng.random() < 0.5
    for name in net.inputs:
        if net.blobs[name].count < 1 << 20:
            shape = net.blobs[name].data.shape
            net.blobs[name].data[...] = rng.choice(VALUES, shape) if is_wild else rng.random(shape)
    net.forward()
    net.backward()


def random_nets(seed, rng):
    net = random_net(seed // 8, Path.cwd())
    _run_live(mutated_text(prototxt(net, net.layers), rng), rng)


def fork_layers(seed, rng):
    case = CASES[seed % len(CASES)]
    text = input_layers({name: np.shape(x) for name, x in case.inputs.items()}) + case.text
    _run_live("force_backward: true " + (mutated_text(text, rng) if seed % 5 else text), rng)


def _prepare_training():
    if not Path("db").exists():
        write_noise("db")
    Path("net.prototxt").write_text(small_net(random=True))


def _train():
    """Long trainings and tests are no fault, so those counts are cut down."""
    source = read_solver("solver.prototxt")
    spec = source.message
    spec.iter_size, spec.test_iter[:] = min(spec.iter_size, 3), [min(x, 3) for x in spec.test_iter]
    if spec.snapshot_prefix != "run":  # It could lead anywhere.
        spec.snapshot_prefix = "run"
    solver = Solver(source, backend_named("cpu"))
    for _ in range(3):
        solver.step()


def training_nets(seed, rng):
    _prepare_training()
    Path("net.prototxt").write_text(mutated_text(small_net(random=True), rng), "utf-8")
    Path("solver.prototxt").write_text(solver_text())
    _train()


def solvers(seed, rng):
    _prepare_training()
    text = solver_text(test_iter=1, test_interval=2, **SOLVERS[seed % len(SOLVERS)])
    Path("solver.prototxt").write_text(mutated_text(text, rng), "utf-8")
    _train()


def _snapshot(seed, ending, rng):
    _prepare_training()
    kind = ("BINARYPROTO", "HDF5")[seed % 2]
    solver = build_solver(backend="cpu", snapshot_format=kind, snapshot_prefix=kind)
    original = Path(f"{kind}_iter_1.{ending}{'.h5' * (seed % 2)}")
    if not original.exists():
        solver.step()
        solver.snapshot()
    Path("mutant").write_bytes(mutated_bytes(original.read_bytes(), rng))
    return solver


def weights(seed, rng):
    _snapshot(seed, "caffemodel", rng)
    caffe.Net("net.prototxt", "mutant", caffe.TEST).forward()


def states(seed, rng):
    solver = _snapshot(seed, "solverstate", rng)
    solver.restore("mutant")
    solver.step()


def datums(seed, rng):
    image = np.arange(60, dtype=np.uint8).reshape(3, 4, 5)
    records = [encode_datum(image, 1), encode_datum(image / 2, 1)]
    for extension in ("png", "jpg", "bmp", "tif"):
        record = pb.Datum(data=encode_image(image, extension), encoded=True, label=2)
        records.append(record.SerializeToString())
    record = records[seed % len(records)]
    decode_batch([record, mutated_bytes(record, rng)][:: 1 if seed % 4 else -1])


def series(seed, rng):
    name, text = (("a.ts", SERIES), ("a.csv", TABLE))[seed % 2]
    content = mutated_text(text, rng).encode() if seed % 3 else mutated_bytes(text.encode(), rng)
    Path(name).write_bytes(content)
    read_series(name)


def logs(seed, rng):
    lines = ["Iteration 20, lr = 0.01", "Iteration 20, Testing net (#1)", "Iteration 20, loss = 2"]
    lines.append("    Test net output #0: loss = 2.5 (* 1 = 2.5 loss)")
    text = "".join(f"I1231 23:59:05.678901 42 solver.cpp:218] {line}\n" for line in lines)
    Path("a.log").write_text(mutated_text(text, rng), "utf-8")
    read_log("a.log")
    read_tables("a.log")


KINDS = [random_nets, fork_layers, training_nets, solvers, weights, states, datums, series, logs]


def try_mutant(kind, seed):
    """Whether it ran."""
    with contextlib.suppress(caffe.CupressoError):
        kind(seed, np.random.default_rng([seed, KINDS.index(kind)]))
        return True
    return False

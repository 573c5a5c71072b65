"""What the `caffe` command costs beside its steps: start-up, memory and compilation."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from step_times import environment
from workloads import Recipe

from cupresso.backends.cpu import CpuBackend
from cupresso.backends.plan import Workspace
from cupresso.engine.log import quiet
from cupresso.engine.net import Net
from cupresso.engine.replay import Replayer
from cupresso.layers.context import Run
from cupresso.protos import caffe_pb2 as pb
from cupresso.protos.place import Place
from cupresso.protos.prototxt import Parsed


def _train(solver: pb.SolverParameter, folder: Path, cache: str) -> "subprocess.Popen[str]":
    path = folder / "footprint.prototxt"
    path.write_text(str(solver))
    return subprocess.Popen(
        [Path(sys.executable).with_name("caffe"), "train", "--solver", path],
        stderr=subprocess.PIPE,
        text=True,
        env=environment() | {"CUPRESSO_CACHE_DIR": cache},
    )


def _changed(solver: pb.SolverParameter, **fields: int) -> pb.SolverParameter:
    copy = pb.SolverParameter()
    copy.CopyFrom(solver)
    for name, value in fields.items():
        setattr(copy, name, value)
    return copy


def start_seconds(solver: pb.SolverParameter, folder: Path) -> tuple[float, float]:
    """From launch until iteration 0 is logged, with a cold cache and with a warm one.

    The test net is built, but the recipe's test before iteration 0 is left out: that is work.
    """
    solver = _changed(solver, test_initialization=False, max_iter=1)
    seconds = []
    with tempfile.TemporaryDirectory() as cache:
        for _ in range(4):
            start = time.perf_counter()
            with _train(solver, folder, cache) as process:
                assert process.stderr
                next(line for line in process.stderr if "Iteration 0 (" in line)
                seconds.append(time.perf_counter() - start)
                process.stderr.read()
    return seconds[0], statistics.median(seconds[1:])


def peak_megabytes(solver: pb.SolverParameter, recipe: Recipe, folder: Path) -> float:
    """Resident memory, mapped databases included, over an epoch and a test from a cold cache."""
    batch = solver.net_param.layer[0].data_param.batch_size
    solver = _changed(solver, max_iter=recipe.records // batch + 1, snapshot_after_train=True)
    solver.snapshot_prefix = str(folder / "footprint")
    with tempfile.TemporaryDirectory() as cache, _train(solver, folder, cache) as process:
        assert process.stderr
        log = process.stderr.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(log)
    return usage.ru_maxrss * 1024 / 1e6


def kernels_for_new_sizes(solver: pb.SolverParameter, recipe: Recipe) -> int:
    """How many kernels fifty random batch and image sizes need, after five others."""
    backend, generator, counts = CpuBackend(), np.random.default_rng(0), []
    for _ in range(55):
        batch, height, width = generator.integers((1, 20, 20), (130, 65, 65)).tolist()
        shapes = [{"dim": [batch, recipe.image[0], height, width]}, {"dim": [batch]}]
        source = pb.LayerParameter(
            type="Input", top=["data", "label"], input_param={"shape": shapes}
        )
        others = [layer for layer in solver.net_param.layer if layer.type != "Data"]
        spec = Parsed(pb.NetParameter(layer=[source, *others]), Place.unknown("net"))
        with quiet():
            _train_once(Net(spec, pb.NetState(phase=pb.TRAIN), Run(backend)))
        counts.append(backend.compiler.kernel_count)
    return counts[-1] - counts[4]


def _train_once(net: Net) -> None:
    workspace = Workspace(net.backend)
    Replayer(net, workspace, lambda ops, trace: net.record_backward(ops, trace, False)).run()

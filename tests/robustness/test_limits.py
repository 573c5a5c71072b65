"""What is past a limit is refused quickly, in little memory; and long use takes no more of it."""

import gc
import os
import re
import subprocess
import sys
import threading
from pathlib import Path

import h5py
import pytest

import caffe
from cupresso.backends.backend import Backend
from cupresso.errors import CupressoError
from cupresso.formats.models.weights import read_weights
from cupresso.layers.data import prefetch
from cupresso.protos.limits import MAX_BYTES, MAX_LAYERS, check_limits
from cupresso.tools.caffe import main

from support.commands import run_main
from support.nets import input_layers, layer
from support.training import build_solver, dense, small_net, solver_text, write_noise

pytestmark = pytest.mark.usefixtures("folder")

RELU = layer("ReLU", "", "x", "x")
CHAIN = "".join(layer("TanH", "", f"x{n}", f"x{n + 1}", f"t{n}") for n in range(99))
HOSTILE = {
    "larger than the limit": lambda: " " * (MAX_BYTES + 1),
    "more layers than": lambda: RELU * (MAX_BYTES // len(RELU)),
    "more layers than the": lambda: "layer{}" * (MAX_BYTES // 7),
    "nested deeper": lambda: 'layer { type: "Own" ' + "a {" * (MAX_BYTES // 4),
    "more than 2,147,483,647 elements": lambda: input_layers({"x": (1 << 16, 1 << 16)}),
    "33 axes": lambda: input_layers({"x": (1,) * 33}),
    "needs at least 8,000,": lambda: (
        input_layers({"x": (1, 40_000)}) + "".join(dense(f"d{n}", "x", 50_000) for n in range(1000))
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("words", HOSTILE)
def test_a_net_past_a_limit_is_refused_in_two_seconds_and_a_gigabyte(words):
    Path("net.prototxt").write_text(HOSTILE[words]())
    script = """
import resource
resource.setrlimit(resource.RLIMIT_DATA, (10**9, 10**9))
resource.setrlimit(resource.RLIMIT_CPU, (2, 2))
from cupresso.tools.caffe import main
raise SystemExit(main())
"""
    command = [sys.executable, "-Pc", script, "time", "--model=net.prototxt", "--minloglevel=2"]
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (result.returncode, words in result.stderr) == (1, True), result.stderr


def test_comments_and_strings_count_toward_no_limit():
    check_limits(('# layer { {\nname: "layer {"\n' + RELU) * MAX_LAYERS, "net")
    with pytest.raises(CupressoError, match="more layers"):
        check_limits(RELU * (MAX_LAYERS + 1), "net")


def test_hdf5_cannot_declare_far_more_than_it_holds():
    with h5py.File("bomb.h5", "w") as file:
        file.create_dataset("data/a/0", (1 << 30,), "f4", chunks=(1024,))
    with pytest.raises(CupressoError, match="impossible shape"):
        read_weights("bomb.h5")


@pytest.mark.parametrize("route", ["pycaffe", "solver"])
def test_blobs_that_do_not_fit_together_are_refused_with_their_size(route, monkeypatch):
    monkeypatch.setattr(Backend, "capacity", property(lambda _: 1e8))
    text = input_layers({"x0": (1000, 1000)}) + CHAIN
    Path("net.prototxt").write_text(
        f"force_backward: true {text}" + layer("Scale", "loss_weight: 1", "x99")
    )
    with pytest.raises(CupressoError, match="there are only 100 MB") as refusal:
        if route == "solver":
            build_solver(
                text.replace('"TanH"', '"PReLU"') + layer("TanH", "loss_weight: 1", "x99")
            ).step()
        else:
            net = caffe.Net("net.prototxt", caffe.TEST)
            net.forward()  # This alone keeps only two blobs at a time.
            net.backward()
    assert 400 <= int(re.search(r"at least (\d+) MB", str(refusal.value))[1]) < 420


def test_only_a_python_layer_that_runs_is_imported(folder, monkeypatch):
    (folder / "sly.py").write_text("raise SystemExit(7)")
    monkeypatch.syspath_prepend(folder)
    settings = 'python_param { module: "sly" layer: "A" } include { phase: TRAIN }'
    text = input_layers({"x": (1, 2)}) + layer("Python", settings, "x", "p", "p") + layer("ReLU")
    Path("net.prototxt").write_text(text)
    Path("solver.prototxt").write_text(solver_text())
    net = caffe.dnn.readNetFromCaffe("net.prototxt")
    net.setInput([[-1, 2]])
    assert net.forward().tolist() == [[0, 2]]
    assert run_main(main, "check", "solver.prototxt") == 0
    assert run_main(main, "time", "--model=net.prototxt", "--phase=TEST", "--iterations=1") == 0
    assert run_main(main, "time", "--model=net.prototxt") == 7


def finish_reading():
    """A dropped net's database stays open until the batch that it was reading ahead is done."""
    readers = prefetch._readers(os.getpid())
    count = readers._max_workers
    list(readers.map(threading.Barrier(count).wait, [60] * count))


def footprint():
    finish_reading()
    gc.collect()
    status = Path("/proc/self/status").read_text()
    megabytes, threads = (
        int(re.search(rf"{x}:\s*(\d+)", status)[1]) for x in ("RssAnon", "Threads")
    )
    return megabytes / 1000, len(os.listdir("/proc/self/fd")), threads


def assert_flat(work, count):
    for _ in range(count // 10):
        work()
    before = footprint()
    for _ in range(count):
        work()
    growth = [new - old for new, old in zip(footprint(), before, strict=True)]
    assert growth[0] < 3 and growth[1] <= 0 and growth[2] <= 0, growth


def a_hundred_thousand_iterations():
    settings = {"base_lr": 1e-4, "test_iter": 1, "test_interval": 100, "snapshot": 5000}
    assert_flat(build_solver(small_net(random=True), "cpu", **settings).step, 100_000)


def a_thousand_nets():
    Path("net.prototxt").write_text(small_net(random=True))
    assert_flat(lambda: caffe.Net("net.prototxt", caffe.TRAIN).forward(), 1000)


@pytest.mark.slow
@pytest.mark.parametrize("use", ["a_hundred_thousand_iterations", "a_thousand_nets"])
def test_long_use_leaves_memory_and_files_flat(use):
    """Each has a new process, since the heap that earlier tests leave moves the resident size."""
    write_noise("db")
    folders = [str(Path(__file__).parent.parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(folders)}
    command = [sys.executable, "-P", __file__, use]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


if __name__ == "__main__":
    caffe.init_log(1)
    globals()[sys.argv[1]]()

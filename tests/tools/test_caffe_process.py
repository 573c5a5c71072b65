"""What needs `caffe` in a process of its own: signals, threads, terminals and launchers."""

import contextlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from cupresso.formats.models.states import read_state
from cupresso.tools.caffe import main

from support import comparisons
from support.commands import run_main
from support.gpu import emulated_environment
from support.nets import assert_close
from support.training import (
    PREFIX,
    ROOT,
    assert_identical,
    small_net,
    solver_text,
    weights_in,
    write_noise,
)

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs signals, terminals and sh")
slow = pytest.mark.slow

LAUNCH = f"import sys; from {main.__module__} import main; sys.exit(main())"
TRAIN = [sys.executable, "-P", "-c", LAUNCH, "train", "--solver=solver.prototxt"]
LENET = "examples/mnist/lenet"


@pytest.fixture(autouse=True)
def files(folder):
    write_noise("db")
    Path("net.prototxt").write_text(small_net(random=True))


def launch(tool, *flags, environment=os.environ):
    """Runs a launcher in tools/, which must succeed, and returns the log."""
    path = os.pathsep.join([str(Path(sys.executable).parent), environment["PATH"]])
    command, environment = [ROOT / "tools" / tool, *flags], environment | {"PATH": path}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, ""), result.stderr
    return result.stderr


def read_until(process, words):
    assert any(words in line for line in process.stderr), f"the log ended without {words!r}"


def write_lenet(**settings):
    """LeNet with dropout, crops and mirroring, which is large enough for threads to share."""
    comparisons.write_lenet()
    net = Path(f"{LENET}_train_test.prototxt").read_text()
    net = net.replace("transform_param {", "transform_param { crop_size: 26 mirror: true")
    dropout = 'layer { name: "drop" type: "Dropout" bottom: "ip1" top: "ip1" }\n'
    Path("net.prototxt").write_text(
        net.replace('layer {\n  name: "ip2"', dropout + 'layer { name: "ip2"')
    )
    Path("solver.prototxt").write_text(solver_text(base_lr=0.01, **settings))


@pytest.mark.parametrize(
    ("kind", "flags", "signals"),
    [
        ("BINARYPROTO", [], ["SIGHUP", "SIGINT"]),
        ("HDF5", [], ["SIGHUP", "SIGTERM"]),
        pytest.param(
            "HDF5",
            ["-sigint_effect=snapshot", "-sighup_effect=stop"],
            ["SIGINT", "SIGHUP"],
            marks=slow,
        ),
    ],
)
def test_one_signal_snapshots_another_stops_and_both_resume_exactly(kind, flags, signals):
    # Its log soon fills the pipe, so the run waits for the test and cannot get far.
    settings = {"snapshot_format": kind, "base_lr": 0.001, "test_iter": 2, "test_interval": 3}
    Path("solver.prototxt").write_text(solver_text(max_iter=10**6, display=1, **settings))
    with subprocess.Popen([*TRAIN, *flags], stderr=subprocess.PIPE, text=True) as process:
        try:
            read_until(process, "Iteration 2, lr")
            process.send_signal(getattr(signal, signals[0]))
            read_until(process, "Snapshotting solver state")
            read_until(process, ", lr = ")
            process.send_signal(getattr(signal, signals[1]))
            read_until(process, "Optimization stopped early.")
            assert process.wait(30) == 0
        finally:
            process.kill()

    states = list(Path().glob("run_iter_*.solverstate*"))
    assert len(states) == 2
    end = max(read_state(state).iteration for state in states) + 5
    Path("solver.prototxt").write_text(solver_text(max_iter=end, snapshot_prefix="end", **settings))
    results = []
    for state in ["", *states]:
        assert run_main(main, "train", "--solver=solver.prototxt", f"--snapshot={state}") == 0
        results.append(weights_in(next(Path().glob("end_*.caffemodel*"))))
    for resumed in results[1:]:
        assert_identical(resumed, results[0])


def test_the_thread_count_changes_no_bit_even_across_a_resume(monkeypatch, capsys):
    write_lenet(snapshot=3, clip_gradients=1)
    results = []
    for threads, state in [(1, ""), (3, ""), (2, "run_iter_3.solverstate")]:
        monkeypatch.setenv("OMP_NUM_THREADS", str(threads))
        assert run_main(main, "train", "--solver=solver.prototxt", f"--snapshot={state}") == 0
        assert f"{threads} threads" in capsys.readouterr().err
        results.append(weights_in("run_iter_6.caffemodel"))
    for other in results[1:]:
        assert_identical(other, results[0])


def test_a_terminal_gets_a_bar_with_the_time_left_and_a_pipe_only_the_log():
    import termios

    Path("solver.prototxt").write_text(solver_text(display=2))
    piped = launch("train", "--solver=solver.prototxt")
    assert all(map(PREFIX.match, piped.splitlines()))

    ours, theirs = os.openpty()
    termios.tcsetwinsize(theirs, (24, 100))
    shown = b""
    with subprocess.Popen(TRAIN, stderr=theirs) as process, open(ours, "rb", 0) as terminal:
        os.close(theirs)
        with contextlib.suppress(OSError):  # Linux reports the other side's exit as an error.
            while chunk := terminal.read(4096):
                shown += chunk
    assert process.returncode == 0
    assert re.search(rb"\| 4/6 \[\d\d:\d\d<\d\d:\d\d", shown)
    assert re.search(rb"\rI[^\r]+Iteration 4, lr = 0.05\r\n", shown)


@slow
def test_training_outlives_the_reader_of_its_log():
    Path("solver.prototxt").write_text(solver_text(display=1, max_iter=1000, base_lr=0.001))
    with subprocess.Popen(TRAIN, stderr=subprocess.PIPE, text=True) as process:
        read_until(process, "Solving")
        process.stderr.close()
    assert process.returncode == 0
    assert Path("run_iter_1000.solverstate").exists()


@slow
def test_lenet_trains_snapshots_and_resumes_on_the_gpu_as_on_the_cpu():
    path = Path(comparisons.write_lenet())
    recipe, emulated = path.read_text(), emulated_environment(checked=False)

    def train(steps, *flags):
        path.write_text(recipe.replace("max_iter: 10000", f"max_iter: {steps}"))
        return launch("train", f"--solver={path}", *flags, environment=emulated)

    assert "Use CPU" in train(4, "--cpu")
    expected = weights_in(f"{LENET}_iter_4.caffemodel")
    assert "Using GPUs 0" in train(2)
    assert "Using GPUs 0" in train(4, f"--snapshot={LENET}_iter_2.solverstate")
    assert_close(weights_in(f"{LENET}_iter_4.caffemodel"), expected, 1e-4)

    flags = f"--model={LENET}_train_test.prototxt", "--iterations=1"
    weights = f"--weights={LENET}_iter_4.caffemodel"
    logs = [launch("test", *flags, weights, x, environment=emulated) for x in ("-cpu", "-gpu=0")]
    on_cpu, on_gpu = (float(re.search(r"Loss: (\S+)", log)[1]) for log in logs)
    assert on_gpu == pytest.approx(on_cpu, rel=1e-4)
    assert "Total Time" in launch("time", *flags, "-gpu=0", environment=emulated)

"""The `caffe` command, run inside the test process."""

import re
from pathlib import Path

import pytest

from cupresso.backends.cuda import device_count
from cupresso.tools.caffe import main

from support.commands import run_main
from support.gpu import emulated_cupy
from support.nets import layer
from support.training import (
    PREFIX,
    assert_identical,
    log_messages,
    small_net,
    solver_text,
    weights_in,
    write_noise,
)

NET = small_net()
TRAIN = "train --solver=solver.prototxt"
TEST = "test --model=net.prototxt --weights=run_iter_6.caffemodel"
needs_no_gpu = pytest.mark.skipif(device_count() > 0, reason="this machine has a GPU")


@pytest.fixture(autouse=True)
def files(folder):
    write_noise("db")
    Path("net.prototxt").write_text(NET)
    Path("solver.prototxt").write_text(solver_text(display=2))


@pytest.fixture
def caffe(capsys):
    """Runs a command line that must succeed, and returns its log."""

    def run(line):
        code, (out, err) = run_main(main, *line.split()), capsys.readouterr()
        assert (code, out) == (0, ""), err
        return log_messages(err)

    return run


def refusal(capsys, line):
    """The one message of a command line that must fail and change no file."""
    before = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    assert run_main(main, *line.split()) == 1
    out, err = capsys.readouterr()
    lines = err.splitlines()
    assert out == ""
    assert all(map(PREFIX.match, lines))
    assert [line for line in lines if line.startswith("E")] == lines[-1:]
    assert {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()} == before
    return log_messages(err)[-1]


@pytest.mark.parametrize(
    "line",
    [
        "train -solver solver.prototxt",
        "--solver solver.prototxt train --cpu",
        "-solver=solver.prototxt -logtostderr -v 2 train -nocpu --sigint_effect none --gpu=",
    ],
)
def test_every_spelling_of_the_flags_trains_the_same(caffe, line):
    caffe(TRAIN)
    caffe(line)
    assert_identical(
        weights_in("run_iter_6.caffemodel"), weights_in("previous/run_iter_6.caffemodel")
    )


@pytest.mark.parametrize(
    ("path", "old", "new", "message"),
    [
        (
            *("net", "kernel_size: 3", "kernal_size: 3"),
            'net.prototxt:3: layer "conv": unknown field "kernal_size" in convolution_param. '
            'Did you mean "kernel_size"?',
        ),
        (
            *("net", '"ReLU"', '"Relu"'),
            'net.prototxt:4: layer "relu": unknown layer type "Relu". Did you mean "ReLU"?',
        ),
        ("net", '"db"', '"gone"', 'net.prototxt:2: layer "data": gone: no such database.'),
        ("solver", '"net.', '"gone.', "solver.prototxt:1: gone.prototxt: no such file."),
        ("solver", "base_lr", "base_rl", 'solver.prototxt:2: unknown field "base_rl"'),
        (
            *("net", '["scores", "label"] top: ["loss"]', '["pool", "label"] top: ["loss"]'),
            'net.prototxt:8: layer "loss": scores of shape (4, 4, 3, 3) need 36 labels',
        ),
        (
            *("net", "num_output: 3", "num_output: 2"),
            'net.prototxt:8: layer "loss": label 2 is out of range for 2 classes.',
        ),
        ("net", "scale: 0.01", "scale: 1e38", 'net.prototxt:3: layer "conv": its gradient is '),
        ("solver", "0.05", "nan", "solver.prototxt:2: base_lr is nan"),
    ],
)
def test_a_mistake_in_a_file_is_one_message_and_harms_nothing(
    caffe, capsys, path, old, new, message
):
    caffe(TRAIN)
    path = Path(f"{path}.prototxt")
    path.write_text(path.read_text().replace(old, new))
    assert refusal(capsys, TRAIN).startswith(message)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("trian", 'Unknown action "trian". Did you mean "train"?'),
        ("train", "Give --solver"),
        ("train solver.prototxt", "follows no flag"),
        ("train --solvr=x", 'Did you mean "--solver"?'),
        ("train --solver", "needs a value"),
        ("train --solver=gone", "gone: no such file."),
        ("train --solver=net.prototxt", "expected a solver, but this is a net"),
        (f"{TRAIN} --snapshot=gone", "gone: no such file."),
        (f"{TRAIN} --snapshot=run_iter_6.caffemodel", "--weights"),
        (f"{TRAIN} --weights=run_iter_6.solverstate", "--snapshot"),
        (f"{TRAIN} --weights=run_iter_6.caffemodel,", "has an empty name"),
        (f"{TRAIN} --snapshot=a --weights=b", "not both"),
        (f"{TRAIN} --sighup_effect=quit", "stop, snapshot or none"),
        (f"{TRAIN} --gpu=first", "takes numbers"),
        (f"{TRAIN} --gpu=0 --cpu", "not both"),
        (f"{TRAIN} --level=high", "32-bit integer"),
        ("test --model=net.prototxt", "Give --weights"),
        ("test --weights=run_iter_6.caffemodel", "Give --model"),
        (f"{TEST} --iterations=0", "at least 1"),
        ("time --model=net.prototxt --phase=train", "TRAIN or TEST"),
        pytest.param(f"{TRAIN} --gpu=0", "use --cpu", marks=needs_no_gpu),
        pytest.param(f"{TEST} --gpu=all", "use --cpu", marks=needs_no_gpu),
    ],
)
def test_a_mistake_in_the_flags_is_one_message_and_harms_nothing(caffe, capsys, line, message):
    if "run_iter" in line:
        caffe(TRAIN)
    assert message in refusal(capsys, line)


@pytest.mark.parametrize("line", [TEST, f"{TRAIN} --weights=run_iter_6.caffemodel"])
@pytest.mark.parametrize(
    ("net", "message"),
    [
        (re.sub('name: "(conv|scores)"', r'name: "new_\1"', NET), "match no layer"),
        (NET.replace("num_output: 3", "num_output: 5"), "To train this layer from scratch"),
    ],
    ids=["names", "shapes"],
)
def test_weights_that_do_not_fit_are_refused(caffe, capsys, line, net, message):
    caffe(TRAIN)
    Path("net.prototxt").write_text(net)
    assert message in refusal(capsys, line)


@pytest.mark.parametrize("role", ["caffemodel", "solverstate"])
@pytest.mark.parametrize(("kind", "ending"), [("BINARYPROTO", ""), ("HDF5", ".h5")])
def test_a_damaged_snapshot_is_one_message_and_harms_nothing(caffe, capsys, role, kind, ending):
    Path("solver.prototxt").write_text(solver_text(snapshot=3, snapshot_format=kind))
    caffe(TRAIN)
    path = Path(f"run_iter_3.{role}{ending}")
    path.write_bytes(path.read_bytes()[:-100])
    assert str(path) in refusal(capsys, f"{TRAIN} --snapshot=run_iter_3.solverstate{ending}")


def test_no_action_prints_the_usage(capsys):
    assert run_main(main) == 0
    assert "device_query" in capsys.readouterr().out


def test_a_flag_of_another_action_gets_a_warning(caffe):
    assert "--iterations has no effect on caffe train." in caffe(f"{TRAIN} --iterations=3")


@needs_no_gpu
def test_solver_mode_gpu_falls_back_to_the_cpu_and_says_why(caffe):
    Path("solver.prototxt").write_text(solver_text(solver_mode="GPU"))
    assert caffe(TRAIN)[0].startswith("solver_mode is GPU, but the net runs on the CPU: ")
    assert caffe(f"{TRAIN} --cpu")[0].startswith("Use CPU")


def test_weights_and_snapshot_flags_replace_the_solvers_weights(caffe):
    caffe(TRAIN)
    Path("solver.prototxt").write_text(
        solver_text(weights="gone", snapshot_prefix="next", max_iter=0)
    )
    caffe(f"{TRAIN} --weights=run_iter_6.caffemodel")
    assert_identical(weights_in("next_iter_0.caffemodel"), weights_in("run_iter_6.caffemodel"))
    caffe(f"{TRAIN} --snapshot=run_iter_6.solverstate")
    assert_identical(weights_in("next_iter_6.caffemodel"), weights_in("run_iter_6.caffemodel"))


@pytest.mark.parametrize("action", [TRAIN, TEST, "time --model=net.prototxt"])
def test_level_and_stage_choose_layers(caffe, action):
    rule = 'include { min_level: 2 stage: ["a", "b"] }'
    Path("net.prototxt").write_text(NET + layer("ReLU", rule, "loss", name="extra"))
    caffe(TRAIN)
    action += " --iterations=1" * (action != TRAIN)
    assert "Creating Layer extra" in caffe(f"{action} --level=2 --stage=b,a")
    assert "Creating Layer extra" not in caffe(f"{action} --stage=b,a")


def test_the_solvers_level_holds_unless_the_flag_is_given(caffe):
    Path("net.prototxt").write_text(NET + layer("ReLU", "include { min_level: 2 }", "loss"))
    Path("solver.prototxt").write_text(solver_text("train_state { level: 2 }", max_iter=0))
    assert "Creating Layer layer" in caffe(TRAIN)
    assert "Creating Layer layer" not in caffe(f"{TRAIN} --level=0")


@pytest.mark.parametrize(("flags", "layers"), [("", 6), ("--phase=TEST", 9)])
def test_time_reports_each_layer_and_totals_that_add_up(caffe, flags, layers):
    log = "\n".join(caffe(f"time --model=net.prototxt --iterations=3 {flags}"))

    def times(label):
        return [float(number) for number in re.findall(rf"{label}: (\S+) ms\.", log)]

    assert len(times("\tforward")) == len(times("\tbackward")) == layers
    assert min(times("      conv\t(?:forward|backward)")) > 0
    flops, bytes_ = map(float, re.search(r"peaks: (\S+) GFLOP/s and (\S+) GB/s", log).groups())
    x, y, weights = 4 * 2 * 8 * 8, 4 * 4 * 6 * 6, 4 * 2 * 3 * 3
    least = max(2 * y * 18 / flops, 4 * (x + y + weights) / bytes_) / 1e6
    assert least <= 1.01 * times(r"conv\tforward: .* Floor")[0] < 3 * least
    assert times("Average Forward pass") == pytest.approx([sum(times("\tforward"))], rel=1e-4)
    assert times("Average Backward pass") == pytest.approx([sum(times("\tbackward"))], rel=1e-4)
    assert times("Total Time") == pytest.approx([sum(times("forward-backward time"))], rel=1e-4)


@needs_no_gpu
def test_device_query_without_a_gpu_says_what_is_missing(capsys):
    assert re.search("CuPy|driver|GPU", refusal(capsys, "device_query --gpu=0"))


def test_device_query_describes_the_gpu(caffe):
    with emulated_cupy():
        log = caffe("device_query --gpu all")
    assert re.fullmatch(r"Device id: +0", log[1])
    assert any(line.startswith("Total global memory:") for line in log)


@pytest.mark.slow
def test_the_demo_learns_and_leaves_nothing_behind(capsys):
    before = sorted(Path().iterdir())
    assert run_main(main, "demo", "--cpu") == 0
    out, err = capsys.readouterr()
    assert float(out.removeprefix("test accuracy = ")) >= 0.95
    assert "Resuming from" in err
    assert sorted(Path().iterdir()) == before


def test_the_traced_example_of_the_manual_is_what_time_prints(folder, capsys):
    page = (Path(__file__).parents[2] / "docs" / "architecture.md").read_text()
    net, *listings = page.split("## A traced example")[1].split("## ")[0].split("```")[1::2]
    Path("traced.prototxt").write_text(net)
    assert run_main(main, "time", "--model=traced.prototxt", "--plan") == 0
    printed = capsys.readouterr().out.split("The plan")
    for listing, text in zip(listings, printed, strict=True):
        assert set(listing.strip().splitlines()) <= set(text.splitlines())

import csv
import re
from pathlib import Path

import numpy as np
import pytest

from cupresso.tools import caffe, parse_log

from support.commands import run_main
from support.peers import run_real_caffe
from support.training import small_net, solver_text, write_noise

pytestmark = pytest.mark.usefixtures("folder")

LOG = """\
I1231 23:59:00.000000  7 net.cpp:1] Iteration is a word, and lr = 9 comes too early
I1231 23:59:58.000000  7 solver.cpp:1] Solving Net
I1231 23:59:58.250000  7 solver.cpp:1] Iteration 0, Testing net (#0)
I1231 23:59:58.500000  7 solver.cpp:1]     Test net output #0: recall = 0.25
I1231 23:59:58.600000  7 solver.cpp:1]     Test net output #1: recall = 0.5
I1231 23:59:59.000000  7 solver.cpp:1] Iteration 0 (0 iter/s, 1s/10 iters), loss = 4
I1231 23:59:59.000000  7 solver.cpp:1]     Train net output #0: a/loss = 2 (* 2 = 4 loss)
I1231 23:59:59.000000  7 sgd_solver.cpp:1] Iteration 0, lr = 1e-05
a print from a Python layer
I0101 00:00:01.000000  7 solver.cpp:1] Iteration 10 (5 iter/s, 2s/10 iters), loss = -nan
I0101 00:00:01.000000  7 solver.cpp:1]     Train net output #0: a/loss = -nan (* 2 = -nan loss)
I0101 00:00:01.000000  7 sgd_solver.cpp:1] Iteration 10, lr = 1e-06
"""


def tables_of(log):
    Path("run.log").write_text(log)
    assert run_main(parse_log.main, "run.log", ".") == 0
    texts = (Path(f"run.log.{phase}").read_text() for phase in ("train", "test"))
    return [list(csv.DictReader(text.splitlines())) for text in texts]


def column(table, name):
    return [float(row[name]) for row in table]


def by_position(log):
    """What parse_log.sh takes from a log with grep and awk."""

    def field(words, number):
        lines = [line.split() for line in log.splitlines() if words in line]
        return [float(line[number - 1].rstrip(",")) for line in lines]

    return {
        "test iterations": field("Testing net", 6),
        "accuracy": field("Test net output #0", 11),
        "test loss": field("Test net output #1", 11),
        "train iterations": field(", loss = ", 6),
        "train loss": field(", loss = ", 0),
        "output": field("Train net output #0", 11),
        "rate": field(", lr = ", 9),
    }


@pytest.fixture
def our_log(folder, capsys):
    write_noise("db")
    Path("net.prototxt").write_text(small_net())
    settings = {"display": 2, "test_iter": 2, "test_interval": 3, "solver_mode": "CPU"}
    schedule = {"lr_policy": "step", "stepsize": 2, "gamma": 0.5}
    Path("solver.prototxt").write_text(solver_text(max_iter=0, snapshot_prefix="start"))
    assert run_main(caffe.main, "train", "-solver=solver.prototxt") == 0
    capsys.readouterr()
    Path("solver.prototxt").write_text(solver_text(**settings, **schedule))
    flags = "-solver=solver.prototxt", "-weights=start_iter_0.caffemodel"
    assert run_main(caffe.main, "train", *flags) == 0
    return capsys.readouterr().err


def test_tables_have_caffes_columns_and_pass_new_year(capsys):
    Path("logs").mkdir()
    Path("logs/a.log").write_text(LOG)
    assert run_main(parse_log.main, "--verbose", "--delimiter", ";", "logs/a.log", ".") == 0
    assert capsys.readouterr().out == "Wrote a.log.train\nWrote a.log.test\n"
    assert Path("a.log.train").read_bytes() == (
        b"NumIters;Seconds;LearningRate;a/loss\r\n0.0;1.0;1e-05;2.0\r\n10.0;3.0;1e-05;nan\r\n"
    )
    assert Path("a.log.test").read_bytes() == (
        b"NumIters;Seconds;LearningRate;recall;recall[1]\r\n0.0;0.5;1e-05;0.25;0.5\r\n"
    )


def test_a_log_of_steps_from_python_starts_at_its_first_iteration():
    train, _ = tables_of(LOG.replace("Solving", ""))
    assert column(train, "Seconds") == [0.75, 2.75]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["none.log", "."], "no such file"),
        (["a.log", "none"], "there is no folder"),
        (["a.log", ".", "--delimiter=\\t"], "one character"),
        (["other.log", "."], "found no train or test outputs"),
    ],
)
def test_a_mistake_exits_1(arguments, words, capsys):
    Path("a.log").write_text(LOG)
    Path("other.log").write_text(LOG.replace("net output", ""))
    assert run_main(parse_log.main, *arguments) == 1
    assert words in capsys.readouterr().err


def test_our_log_follows_the_conventions_of_caffes_parsers(our_log):
    fields = by_position(our_log)
    assert fields["test iterations"] == [0, 3, 6]
    assert fields["train iterations"] == [0, 2, 4, 6]
    assert fields["rate"] == [0.05, 0.025, 0.0125]
    assert fields["output"] == fields["train loss"][:3]

    # parse_log.py starts its clock at "Solving", and believes any line that has these words.
    before, after = our_log.split("Solving")
    assert not re.search(r"Iteration \d|lr = ", before)
    assert len(re.findall(r"Iteration \d", after)) == 3 + 4 + 3
    assert after.count("lr = ") == 3

    train, test = tables_of(our_log)
    assert column(train, "loss") == fields["output"]
    assert column(test, "NumIters") == fields["test iterations"]
    assert column(test, "accuracy") == fields["accuracy"]
    assert column(test, "loss") == fields["test loss"]


@pytest.mark.caffe
def test_our_log_gives_the_tables_of_caffes_log_of_the_same_run(our_log):
    flags = "-solver=solver.prototxt", "-weights=start_iter_0.caffemodel"
    their_log = run_real_caffe("caffe", "train", *flags, cwd=".").stderr
    ours = by_position(our_log)
    for name, expected in by_position(their_log).items():
        np.testing.assert_allclose(ours[name], expected, rtol=1e-4, err_msg=name)
    for actual, expected in zip(tables_of(our_log), tables_of(their_log), strict=True):
        assert list(actual[0]) == list(expected[0])
        for name in expected[0].keys() - {"Seconds"}:
            np.testing.assert_allclose(column(actual, name), column(expected, name), rtol=1e-4)

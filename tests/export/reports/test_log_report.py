"""`caffe report`, and the curves that it reads."""

import json
from pathlib import Path

import pytest

from cupresso.formats.training_log import Curve, read_curves
from cupresso.tools.caffe import main

from support.commands import run_main

pytestmark = pytest.mark.usefixtures("folder")

HOSTILE = "</script><b>a&amp;\"b'</b>"
LINES = [
    "Iteration 0, Testing net (#0)",
    f"    Test net output #0: {HOSTILE} = 0.125",
    "    Test net output #1: loss = 2.5 (* 1 = 2.5 loss)",
    "Iteration 0, Testing net (#1)",
    "    Test net output #0: accuracy = 0.25",
    "Iteration 0 (0 iter/s, 0.1s/20 iters), loss = 2.25",
    "    Train net output #0: loss = 2 (* 1 = 2 loss)",
    "Iteration 0, lr = 0.01",
    "Iteration 20, loss = 1e-02",  # as older versions of Caffe write it
    "Iteration 20, lr = 0.005",
]
LOG = "".join(f"I0102 03:04:05.678901  4242 solver.cpp:218] {line}\n" for line in LINES)
CURVES = {
    Curve("test", HOSTILE, False): {0: 0.125},
    Curve("test", "loss", True): {0: 2.5},
    Curve("test #1", "accuracy", False): {0: 0.25},
    Curve("solver", "loss", True): {0: 2.25, 20: 0.01},
    Curve("train", "loss", True): {0: 2},
    Curve("solver", "lr", False): {0: 0.01, 20: 0.005},
}


@pytest.mark.parametrize(
    "text",
    [
        LOG,
        LOG.replace(" ", "\xa0"),
        "\ufeff" + LOG.replace("\n", "\r\n"),
        "My run\n\n" + LOG.replace("\n", " \n\n"),
    ],
)
def test_curves_are_read_however_the_log_was_saved(text):
    Path("a.log").write_bytes(text.encode())
    assert read_curves("a.log") == CURVES


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["none.log"], "no such file"),
        (["empty.log"], "found no losses"),
        (["a.log", "--output=a.log"], "a.log"),
        ([], "Give one log"),
    ],
)
def test_mistakes_are_named_and_no_log_is_harmed(arguments, words, caplog):
    Path("a.log").write_text(LOG)
    Path("empty.log").touch()
    assert run_main(main, "report", *arguments) == 1
    assert words in caplog.text
    assert (Path("a.log").read_text(), Path("report.html").exists()) == (LOG, False)


@pytest.mark.slow
def test_the_page_draws_offline_and_names_stay_text(browser, folder):
    Path("a.log").write_text(LOG)
    Path("<i>.log").write_text(LOG.replace("2.25", "nan"))
    assert run_main(main, "report", "a.log", "<i>.log") == 0
    browser.get((folder / "report.html").as_uri())

    def each(selector, value):
        script = f"return [...document.querySelectorAll({json.dumps(selector)})].map(x => {value})"
        return browser.execute_script(script)

    legends = each(".legendtext", "x.textContent")
    assert {f"a.log: test {HOSTILE}", "<i>.log: lr"} <= set(legends)
    assert each(".js-plotly-plot", "x.data[0].y") == [[2.5], [0.125], [0.01, 0.005]]
    assert each("b, i", "x.tagName") == []
    assert [entry for entry in browser.get_log("browser") if entry["level"] == "SEVERE"] == []

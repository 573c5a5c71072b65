"""`caffe report`, and the curves that it reads."""

import json
from pathlib import Path

import pytest

from cupresso.export.reports.log_report import short_names
from cupresso.formats.training_log import Curve, read_log
from cupresso.tools.caffe import main

from support.commands import run_main
from support.nets import layer
from support.peers import run_real_caffe
from support.training import data_layer, dense, loss_layer, solver_text, write_noise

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
        LOG.encode(),
        LOG.replace(" ", "\xa0").encode(),
        LOG.replace("\n", "\r\n").encode("utf-8-sig"),
        LOG.replace("\n", "\r\n").encode("utf-16"),
        ("My run\n\n" + LOG.replace("\n", " \n\n")).encode(),
    ],
    ids=["plain", "from a web page", "from Notepad", "from PowerShell", "with notes"],
)
def test_curves_are_read_however_the_log_was_saved(text):
    Path("a.log").write_bytes(text)
    assert read_log("a.log").curves == CURVES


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


@pytest.mark.parametrize(
    ("paths", "names"),
    [
        (["runs/a/train.log"], ["train.log"]),
        (["runs/a/train.log", "runs/b/train.log"], ["a", "b"]),
        (["logs/lr0.1.log", "logs/lr0.01.log"], ["lr0.1", "lr0.01"]),
        (["a/x.log", "a/y.log", "b/x.log"], ["a/x", "a/y", "b/x"]),
        (["run.log", "run.txt"], ["run.log", "run.txt"]),
        (["a.log", "./a.log"], ["a.log", "./a.log"]),
        ([f"resnet50_imagenet_finetuned_{x}_seed1.log" for x in ("sgd", "adam")], ["sgd", "adam"]),
        (
            [f"caffe.box.me.log.INFO.20170301-{x}" for x in ("101500.4211", "183012.977")],
            ["101500.4211", "183012.977"],
        ),
    ],
)
def test_runs_are_named_by_what_differs_in_their_paths(paths, names):
    assert short_names(paths) == names


@pytest.mark.parametrize(
    ("loss", "iteration"), [("1e+30", None), ("-nan", 20), ("inf", 20), ("87.3365", 20)]
)
def test_a_divergence_is_read_from_the_loss(loss, iteration):
    Path("a.log").write_text(LOG.replace("1e-02", loss))
    assert read_log("a.log").diverged_at == iteration


def write_project(**settings):
    write_noise("db")
    # It has no max pooling, where a NaN makes real Caffe write outside its memory.
    net = data_layer() + dense("hidden", "data") + dense("scores", "hidden") + loss_layer("scores")
    net += layer("Accuracy", "include { phase: TEST }", "scores label", "accuracy", "accuracy")
    Path("net.prototxt").write_text(net)
    Path("solver.prototxt").write_text(solver_text(max_iter=40, **settings))


def test_a_divergence_that_stopped_the_training_is_read_from_its_error(capsys):
    write_project(base_lr=1e30, display=20)
    assert run_main(main, "train", "--solver=solver.prototxt") == 1
    Path("a.log").write_text(capsys.readouterr().err)
    assert read_log("a.log").diverged_at == 1


@pytest.fixture
def each(browser, folder):
    """Open report.html. Return a function that evaluates an expression of `x` for each element."""

    def evaluate(selector, value):
        if browser.current_url != (page := (folder / "report.html").as_uri()):
            browser.get(page)
        script = f"return [...document.querySelectorAll({json.dumps(selector)})].map(x => {value})"
        return browser.execute_script(script)

    yield evaluate
    assert [entry for entry in browser.get_log("browser") if entry["level"] == "SEVERE"] == []


DRAWN = "x.data.filter(t => t.showlegend === false && t.visible !== 'legendonly')"


@pytest.mark.slow
def test_the_page_draws_offline_and_names_stay_text(each):
    Path("a.log").write_text(LOG)
    Path("<i>.log").write_text(LOG.replace("2.25", "nan"))
    assert run_main(main, "report", "a.log", "<i>.log") == 0
    assert {"a", "<i>", f"test {HOSTILE}", "lr"} <= set(each(".legendtext", "x.textContent"))
    (drawn,) = each("#figure", f"Object.fromEntries({DRAWN}.map(t => [t.name, t.y]))")
    assert (drawn["a: lr"], drawn["&lt;i&gt;: train loss, total"]) == ([0.01, 0.005], [None, 0.01])
    assert each("b, i", "x.tagName") == []


@pytest.mark.slow
@pytest.mark.caffe
def test_real_caffes_logs_share_one_axis_one_zoom_and_one_legend(each, browser, folder):
    from selenium.webdriver import ActionChains

    write_project()
    for name, rate in (("calm", 0.001), ("wild", 1e30)):
        Path(name).mkdir()
        settings = {"display": 2, "test_iter": 2, "test_interval": 10, "max_iter": 40}
        Path("solver.prototxt").write_text(solver_text(base_lr=rate, **settings))
        log = run_real_caffe("caffe", "train", "--solver=solver.prototxt", cwd=folder).stderr
        Path(name, "train.log").write_text(log)
    assert run_main(main, "report", "calm/train.log", "wild/train.log") == 0

    outputs = ["train loss, total", "test loss", "test accuracy", "lr"]
    assert each(".legendtext", "x.textContent").count("calm") == len(each(".legend", "1")) == 1
    (styles,) = each("#figure", f"{DRAWN}.map(t => [t.name, t.yaxis, t.line.color, t.line.dash])")
    assert {name for name, *_ in styles} == {f"{r}: {x}" for r in ("calm", "wild") for x in outputs}
    assert len({tuple(style) for _, *style in styles}) == len(styles)
    assert each("#figure", "x.layout.shapes.map(s => s.x0)") == [[2]]
    assert each("#runs td:last-child", "x.textContent") == ["", "diverged at iteration 2"]

    # Dragging across the top panel zooms the rate's too, since there is only one axis.
    top = browser.find_element("css selector", '.nsewdrag[data-subplot="xy"]')
    ActionChains(browser).drag_and_drop_by_offset(top, 150, 0).perform()
    ((low, high),) = each("#figure", "x._fullLayout._plots.xy3.xaxis.range")
    assert 15 < low < high < 35

    entries = browser.find_elements("css selector", ".legend .traces")
    (wild,) = [entry for entry in entries if entry.text == "wild"]
    ActionChains(browser).click(wild).pause(1).perform()
    assert each("#figure", f"{DRAWN}.map(t => t.name)") == [[f"calm: {x}" for x in outputs]]


@pytest.mark.slow
def test_a_log_axis_has_whole_labels(each):
    Path("a.log").write_text(LOG.replace("1e-02", "0.05"))
    assert run_main(main, "report", "a.log") == 0
    labels = [float(text) for text in each(".ytick text", "x.textContent")]
    assert labels == [0.05, 0.1, 0.2, 0.5, 1, 2]

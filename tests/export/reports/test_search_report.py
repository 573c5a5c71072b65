"""The report of a search, in headless Chromium."""

import json

import pytest

from cupresso import search
from cupresso.export.reports.search_report import Confusion, search_report

pytestmark = pytest.mark.slow

HOSTILE = "<script>alert(1)</script><b>&amp;"


def result(family, rate, accuracies, **settings):
    losses = [1 - (x or 0) for x in accuracies]
    metrics = {
        "loss": losses,
        "accuracy": accuracies,
        "val_loss": losses,
        "val_accuracy": accuracies,
    }
    rates = {"learning_rate": rate, "regularization_rate": rate / 10}
    return {"modeltype": family, "metrics": metrics, **rates, **settings}


RESULTS = [
    result("CNN", 0.01, [0.5, 0.7], filters=[8, 8]),
    result("CNN", 0.001, [0.4, 0.9], filters=[8]),
    result("ResNet", 0.1, [0.3, None], network_depth=2),
    result(HOSTILE, 0.0001, [0.2, 0.8], network_depth=3),
]


class Page:
    def __init__(self, browser):
        self.browser = browser

    def all(self, selector):
        return self.browser.find_elements("css selector", selector)

    def click(self, selector):
        self.all(selector)[0].click()

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map(x => x.textContent)"
        return self.browser.execute_script(script, selector)

    def models(self):
        """Those in the table, in its order. Both charts of curves must draw the same."""
        rows = list(map(int, self.texts("#rows td:first-child")))
        for chart in ("training", "validation"):
            names = self.browser.execute_script(f"return byId('{chart}').data.map(x => x.name)")
            assert [int(name.split(":")[0]) for name in names] == sorted(rows)
            assert len(self.all(f"#{chart} .scatterlayer .trace")) == len(rows)
        return rows


@pytest.fixture
def page(browser, tmp_path):
    confusion = Confusion.of(HOSTILE, ["a", HOSTILE], [0, 0, 1, 1, 1, -1], [0, 1, 1, 1, 1, 0])
    (tmp_path / "report.html").write_text(search_report(RESULTS, [HOSTILE], confusion), "utf-8")
    browser.get((tmp_path / "report.html").as_uri())
    yield Page(browser)
    # A script's error would be logged, and so would an attempt to load anything.
    assert [entry for entry in browser.get_log("browser") if entry["level"] == "SEVERE"] == []


def test_filters_by_family_hyperparameter_and_model(page):
    assert page.models() == [1, 3, 0, 2]
    page.click("#families input[value=CNN]")
    assert page.models() == [3, 2]
    page.click("#clear")
    page.click("#parameter option[value=learning_rate]")
    page.all("#low")[0].send_keys("0.001")
    page.all("#high")[0].send_keys("0.05")
    assert page.models() == [1, 0]
    assert len(page.all("#rates .point")) == 2
    page.click("#clear")
    page.click("#parameter option[value='number of filters']")
    page.all("#low")[0].send_keys("2")
    assert page.models() == [0]
    page.click("#clear")
    page.click("#model option[value='3']")
    assert page.models() == [3]
    page.click("#rows tr")
    assert len(page.models()) == 4


def test_the_table_sorts_both_ways_and_the_metric_changes(page):
    for expected in ([3, 1, 0, 2], [2, 0, 1, 3]):
        page.all("#headings button")[page.texts("#headings button").index("learning_rate")].click()
        assert page.models() == expected
    page.click("#metric option[value=loss]")
    assert page.texts("#validation .ytitle") == ["val_loss"]


def test_names_stay_text(page):
    assert page.texts("#confusion .xtick text") == ["a", HOSTILE]
    assert page.texts("#confusion .heatmap-label") == ["1", "1", "0", "3"]
    assert page.texts("#headlines span") == page.texts("#confusion-title") == [HOSTILE]
    assert HOSTILE in page.texts("#rows td")
    assert (len(page.all("body script")), page.all("b")) == (3, [])


def test_it_opens_mcflys_results_with_their_bare_nan(page, tmp_path):
    from selenium.webdriver.support.wait import WebDriverWait

    theirs = [result("NaN net", 0.1, [0.5, float("nan")]), result("CNN", 0.01, [0.6])]
    (tmp_path / "mcfly.json").write_text(json.dumps(theirs))
    (tmp_path / "other.json").write_text("{}")
    for name, selector in (("other.json", "#problem"), ("mcfly.json", "#headlines")):
        page.all("#file")[0].send_keys(str(tmp_path / name))
        WebDriverWait(page.browser, 20).until(lambda _, n=name, s=selector: n in page.texts(s)[0])
    assert (page.models(), page.texts("#rows td:nth-child(2)")) == ([1, 0], ["CNN", "NaN net"])

    search.write_report(tmp_path / "mcfly.json", tmp_path / "theirs.html")
    page.browser.get((tmp_path / "theirs.html").as_uri())
    assert page.models() == [1, 0]

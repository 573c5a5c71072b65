"""The report of a search, in headless Chromium."""

import json
from itertools import pairwise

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
    def __init__(self, browser, folder):
        self.browser, self.folder = browser, folder

    def show(self, results, headlines=(), confusion=None):
        path = self.folder / "report.html"
        path.write_text(search_report(results, headlines, confusion), "utf-8")
        self.browser.get(path.as_uri())

    def pick(self, name, content, selector, awaited):
        """Open a file with this content, and wait for a text to appear."""
        from selenium.webdriver.support.wait import WebDriverWait

        (self.folder / name).write_text(content)
        self.all("#file")[0].send_keys(str(self.folder / name))
        WebDriverWait(self.browser, 20).until(lambda _: awaited in self.texts(selector)[0])

    def boxes(self, selector):
        script = "return arguments[0].map(x => x.getBoundingClientRect().toJSON())"
        return self.browser.execute_script(script, self.all(selector))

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
    page = Page(browser, tmp_path)
    page.show(RESULTS, [HOSTILE], confusion)
    yield page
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
    theirs = [result("NaN net", 0.1, [0.5, float("nan")]), result("CNN", 0.01, [0.6])]
    page.pick("mcfly.json", json.dumps(theirs), "#headlines", "mcfly.json")
    assert (page.models(), page.texts("#rows td:nth-child(2)")) == ([1, 0], ["CNN", "NaN net"])

    search.write_report(tmp_path / "mcfly.json", tmp_path / "theirs.html")
    page.browser.get((tmp_path / "theirs.html").as_uri())
    assert page.models() == [1, 0]


def test_it_names_the_winner_and_the_ensemble_and_sorts_by_their_score(page):
    facts = [
        {"status": "complete", "score": 0.02, "chosen": True, "weight": 0.25, "cv_score": 0.04},
        {"status": "complete", "score": 0.03, "chosen": True, "weight": 0.75, "transform": "Hydra"},
        {"status": "diverged", "score": None},
        {"status": "pruned", "score": 0.01},
    ]
    page.show([each | more for each, more in zip(RESULTS, facts, strict=True)])
    assert page.texts("#outcome p")[:2] == [
        "Winner: candidate 0 (CNN), with a score of 0.02.",
        "Ensemble (the final model): candidate 1 (Hydra) at 75%, candidate 0 (CNN) at 25%.",
    ]
    assert page.texts("#rows td:nth-child(3)") == ["0.01", "0.02", "0.03", ""]
    assert page.texts("#rows td:nth-child(4)") == ["", "0.04", "", ""]


@pytest.mark.parametrize("count", [18, 60])
def test_no_labels_or_counts_of_a_large_confusion_matrix_overlap(page, count):
    labels, classes = [f"activity {n}" for n in range(count)], [*range(count)] * 1000
    page.show(RESULTS, confusion=Confusion.of("Test", labels, classes, classes))
    assert page.texts("#confusion .xtick text") == labels
    assert page.texts("#confusion .ytick text") == labels[::-1]
    rows, cells = page.boxes("#confusion .ytick text"), page.boxes("#confusion .heatmap-label")
    assert len(cells) == count
    assert all(upper["bottom"] <= lower["top"] for lower, upper in pairwise(rows))
    assert all(one["right"] <= other["left"] for one, other in pairwise(cells))


def test_filters_agree_with_the_charts_after_back(page):
    # A listener for "unload" keeps the page out of the cache that would preserve it whole.
    page.browser.execute_script("addEventListener('unload', () => {})")
    page.click("#model option[value='3']")
    page.browser.get("about:blank")
    page.browser.back()
    selected = page.all("#model")[0].get_property("value")
    assert page.models() == ([3] if selected else [1, 3, 0, 2])


def test_the_first_click_after_typing_a_range_counts_and_an_empty_selection_says_so(page):
    page.click("#parameter option[value=learning_rate]")
    page.all("#low")[0].send_keys("0.001")
    page.click("#rows tr")
    assert page.models() == [1]
    assert not page.all("#empty")[0].is_displayed()
    page.click("#families input[value=CNN]")
    assert page.models() == []
    assert page.all("#empty")[0].is_displayed()


def test_a_file_is_read_each_time_and_a_wrong_one_changes_nothing(page):
    for count in (1, 2):
        page.pick("results.json", json.dumps(RESULTS[:count]), "#count", f"of {count}")
        assert page.all("#file")[0].get_property("value") == ""
    for number, text in enumerate(["id,label\n1,a", "[]", "[null]", '[{"metrics": 3}]']):
        page.pick(f"{number}.json", text, "#problem", f"{number}.json does not hold the results")
        assert page.models() == [1, 0]


def test_no_column_is_cut_off_at_1280_pixels(page):
    curves = dict.fromkeys(("loss", "val_loss"), (0.0001234,))
    curves |= dict.fromkeys(("root_mean_squared_error", "val_root_mean_squared_error"), (123456,))
    wide = result("DeepConvLSTM", 1.234e-5, [], filters=[100] * 30, score=0.0001234, seconds=12.34)
    page.browser.set_window_size(1280, 1200)
    page.show([wide | {"metrics": curves, "status": "complete", "cv_score": 0.0001234}])
    (table,), (body,) = page.boxes("table"), page.boxes("body")
    assert table["right"] <= body["right"] <= 1280


def test_the_chart_of_rates_is_shown_only_for_candidates_that_have_a_learning_rate(page):
    ridge = {**result("Rocket", 0.01, [0.9]), "learning_rate": None}
    page.show([ridge])
    assert not page.all("#rates")[0].is_displayed()
    page.pick("results.json", json.dumps([ridge, *RESULTS[:2]]), "#count", "3 of 3")
    assert page.all("#rates")[0].is_displayed()
    assert len(page.all("#rates .point")) == 2


def test_a_number_in_a_crowded_table_stays_on_one_line(page):
    scores = {"score": 8.169e-9, "cv_score": 2.723e-9}
    page.show([result("CNN", 1.234e-8, [0.9], filters=[128] * 60, **scores)])
    count_lines = """const range = document.createRange();
        range.selectNodeContents(arguments[0]);
        return range.getClientRects().length"""
    cells = [cell for cell in page.all("#rows td") if "e-" in cell.text]
    assert [page.browser.execute_script(count_lines, cell) for cell in cells] == [1] * 4

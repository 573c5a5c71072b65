import runpy
from xml.etree import ElementTree

import pytest

from support.training import ROOT

chart = runpy.run_path(str(ROOT / "docs" / "speed_chart.py"))["chart"]

PAGE = """<!-- begin training -->
Measured on A & B.

| Net | `torch.compile`'s | Speed ratio | Without Winograd |
|---|---|---|---|
| <slow> | 9 | **0.50** | 7.00 |
| Fast | 9 | **2.00** | 7.00 |
| Geometric mean | | **1.00** | **7.00** |
| Median | | **1.25** | **7.00** |

| Net, in bf16 | Speed ratio |
|---|---|
| Fast | **5.00** |
<!-- end training -->
"""


def test_bars_are_proportional_to_the_ratios_of_the_first_table():
    svg = ElementTree.fromstring(chart(PAGE))
    texts = [each.text for each in svg.iterfind("{*}text")]
    assert texts[-6:] == ["Fast", "2.00", "<slow>", "0.50", "Geometric mean", "1.00"]
    assert "Measured on A & B." in texts and "torch.compile" in " ".join(texts)
    fast, slow, mean = (float(bar.get("width")) for bar in svg.findall("{*}rect")[1:])
    assert (fast, slow) == pytest.approx((2 * mean, mean / 2), rel=0.01)


def test_the_chart_shows_the_published_table():
    page, svg = ((ROOT / "docs" / x).read_text("utf-8") for x in ("performance.md", "speed.svg"))
    is_current = chart(page) == svg
    assert is_current, "run `make docs`"

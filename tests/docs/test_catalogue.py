import re
import runpy

from support.training import ROOT

PAGE = (ROOT / "docs" / "layers.md").read_text(encoding="utf-8")


def test_the_catalogue_is_current():
    is_current = runpy.run_path(str(ROOT / "docs" / "catalogue.py"))["catalogue"]() == PAGE
    assert is_current, "run `make docs`"


def test_options_have_caffes_types_and_defaults():
    for row in (
        "| `alpha` | float | 1 |",
        "| `eps` | float | 1e-05 |",
        "| `bias_term` | bool | true |",
        "| `kernel_size` | repeated uint32 |  |",
        "| `pool` | `MAX`, `AVE`, `STOCHASTIC` | `MAX` |",
        '| `crop_mode` | string | "warp" |',
    ):
        assert row in PAGE


def test_each_link_finds_its_heading():
    anchors = {title.lower().replace(" ", "-") for title in re.findall(r"(?m)^#+ (.*)", PAGE)}
    links = set(re.findall(r"\]\(#([^)]*)\)", PAGE))
    assert {"convolution", "fillers"} <= links <= anchors

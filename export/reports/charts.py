"""Puts a report together as one HTML page with Plotly inside it, so that it needs no network."""

import json
import re
from pathlib import Path
from typing import Any

from ...extras import import_optional


def import_plotly(extra: str) -> Any:
    return import_optional("plotly.offline", extra, "The report")


def fill_page(module: str, data: Any, extra: str) -> str:
    """Return the .html file beside `module`, filled with `data`, Plotly and the scripts."""
    scripts = [Path(each).with_suffix(".js") for each in (__file__, module)]
    parts = {
        # With no "<" in it, no name can end the element that holds the data.
        "DATA": json.dumps(data, allow_nan=False).replace("<", "\\u003c"),
        "PLOTLY": import_plotly(extra).get_plotlyjs(),
        "SCRIPT": "".join(script.read_text("utf-8") for script in scripts),
    }
    page = Path(module).with_suffix(".html").read_text("utf-8")
    return re.sub(r"@(DATA|PLOTLY|SCRIPT)@", lambda found: parts[found[1]], page)

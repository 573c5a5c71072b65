"""Plotly, which draws the reports."""

from typing import Any

from ...extras import import_optional


def import_plotly(extra: str) -> Any:
    import_optional("plotly.io", extra, "The report")
    import_optional("plotly.offline", extra, "The report")
    return import_optional("plotly", extra, "The report")

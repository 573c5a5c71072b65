"""Plotly, which draws the reports."""

from typing import Any

from ...errors import CupressoError


def import_plotly(extra: str) -> Any:
    try:
        import plotly.io
        import plotly.offline
    except ImportError as error:
        message = f'The report needs Plotly. Install Cupresso with the extra "{extra}".'
        raise CupressoError(message) from error
    return plotly

"""Curves of trainings as one HTML page, with Plotly inside it."""

from collections.abc import Mapping
from html import escape
from typing import Any

from ...formats.training_log import Curve
from .charts import import_plotly

Curves = Mapping[Curve, Mapping[int, float]]
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555")
_PANELS = ("Loss", "Accuracy and other outputs", "Learning rate")
_PAGE = """<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; \
script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data: blob:">
<title>Training</title>
</head>
<body style="font: 14px system-ui, sans-serif; max-width: 1100px; margin: 0 auto">
{}
</body>
</html>
"""


def log_report(logs: Mapping[str, Curves]) -> str:
    """Return the page. Each log has its own colour, or each curve if there is only one log."""
    plotly, charts = import_plotly("report"), list[str]()
    for panel, title in enumerate(_PANELS):
        traces: list[dict[str, Any]] = []
        for number, (name, curves) in enumerate(logs.items()):
            for place, curve in enumerate(x for x in curves if _panel(x, curves) == panel):
                label = f"{curve.source} {curve.name}".removeprefix("solver ")
                if len(logs) > 1:
                    label = f"{name}: {label}"
                line = {
                    "color": _COLOURS[(number if len(logs) > 1 else place) % len(_COLOURS)],
                    "width": 1.3,
                }
                is_marked = curve.source.startswith("test") or len(curves[curve]) == 1
                points = {"x": list(curves[curve]), "y": list(curves[curve].values())}
                # Plotly reads tags in any text that it draws.
                settings = {"name": escape(label, quote=False), "line": line, "marker": {"size": 5}}
                traces.append(
                    {**points, **settings, "mode": "lines+markers" if is_marked else "lines"}
                )
        if traces:
            is_positive = all(not y <= 0 for trace in traces for y in trace["y"])
            layout = {
                "title": {"text": title},
                "xaxis": {"title": {"text": "iteration"}},
                "yaxis": {"type": "log" if is_positive and panel != 1 else "linear"},
                "margin": {"t": 44, "b": 44, "r": 220},
                "showlegend": True,
                "height": 320,
            }
            config = {"displaylogo": False, "modeBarButtons": [["resetScale2d", "toImage"]]}
            options = {"include_plotlyjs": not charts, "full_html": False, "validate": False}
            charts.append(plotly.io.to_html({"data": traces, "layout": layout}, config, **options))
    return _PAGE.format("\n".join(charts))


def _panel(curve: Curve, curves: Curves) -> int | None:
    if curve == Curve("solver", "lr", False):
        return 2
    if curve.is_loss and curve.source == "train":
        is_only = sum(x.is_loss and x.source == "train" for x in curves) == 1
        return None if is_only and Curve("solver", "loss", True) in curves else 0
    return 0 if curve.is_loss else 1

"""Curves of trainings as one HTML page: a Plotly figure with a panel for each kind of value."""

import math
import re
from collections.abc import Mapping, Sequence
from html import escape
from itertools import cycle
from pathlib import PurePath
from typing import Any

from ...formats.training_log import Curve, TrainingLog
from .charts import fill_page

Json = dict[str, Any]

_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555")
_DASHES = ("solid", "6px,3px", "2px,3px", "10px,3px,2px,3px", "14px,5px")
_SYMBOLS = ("circle", "square", "diamond", "triangle-up", "x", "star", "triangle-down")
_LOSS, _OUTPUTS, _RATE = "Loss", "Accuracy and other outputs", "Learning rate"
_HEIGHTS = {_LOSS: 300, _OUTPUTS: 230, _RATE: 130}  # in pixels, from the top down
_GAP, _MARGIN = 44, 50
_MAX_NAME = 24


def log_report(logs: Mapping[str, TrainingLog]) -> str:
    """Return the page for the logs, which go by their paths.

    Each log has a colour, and each output has a line style, so the legend needs one entry for each.
    If there is only one log, the outputs have the colours too.
    """
    names = dict(zip(logs, short_names(list(logs)), strict=True))
    panels = _panels(list(logs.values()))
    layout, traces = _layout(panels), list[Json]()
    colours = dict(zip(logs, cycle(_COLOURS))) if len(logs) > 1 else {}
    for path, colour in colours.items():
        line = {"mode": "lines", "line": {"color": colour, "width": 5}}
        traces.append(_legend_entry("Runs", names[path], f"run {path}") | line)

    own_colours = cycle(_COLOURS)
    for number, (panel, curves) in enumerate(panels.items(), 1):
        for place, curve in enumerate(curves):
            label, key = f"{curve.source} {curve.name}", f"{panel} {curve.source} {curve.name}"
            label = {"solver loss": "train loss, total", "solver lr": "lr"}.get(label, label)
            neutral = "#555555" if colours else next(own_colours)
            traces.append(_legend_entry(panel, label, key) | _style(curve, place, neutral))
            for path, log in logs.items():
                if points := sorted(log.curves.get(curve, {}).items()):
                    name = f"{names[path]}: {label}" if colours else label
                    trace = _trace(name, points, number, [f"run {path}", key])
                    colour = colours.get(path, neutral)
                    traces.append(_style(curve, place, colour) | trace)

    runs = []
    for path, log in logs.items():
        note = ""
        if log.diverged_at is not None:
            note = f"diverged at iteration {log.diverged_at}"
            mark = _divergence(log.diverged_at, colours.get(path, "#b00020"), len(layout["shapes"]))
            layout["shapes"].append(mark | {"name": f"run {path}"})
        runs.append({"name": names[path], "path": path, "note": note})
    return fill_page(__file__, {"traces": traces, "layout": layout, "runs": runs}, "report")


def short_names(paths: Sequence[str]) -> list[str]:
    """Return what tells the paths apart: "a" and "b" for runs/a/train.log and runs/b/train.log."""
    if len(paths) == 1:
        return [PurePath(paths[0]).name]
    folders = [PurePath(path).parts for path in paths]
    if len({PurePath(path).suffix for path in paths}) == 1:
        folders = [(*PurePath(path).parts[:-1], PurePath(path).stem) for path in paths]
    names = ["/".join(parts) for parts in _without_shared_ends(folders)]
    if max(map(len, names)) > _MAX_NAME:  # such as glog's caffe.HOST.USER.log.INFO.TIME.PROCESS
        words = [re.findall(r"\d+\.\d{1,3}(?!\d)|[^\W_]+|.", name) for name in names]
        names = ["".join(parts) for parts in _without_shared_ends(words)]
    return names if len(set(names)) == len(paths) else list(paths)


def _without_shared_ends(sequences: Sequence[Sequence[str]]) -> list[Sequence[str]]:
    """Cut what all begin with and what all end with, but leave at least one item of each."""
    rests = list(sequences)
    for end, rest_of in ((0, slice(1, None)), (-1, slice(-1))):
        while min(map(len, rests)) > 1 and len({rest[end] for rest in rests}) == 1:
            rests = [rest[rest_of] for rest in rests]
    return rests


def _panels(logs: Sequence[TrainingLog]) -> dict[str, dict[Curve, list[float]]]:
    """Return each panel's curves, with the values of all logs. Empty panels are left out."""
    panels: dict[str, dict[Curve, list[float]]] = {panel: {} for panel in _HEIGHTS}
    # A net's only loss says the same as the total, which is also averaged.
    shows_parts = any(
        sum(x.is_loss and x.source == "train" for x in log.curves) > 1
        or Curve("solver", "loss", True) not in log.curves
        for log in logs
    )
    found = [pair for log in logs for pair in log.curves.items()]
    for curve, values in sorted(found, key=lambda x: x[0].source != "solver"):
        if curve.is_loss and curve.source == "train" and not shows_parts:
            continue
        panel = _LOSS if curve.is_loss else _RATE if curve.source == "solver" else _OUTPUTS
        panels[panel].setdefault(curve, []).extend(values.values())
    return {panel: curves for panel, curves in panels.items() if curves}


def _layout(panels: Mapping[str, Mapping[Curve, Sequence[float]]]) -> Json:
    height = sum(_HEIGHTS[panel] + _GAP for panel in panels) - _GAP
    layout: Json = {
        "height": height + 2 * _MARGIN,
        "margin": {"t": _MARGIN, "b": _MARGIN, "l": 60, "r": 10},
        "xaxis": {"title": {"text": "iteration"}, "anchor": f"y{len(panels)}", "zeroline": False},
        "legend": {"groupclick": "toggleitem", "itemwidth": 46, "itemdoubleclick": False},
        "showlegend": True,
        "annotations": [],
        "shapes": [],
    }
    top = height
    for number, (panel, curves) in enumerate(panels.items(), 1):
        values = [y for curve in curves.values() for y in curve if math.isfinite(y)]
        # A loss that is nearly 0 may be rounded to 0, or averaged to just below it.
        is_log = panel != _OUTPUTS and min(values, default=0) > -1e-5 and max(values, default=0) > 0
        layout[f"yaxis{number}"] = {
            "domain": [(top - _HEIGHTS[panel]) / height, top / height],
            "type": "log" if is_log else "linear",
            "zeroline": False,
            "automargin": True,
        }
        corner = {"xref": "paper", "yref": "paper", "x": 0, "y": top / height, "yanchor": "bottom"}
        title = {"text": panel, "showarrow": False, "font": {"size": 15}}
        layout["annotations"].append(corner | title)
        top -= _HEIGHTS[panel] + _GAP
    return layout


def _style(curve: Curve, place: int, colour: str) -> Json:
    """Tests, which are few, get markers. Dashes and markers repeat together only after 35."""
    return {
        "mode": "lines+markers" if curve.source.startswith("test") else "lines",
        "line": {"color": colour, "width": 1.4, "dash": _DASHES[place % len(_DASHES)]},
        "marker": {"size": 6, "symbol": _SYMBOLS[place % len(_SYMBOLS)]},
    }


def _trace(name: str, points: Sequence[tuple[int, float]], panel: int, keys: list[str]) -> Json:
    """The page's script hides it while a legend entry with one of its `keys` is switched off."""
    values = [y if math.isfinite(y) else None for _, y in points]
    trace: Json = {"x": [x for x, _ in points], "y": values, "yaxis": f"y{panel}", "meta": keys}
    if len(values) - values.count(None) == 1:
        trace["mode"] = "markers"
    return trace | {"name": _inert(name), "showlegend": False, "hoverlabel": {"namelength": -1}}


def _legend_entry(group: str, name: str, key: str) -> Json:
    entry = {"x": [None], "y": [None], "name": _inert(name), "meta": [key]}
    return entry | {"legendgroup": group, "legendgrouptitle": {"text": group}}


def _divergence(iteration: int, colour: str, earlier: int) -> Json:
    """Return a line across all panels. Its label goes below those of the `earlier` lines."""
    label = {"text": "<br>" * earlier + " diverged ", "textposition": "end", "textangle": 0}
    return {
        "type": "line",
        "x0": iteration,
        "x1": iteration,
        "yref": "paper",
        "y0": 0,
        "y1": 1,
        "line": {"color": colour, "width": 2, "dash": "dot"},
        "label": label | {"xanchor": "left", "yanchor": "top", "font": {"color": colour}},
    }


def _inert(text: str) -> str:
    """Escape a name, because Plotly reads tags in any text that it draws."""
    return escape(text, quote=False)

"""`caffe predict` with the model of a search."""

import json
import logging
from collections.abc import Sequence
from typing import Any

from ...formats.series.options import ReadOptions
from ...formats.series.series import read_series
from ...formats.series.series_file import SeriesFile
from ...search.data.series import Floats
from ...search.model import load_model
from ...search.reading import series_of, training_of
from .predict_flags import PredictFlags, show

log = logging.getLogger(__name__)


def predict(flags: PredictFlags, paths: Sequence[str]) -> None:
    model = load_model(flags.model)
    model.gpu, layout, source = flags.gpu, model.design.layout, model.source
    training = training_of(layout, source)
    options = ReadOptions(
        flags.table_options(), flags.text_options(), model.task, training, needs_labels=False
    )
    # The scripts around a model of version 0.1.0 expect nothing but its labels.
    shows_ids = flags.ids if flags.ids is not None else flags.json or source.table is not None
    for path in paths:
        file = read_series(path, options)
        if file.notes:
            log.info("%s: %s", path, ". ".join(file.notes))
        series = series_of(file, path, flags.channels_first, source)
        for number, row in enumerate(model.predict(series.fitted_to(layout, path))):
            place = _place(file, number) if shows_ids else {}
            if flags.json:
                print(json.dumps(place | _result(row, model.labels)))
            else:
                _print_plain(place, _result(row, model.labels))


def _place(file: SeriesFile, number: int) -> dict[str, Any]:
    """Return the ids of a series, and for a window also the times at which it starts and ends."""
    place: dict[str, Any] = {}
    if file.ids:
        place["ids"] = {name: values[number] for name, values in file.ids}
    if file.times:
        for key, times in zip(("start", "end"), file.times, strict=True):
            time = times[number]
            place[key] = time if time == time else ""  # JSON has no NaN.
    return place


def _result(outputs: Floats, labels: Sequence[Any]) -> dict[str, Any]:
    values = [float(f"{value:.7g}") for value in outputs]
    if not labels:
        return {"values": values}
    chances = dict(zip(map(str, labels), values, strict=True))
    return {"label": labels[int(outputs.argmax())], "probabilities": chances}


def _print_plain(place: dict[str, Any], result: dict[str, Any]) -> None:
    times = [place[key] for key in ("start", "end") if key in place]
    answer = result["label"] if "label" in result else " ".join(map(str, result["values"]))
    show(*place.get("ids", {}).values(), *times, answer)

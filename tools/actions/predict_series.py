"""`caffe predict` with the model of a search."""

import json
from collections.abc import Sequence

from ...formats.series.series import read_series
from ...formats.series.series_table import TableHints
from ...search.data.series import as_series
from ...search.model import load_model
from .predict_flags import PredictFlags, show


def predict(flags: PredictFlags, paths: Sequence[str]) -> None:
    model = load_model(flags.model)
    model.gpu, layout, labels = flags.gpu, model.design.layout, model.labels
    for path in paths:
        file = read_series(path, TableHints(flags.label_column, "", model.columns, layout.steps))
        outputs = model.predict(as_series(file.series, path).fitted_to(layout, path))
        for row in outputs:
            values = [float(f"{value:.7g}") for value in row]
            if not labels:
                print(json.dumps({"values": values}) if flags.json else " ".join(map(str, values)))
            elif flags.json:
                chances = dict(zip(map(str, labels), values, strict=True))
                print(json.dumps({"label": labels[row.argmax()], "probabilities": chances}))
            else:
                show(labels[row.argmax()])

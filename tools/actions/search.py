"""`caffe search`: finds and trains a net for time series."""

import logging
import os
from dataclasses import dataclass
from math import sqrt
from pathlib import Path

import numpy as np

from ...errors import CupressoError
from ...export.reports.charts import import_plotly
from ...export.reports.search_report import Confusion, search_report
from ...formats.atomic import write_file
from ...formats.series.options import ReadOptions
from ...search.candidate.metrics import error_of_mean, higher_is_better, metric_names, scores
from ...search.candidate.ownership import (
    MODEL_FILES,
    TRAINING_FILES,
    earlier_facts,
    refuse_foreign_files,
)
from ...search.candidate.storage import make_folder, write_model
from ...search.data.targets import LabelEncoder, as_task
from ...search.models import FAMILIES
from ...search.tuner import neighbours
from ...search.tuner.results import (
    refuse_foreign_report,
    refuse_foreign_results,
    write_report,
    write_results,
)
from ...search.tuning import DEFAULT_BUDGET, DEFAULT_ENSEMBLE, Tuned, digest_of, tune
from ..flags import flag, parse_flags, refuse_overwriting
from ..series_flags import SeriesFlags
from .search_inputs import Inputs

log = logging.getLogger(__name__)

_USAGE = """
caffe search --train FILE [--test FILE] --output DIR
caffe search --results FILE --output DIR

Finds and trains a net for time series. Files are .ts, .tsv, CSV, .xlsx or .npz.
"""


@dataclass(frozen=True)
class _Flags(SeriesFlags):
    train: str = flag("", "The labelled series to learn from.")
    test: str = flag("", "Series to score the final model on. They play no part in its choice.")
    validation: str = flag(
        "", "Series to compare the candidates on, in place of a part of --train."
    )
    output: str = flag("", "The folder for the model and the report. A search there is resumed.")
    budget: int | None = flag(
        None, f"Seconds for it all; {DEFAULT_BUDGET} unless --trials is given."
    )
    trials: int | None = flag(None, "How many candidates. With no --budget, a run repeats exactly.")
    seed: int = flag(0, "Seeds the split, the candidates and their training; 0 by default.")
    sampler: str = flag("tpe", "tpe, which also prunes, or random.")
    ensemble: int = flag(DEFAULT_ENSEMBLE, "The most members of the final model. 0 only searches.")
    families: str = flag(",".join(FAMILIES), "The kinds of model to try.")
    task: str = flag("", "classification or regression, if the labels leave a doubt.")
    window: int | None = flag(None, "Cut a continuous recording into series of this many steps.")
    group: str = flag("", "A column, such as the subject, whose series are held out together.")
    balanced: bool = flag(False, "Weigh each class alike, however few series it has.")
    storage: str = flag("", "A file or a database's URL for Optuna; DIR/study.log by default.")
    gpu: int | None = flag(None, "The number of a GPU to train on.")
    results: str = flag("", "Only draw this results file, which may be mcfly's, as a report.")


def main(argv: list[str]) -> None:
    flags, external = parse_flags(_Flags, argv, _USAGE)
    if external:
        raise CupressoError(
            f'"{external[0]}" follows no flag. Write it as in --train={external[0]}'
        )
    if not flags.output or bool(flags.train) == bool(flags.results):
        raise CupressoError("Give --train, the labelled series, and --output, a folder.")
    import_plotly("search")  # Report a missing extra before the search starts.
    if flags.results:
        write_report(flags.results, report := make_folder(flags.output) / "report.html")
        log.info("Wrote %s", report)
    else:
        _search(flags)


def _search(flags: _Flags) -> None:
    table = flags.table_options(flags.window, flags.group)
    task = as_task(flags.task.lower()) if flags.task else None
    inputs = Inputs(
        flags.train, ReadOptions(table, flags.text_options(), task), flags.channels_first
    )
    train, file, encoder = inputs.train.examples, inputs.train.file, inputs.encoder
    # These are read now, so that a mistake in them does not waste a search.
    held = inputs.read(flags.validation) if flags.validation else None
    test = inputs.read(flags.test).examples if flags.test else None
    folder, weights = make_folder(flags.output), None
    if flags.balanced and not encoder.labels:
        raise CupressoError("--balanced has no meaning in regression.")
    if flags.balanced:
        counts = np.bincount(train.targets.astype(int), minlength=encoder.outputs).clip(1)
        weights = dict(zip(encoder.labels, len(train) / encoder.outputs / counts, strict=True))
    storage, digest = flags.storage or str(folder / "study.log"), digest_of(train)
    if flags.ensemble:
        _refuse_to_lose_files(flags, storage, digest)
    tuned = tune(
        train.series,
        file.labels,
        budget=flags.budget,
        trials=flags.trials,
        sampler=flags.sampler,
        storage=storage,
        seed=flags.seed,
        ensemble=flags.ensemble,
        task=encoder.task,
        model_types=[name.strip() for name in flags.families.split(",")],
        class_weight=weights,
        gpu=flags.gpu,
        groups=file.groups,
        validation_data=None if held is None else (held.examples.series, held.file.labels),
    )
    if tuned.model is None:
        return
    write_model(folder, tuned.model.saved, test or train, digest)
    write_results(folder / "results.json", tuned.results)
    (metric,) = metric_names(None, encoder.task)
    part, ours, theirs = "validation", tuned.best[metric], tuned.baseline[metric]
    confusion = _validation_confusion(tuned, encoder)
    if test:
        outputs = tuned.model.predict(test.series)
        part, ours = "test", scores(outputs, test.targets, [metric])[metric]
        theirs = neighbours.baseline(train, test, encoder, [metric])[metric]
        if encoder.labels:
            title = "The final model on the test set"
            confusion = Confusion.of(title, encoder.labels, test.targets, outputs.argmax(1))
    lines = [_line("1-NN", metric, theirs), _line(part, metric, ours)]
    mean = tuned.mean_baseline
    if mean is not None:
        mean = error_of_mean(train.targets, test.targets) if test else mean
        lines.insert(1, _line("mean", metric, mean))
    page = search_report(tuned.results, lines[::-1], confusion, inputs.notes)
    write_file(folder / "report.html", page.encode())
    log.info("The model and report.html are in %s", folder)
    if theirs > ours if higher_is_better(metric) else theirs < ours:
        log.warning("1-NN beats the model. Try a larger --budget, or more data.")
    if mean is not None and mean <= ours:
        log.warning("The model is no better than always predicting the mean of the training data.")
    print(*lines, sep="\n")


def _refuse_to_lose_files(flags: _Flags, storage: str, digest: str) -> None:
    """Refuse to replace anything but the output of an earlier search of the same data."""
    folder = Path(flags.output)
    for name in (*MODEL_FILES, *TRAINING_FILES, "results.json", "report.html"):
        refuse_overwriting(str(folder / name), [flags.train, flags.validation, flags.test, storage])
    refuse_foreign_files(folder, MODEL_FILES + TRAINING_FILES)
    refuse_foreign_results(folder / "results.json")
    refuse_foreign_report(folder / "report.html")
    facts = earlier_facts(folder)
    if "searched" in facts:
        is_ours = facts["searched"] == digest
    else:  # The first release did not record the data, but its study refuses other data.
        is_ours = not facts or "://" in storage or os.path.exists(storage)
    if not is_ours:
        raise CupressoError(
            f"{folder} holds a model that is not from a search of {flags.train}. "
            "Move it away, or give another --output."
        )


def _validation_confusion(tuned: Tuned, encoder: LabelEncoder) -> Confusion | None:
    complete = [result for result in tuned.results if result["status"] == "complete"]
    best = min(complete, key=lambda result: result["score"])
    title = f"Candidate {best['number']}, the best, on the validation set"
    return (
        Confusion(title, list(map(str, encoder.labels)), best["confusion"])
        if encoder.labels
        else None
    )


def _line(who: str, metric: str, value: float) -> str:
    return (
        f"{who} accuracy = {value:.4f}"
        if higher_is_better(metric)
        else f"{who} RMSE = {sqrt(value):.6g}"
    )

"""A model's folder: Caffe's files, and a JSON file with what those cannot say."""

import json
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf import text_format
from google.protobuf.message import Message

from ...errors import CupressoError
from ...files import StrPath, read_file
from ...formats.atomic import atomic_path
from ...formats.models import hdf5
from ...formats.models.weights import read_weights, write_weights
from ...formats.series.options import TableOptions
from ...protos import caffe_pb2 as pb
from ...protos.limits import MAX_BYTES
from ...protos.prototxt import read_net
from ..data.dataset import Examples
from ..data.series import Layout, Source
from ..data.targets import UNKNOWN, LabelEncoder
from .design import Design, TrainingConfig, solver_for
from .ownership import (
    FACTS,
    MODEL_FILES,
    NET,
    TRAINING_FILES,
    WEIGHTS,
    checksum,
    earlier_facts,
    refuse_foreign_files,
)
from .weights import Weights

VERSION = 2
"""Version 2 adds how the data are read. A model that needs none of that is saved as version 1."""
_STEPS = 1000


@dataclass(frozen=True)
class Saved:
    design: Design
    weights: Weights
    config: TrainingConfig
    metrics: Sequence[str]
    source: Source = field(default_factory=Source)


def write_model(
    path: StrPath, saved: Saved, examples: Examples | None = None, searched: str | None = None
) -> None:
    """Save a model. An earlier one in the folder stays intact until all new files are written.

    `examples` are for `caffe test` and `caffe train`. `searched` is a digest of a search's data.
    """
    folder, design = make_folder(path), saved.design
    names = MODEL_FILES + TRAINING_FILES if examples else MODEL_FILES
    refuse_foreign_files(folder, names)
    facts = {
        "version": _version_of(saved),
        **asdict(design.coding),
        "layout": asdict(design.layout),
    }
    facts |= {"spreads": design.spreads, "recipe": asdict(saved.config), "metrics": saved.metrics}
    facts |= {**asdict(saved.source), "searched": searched}
    types = {layer.name: layer.type for layer in design.layers}
    layers = [
        replace(x, spec=pb.LayerParameter(name=x.name, type=types[x.name])) for x in saved.weights
    ]
    with ExitStack() as files:
        new = {name: files.enter_context(atomic_path(folder / name)) for name in names}
        write_weights(new[WEIGHTS], "", layers, hdf5=False)
        new[NET].write_bytes(_text(design.predicting_net(1)))
        if examples:
            _write_training_files(new, saved, examples)
        checksums = {name: checksum(new[name]) for name in names if name != FACTS}
        facts["checksums"] = earlier_facts(folder).get("checksums", {}) | checksums
        new[FACTS].write_text(json.dumps(facts, indent=2, ensure_ascii=False), "utf-8")


def _write_training_files(paths: Mapping[str, Path], saved: Saved, examples: Examples) -> None:
    """Write a net that reads `examples`, and a solver that trains it from scratch."""
    net_name, solver_name, list_name, data_name = TRAINING_FILES
    if saved.design.coding.labels:  # Caffe's losses take no label that is not a class.
        examples = examples[np.flatnonzero(examples.targets != UNKNOWN)]
    design, series = saved.design, examples.series
    arrays = {"data": series.values.transpose(0, 2, 1), "mask": series.mask[:, None]}
    with hdf5.writing(paths[data_name]) as file:
        for name, array in [*((x, arrays[x]) for x in design.inputs), ("label", examples.targets)]:
            file.create_dataset(name, data=array.astype("<f4"))
    paths[list_name].write_bytes(f"{data_name}\n".encode())

    def source(phase: "pb.Phase.ValueType", batch: int) -> pb.LayerParameter:
        settings = pb.HDF5DataParameter(source=list_name, batch_size=batch, paths_from_file=True)
        settings.shuffle = phase == pb.TRAIN
        tops, rule = [*design.inputs, "label"], [pb.NetStateRule(phase=phase)]
        return pb.LayerParameter(
            name="input", type="HDF5Data", top=tops, include=rule, hdf5_data_param=settings
        )

    net = design.training_net(source(pb.TEST, 1), saved.config)
    net.layer.insert(0, source(pb.TRAIN, saved.config.batch_size))
    if design.coding.labels:
        net.layer.add(
            name="accuracy", type="Accuracy", bottom=["output", "label"], top=["accuracy"]
        )
    paths[net_name].write_bytes(_text(net))
    solver = solver_for(
        saved.config, net=net_name, paths_from_file=True, max_iter=_STEPS, display=100
    )
    paths[solver_name].write_bytes(_text(solver))


def read_model(path: StrPath) -> Saved:
    folder = Path(path)
    if not (folder / FACTS).is_file():
        raise CupressoError(f"{path}: expected the folder of a saved model, with {FACTS} in it.")
    try:
        facts = json.loads(read_file(folder / FACTS, MAX_BYTES))
        if facts["version"] > VERSION:
            raise CupressoError(f"{path}: a later version of Cupresso wrote this model. Upgrade.")
        encoder, layout = (
            LabelEncoder(facts["outputs"], tuple(facts["labels"])),
            Layout(**facts["layout"]),
        )
        config = TrainingConfig(
            **facts["recipe"] | {"class_weights": tuple(facts["recipe"]["class_weights"])}
        )
        spreads, metrics, source = tuple(facts["spreads"]), tuple(facts["metrics"]), _source(facts)
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise CupressoError(f"{folder / FACTS}: the file is damaged ({error!r}).") from error
    layers = [layer for layer in read_net(folder / NET).message.layer if layer.type != "Input"]
    weights = Weights(read_weights(folder / WEIGHTS))
    return Saved(Design(layers, layout, encoder, spreads), weights, config, metrics, source)


def _version_of(saved: Saved) -> int:
    """Return the oldest version whose readers would take this model's data in the right way."""
    return 1 if saved.source == Source() else VERSION


def _source(facts: Mapping[str, Any]) -> Source:
    table = None
    if stored := facts.get("table"):
        lists = {key: tuple(map(str, stored[key])) for key in ("channels", "ignore")}
        table = TableOptions(**stored | lists)
        names = table.label_column, table.id_column, table.time_column, table.group
        if not all(isinstance(x, str) for x in names) or (table.period or 0) < 0:
            raise ValueError("the table's options are of the wrong type")
    return Source(tuple(map(str, facts["columns"])), bool(facts.get("channels_first")), table)


def make_folder(path: StrPath) -> Path:
    try:
        Path(path).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise CupressoError(f"{path}: cannot make this folder: {error.strerror}.") from error
    return Path(path)


def _text(message: Message) -> bytes:
    return text_format.MessageToBytes(message, use_short_repeated_primitives=True)

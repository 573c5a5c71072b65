"""Times a model's predictions beside ONNX Runtime's and OpenVINO's, and checks that they agree.

The parts `inference` and `varied_inference` share this.
"""

from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
from agreement import Outputs, differences, relative_error, rounding_check
from deploy_models import export
from driver import Driver
from processes import Contender, ContenderError
from results import Row, Rows, figure, ratio_table, shape

from cupresso.protos.prototxt import read_net

BATCHES = 1, 32
_BREVITY = 4  # A prediction is short beside a training step, and so is its round.
_PEERS = "onnxruntime", "openvino"
_WRONG = 0.5  # From this relative error, a result is no yardstick for our error or our speed.


class Predictions:
    """The contenders for a folder that deploy_models.py has written."""

    def __init__(self, folder: Path, driver: Driver) -> None:
        self._folder, self._driver = folder, driver
        self._net = read_net(folder / "deploy.prototxt").message
        self.detections = [x.top[0] for x in self._net.layer if x.type == "DetectionOutput"]
        self._variants: dict[str, list[Contender]] = {}
        self._row: Row = {"input": np.load(folder / "input.npy", "r").shape, "checks": []}

    def start(self, name: str, function: str, process: str, **arguments: object) -> None:
        """Add a variant of the contender `name`. Each engine has one process for all models."""
        contender = self._driver.start(function, shared=process, folder=self._folder, **arguments)
        self._variants.setdefault(name, []).append(contender)

    def start_ours(self, bf16: bool = False) -> None:
        name = "cupresso_bf16" if bf16 else "cupresso"
        self.start(name, "predictors:through_dnn", name, engine="cupresso", bf16=bf16)

    def try_peer(self, name: str, refusal: str, start: Callable[[], None]) -> None:
        """Start a peer and check its outputs. An error that says `refusal` only leaves it out."""
        try:
            start()
        except ContenderError as error:
            if refusal not in str(error):  # Anything else is our mistake.
                raise
            reason = " ".join(str(error).partition(refusal)[2].split())
            self._row.setdefault("refusals", {})[name] = reason
            print(f"{name} cannot run {self._folder.name}: {reason}")
        else:
            self._compare(name)

    def measure(self) -> Row:
        """After `start_ours`, start the peers, and time all that have started."""
        export(self._folder)
        # The twin is a session that is told only its threads.
        for engine in ("onnxruntime", "twin"):
            options = {"engine": engine, "knows_sizes": engine != "twin"}
            self.start("onnxruntime", "predictors:through_onnx_runtime", engine, **options)
            self._compare(engine)
        openvino = partial(self.start, function="predictors:through_openvino", process="openvino")
        self.try_peer("openvino", "Exception from src/", partial(openvino, "openvino"))
        if self._driver.settings.bf16 and "openvino" in self._variants:
            self.start_ours(bf16=True)
            openvino("openvino_bf16", bf16=True)
            errors = {engine: self.bf16_error(engine) for engine in ("cupresso", "openvino")}
            self._row["errors"] = errors
            theirs = errors["openvino"] if errors["openvino"] < _WRONG else 0
            self._row["checks"].append(rounding_check("the outputs", errors["cupresso"], theirs))
        sessions = self._variants["onnxruntime"]
        self._variants["onnxruntime"] = self._driver.fastest(sessions, _BREVITY)
        times = self._driver.milliseconds_of_the_best(self._variants, _BREVITY)
        return self._row | {"milliseconds": times}

    def bf16_error(self, engine: str) -> float:
        """Return how far bf16 has moved the outputs. Of detections, the best scores count."""
        exact, rounded = (dict(self.outputs(each)) for each in (engine, f"{engine}_bf16"))
        for name in self.detections:
            scores = [-np.sort(-each[name][..., 2], None) for each in (exact, rounded)]
            count = max(np.count_nonzero(scores[0] > 0) // 2, 1)
            exact[name], rounded[name] = (np.pad(each, (0, count))[:count] for each in scores)
        return relative_error(exact.values(), map(rounded.get, exact))

    def outputs(self, engine: str) -> Outputs:
        """Return them by their blobs' names. OpenCV's interface names an output after its layer."""
        is_dnn = engine.startswith(("cupresso", "opencv"))
        tops = {layer.name: layer.top[0] for layer in self._net.layer if layer.top and is_dnn}
        with np.load(self._folder / f"{engine}.npz") as arrays:
            return {tops.get(name, name): arrays[name] for name in arrays}

    def _compare(self, peer: str) -> None:
        ours, theirs = map(self.outputs, ("cupresso", peer))
        if found := list(differences(ours, theirs, self.detections)):
            raise ContenderError(f"{peer} computes something else. {' '.join(found)}")


def peer_cells(row: Row) -> Row:
    times = row["milliseconds"]
    return {
        "ONNX Runtime's": figure(times["onnxruntime"]),
        "OpenVINO's": figure(times.get("openvino")) or "cannot run",
        "Speed ratio to the faster": min(filter(None, map(times.get, _PEERS))) / times["cupresso"],
    }


def tables_by_batch(rows: Rows, own_cells: Callable[[Row], Row]) -> list[str]:
    """Return a table for each batch size, and then another for each in bf16."""
    in_bf16 = [row for row in rows.values() if "errors" in row]
    kinds = ("Model", rows.values(), own_cells), ("Model, in bf16", in_bf16, _bf16_cells)
    tables = []
    for (label, chosen, cells), batch in product(kinds, BATCHES):
        lines = [
            {label: row["title"], "Input": shape(row["input"]), **cells(row)}
            for row in chosen
            if row["input"][0] == batch
        ]
        if lines:
            tables.append(ratio_table(lines))
    return tables


def _bf16_cells(row: Row) -> Row:
    times, is_wrong = row["milliseconds"], not row["errors"]["openvino"] < _WRONG
    return {
        "ms": figure(times["cupresso_bf16"]),
        "OpenVINO's": figure(times["openvino_bf16"]),
        "Speed ratio": "" if is_wrong else times["openvino_bf16"] / times["cupresso_bf16"],
        "To our float32": times["cupresso"] / times["cupresso_bf16"],
        "Outputs' error": f"{row['errors']['cupresso']:.2%}",
        "OpenVINO's error": f"{row['errors']['openvino']:.2%}",
    }

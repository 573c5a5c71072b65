"""Writes the displays and tests of the log as events for TensorBoard."""

import os
import time
from collections.abc import Sequence
from typing import Any

from ...errors import CupressoError
from ...extras import import_optional
from ..execution.executor import Output

# Each element is a chart. A larger output is a blob that no layer reads, and not a score.
_MAX_ELEMENTS = 100


class TensorBoard:
    """A new event file in `folder`. TensorBoard hides the older events from iteration `start` on.

    Events are written at once, and not by tensorboardX's thread. So a run that is killed loses
    none, and a full disk gives an error, where a dead thread would block the training.
    """

    def __init__(self, folder: str, start: int) -> None:
        writers = import_optional("tensorboardX.event_file_writer", "tensorboard", "--tensorboard")
        self._event = writers.event_pb2.Event
        try:
            os.makedirs(folder, exist_ok=True)
            # tensorboardX would take a relative path such as "s3:a" for an address. TensorBoard
            # reads files in the order of their names, which have the time only in seconds.
            prefix = os.path.join(os.path.abspath(folder), "events")
            self._writer = writers.EventsWriter(prefix, f".{time.time_ns()}")
        except OSError as error:
            raise CupressoError(
                f"{folder}: cannot be used as a folder for TensorBoard: {error.strerror}."
            ) from error
        self._add(start, session_log={"status": "START"})

    def write(self, phase: str, iteration: int, outputs: Sequence[Output], **facts: float) -> None:
        if phase == "train":
            scalars = {f"solver/{name}": value for name, value in facts.items()}
        else:
            scalars, phase = {}, f"test{facts['net'] or ''}"
        for output in outputs:
            tag, values = f"{phase}/{output.name}", output.values.tolist()
            if len(values) == 1:
                scalars[tag] = values[0]
            elif len(values) <= _MAX_ELEMENTS:
                scalars |= {f"{tag}/{index}": value for index, value in enumerate(values)}
        entries = [{"tag": tag, "simple_value": value} for tag, value in scalars.items()]
        self._add(iteration, summary={"value": entries})

    def close(self) -> None:
        self._writer.close()

    def _add(self, iteration: int, **content: Any) -> None:
        self._writer.write_event(self._event(wall_time=time.time(), step=iteration, **content))
        self._writer.flush()

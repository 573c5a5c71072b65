"""A snapshot is a pair of files, weights and solver state. This names, writes and finds them."""

import logging
import os
import tempfile
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ..errors import CupressoError
from ..formats.blobs import StoredBlob
from ..formats.states import StoredState, read_state, write_state
from ..formats.weights import StoredLayer, check_hdf5_names, read_weights, write_weights
from ..protos import caffe_pb2 as pb
from ..protos.prototxt import Parsed

log = logging.getLogger(__name__)

RESUME_VERSION = 1
_ASIDE = "previous"


@dataclass(frozen=True)
class Snapshot:
    state: StoredState
    layers: Sequence[StoredLayer]


class SnapshotWriter:
    def __init__(self, solver: Parsed[pb.SolverParameter], path: str | None) -> None:
        """`path` is the solver's file, which names the snapshots if snapshot_prefix does not."""
        spec, stem = solver.message, Path(path or "solver").stem
        self._place = solver.place.child("snapshot_prefix")
        self._hdf5 = spec.snapshot_format == spec.HDF5
        self._written: set[str] = set()
        self._prefix = spec.snapshot_prefix
        if not spec.HasField("snapshot_prefix"):
            self._prefix = os.path.join(os.path.dirname(path or ""), stem)
        elif os.path.isdir(self._prefix) or self._prefix.endswith("/"):
            self._prefix = os.path.join(self._prefix, stem)

    def try_out(self, layer_names: Sequence[str], iteration: int) -> None:
        """Finds now what would otherwise fail after hours of training."""
        if self._hdf5:
            check_hdf5_names(layer_names)
        state_path = Path(self._paths(iteration)[1])
        try:
            state_path.parent.mkdir(parents=True, exist_ok=True)
            tempfile.NamedTemporaryFile(prefix=state_path.name, dir=state_path.parent).close()
        except OSError as error:
            raise CupressoError(
                f'{self._place}: cannot write snapshots to "{state_path.parent}": '
                f"{error.strerror}. Change snapshot_prefix."
            ) from error

    def write(self, net_name: str, snapshot: Snapshot) -> str:
        """Returns the path of the state."""
        weights_path, state_path = self._paths(snapshot.state.iteration)
        state = replace(snapshot.state, learned_net=weights_path)
        assert state.resume is not None
        state.resume.version = RESUME_VERSION
        state.resume.weights_crc = _weights_checksum(snapshot.layers)
        state.resume.state_crc = _state_checksum(state)
        Path(state_path).parent.mkdir(parents=True, exist_ok=True)
        if state_path not in self._written:
            self._move_aside(Path(state_path), Path(weights_path))
        kind = "HDF5" if self._hdf5 else "binary proto"
        # The state comes last, so one that exists has its weights.
        log.info("Snapshotting to %s file %s", kind, weights_path)
        write_weights(weights_path, net_name, snapshot.layers, self._hdf5)
        log.info("Snapshotting solver state to %s file %s", kind, state_path)
        write_state(state_path, state, self._hdf5)
        self._written.add(state_path)
        return state_path

    def would_write(self, iteration: int, state_path: str) -> bool:
        return Path(self._paths(iteration)[1]).resolve() == Path(state_path).resolve()

    def _paths(self, iteration: int) -> tuple[str, str]:
        stem, suffix = f"{self._prefix}_iter_{iteration}", ".h5" * self._hdf5
        return f"{stem}.caffemodel{suffix}", f"{stem}.solverstate{suffix}"

    def _move_aside(self, *paths: Path) -> None:
        """The pair keeps its names in a folder of its own, where it can still be resumed."""
        for path in filter(Path.exists, paths):
            aside = path.parent / _ASIDE / path.name
            aside.parent.mkdir(exist_ok=True)
            path.replace(aside)
            log.warning("Moved %s, of another run, to %s", path, aside)


def read_snapshot(path: str) -> tuple[Snapshot, str]:
    """Also returns where the weights were found."""
    state = read_state(path)
    if state.resume is not None and state.resume.version > RESUME_VERSION:
        raise CupressoError(f"{path}: a later version of Cupresso wrote this state. Upgrade.")
    if state.resume is not None and state.resume.state_crc != _state_checksum(state):
        raise CupressoError(f"{path}: this state is damaged. Resume from an earlier snapshot.")
    if not state.learned_net:
        raise CupressoError(f"{path}: this state names no weights, so it cannot be resumed.")

    # Beside the state first: if the pair was moved, another run may now own the recorded path.
    beside = os.path.join(os.path.dirname(path), os.path.basename(state.learned_net))
    renamed = ".caffemodel".join(path.rsplit(".solverstate", 1))
    candidates = dict.fromkeys(p for p in (beside, state.learned_net, renamed) if p != path)
    found = list(filter(os.path.exists, candidates))
    if not found:
        raise CupressoError(
            f"{path}: its weights, {state.learned_net}, are missing. Put them beside the state."
        )
    for weights_path in found:
        layers = read_weights(weights_path)
        if state.resume is None or state.resume.weights_crc == _weights_checksum(layers):
            return Snapshot(state, layers), weights_path
    raise CupressoError(
        f"{found[0]}: these weights are damaged, or are not those saved with {path}. Resume from "
        "an earlier snapshot, or start from weights that you have changed with --weights."
    )


def _checksum(blobs: Iterable[StoredBlob], checksum: int = 0) -> int:
    for blob in blobs:
        checksum = zlib.crc32(np.ascontiguousarray(blob.data, "<f4").data, checksum)
    return checksum


def _state_checksum(state: StoredState) -> int:
    """Of all but the path of the weights, which users edit when they move files."""
    counters = pb.SolverState(iter=state.iteration, current_step=state.current_step)
    counters.resume.CopyFrom(state.resume or pb.ResumeState())
    counters.resume.ClearField("state_crc")
    return _checksum(state.history, zlib.crc32(counters.SerializeToString(deterministic=True)))


def _weights_checksum(layers: Sequence[StoredLayer]) -> int:
    """The same for both formats, although HDF5 sorts the layers and holds a shared blob once."""
    return sum({_checksum([blob]) for layer in layers for blob in layer.blobs.values()}) % 2**32

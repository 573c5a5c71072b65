"""A snapshot is a pair of files, weights and solver state. This names, writes and finds them."""

import contextlib
import logging
import os
import re
import tempfile
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ..errors import CupressoError
from ..formats.blobs import StoredBlob
from ..formats.states import StoredState, read_state, write_state
from ..formats.weights import StoredLayer, check_hdf5_names, read_weights, write_weights
from ..protos import caffe_pb2 as pb
from ..protos.prototxt import Parsed

log = logging.getLogger(__name__)

RESUME_VERSION = 1
_ASIDE = "previous"
_PENDING = ".new"


class LaterVersion(CupressoError):
    """A snapshot that is whole, and that this version cannot read."""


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
        state_path = Path(self._paths(f"iter_{iteration}")[1])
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
        weights_path, state_path = self._paths(f"iter_{snapshot.state.iteration}")
        self._make_room(weights_path, state_path)
        kind = "HDF5" if self._hdf5 else "binary proto"
        # The state comes last, so one that exists has its weights.
        log.info("Snapshotting to %s file %s", kind, weights_path)
        write_weights(weights_path, net_name, snapshot.layers, self._hdf5)
        log.info("Snapshotting solver state to %s file %s", kind, state_path)
        write_state(state_path, _sealed(snapshot, weights_path), self._hdf5)
        self._written.add(state_path)
        return state_path

    def write_best(self, net_name: str, snapshot: Snapshot) -> None:
        """Replaces the best pair so that, whenever the process dies, its state has its weights.

        Two files cannot be replaced at once. The new weights wait under another name, where
        `read_snapshot` looks too, until the new state is in place.
        """
        weights_path, state_path = self._paths("best")
        self._settle_best()
        self._make_room(weights_path, state_path)
        write_weights(weights_path + _PENDING, net_name, snapshot.layers, self._hdf5)
        write_state(state_path, _sealed(snapshot, weights_path), self._hdf5)
        os.replace(weights_path + _PENDING, weights_path)
        self._written.add(state_path)
        log.info("Saved the best weights as %s", weights_path)

    def newest_state(self) -> str | None:
        """The sound one that was written last. An earlier run may have left later iterations."""
        folder, stem = os.path.split(self._prefix)
        name = re.compile(rf"{re.escape(stem)}_iter_(\d+)\.solverstate(\.h5)?")
        found = []
        for path in Path(folder).glob("*"):
            if match := name.fullmatch(path.name):
                found.append((path.lstat().st_mtime_ns, int(match[1]), str(path)))
        for *_, state_path in sorted(found, reverse=True):
            try:
                _refuse_diverged(*read_snapshot(state_path))
            except LaterVersion:
                raise
            except CupressoError as error:
                log.warning("Passing over a snapshot: %s", error)
            else:
                return state_path
        return None

    def read_best(self) -> pb.ResumeState | None:
        """Of the best pair that is on disk, unless that is missing or damaged."""
        self._settle_best()
        try:
            return read_snapshot(self._paths("best")[1])[0].state.resume
        except CupressoError:
            return None

    def own_best(self, is_own: bool) -> None:
        """Whether the best pair on disk is this run's, to be replaced and not moved aside."""
        (self._written.add if is_own else self._written.discard)(self._paths("best")[1])

    def would_write(self, iteration: int, state_path: str) -> bool:
        return Path(self._paths(f"iter_{iteration}")[1]).resolve() == Path(state_path).resolve()

    def _paths(self, tag: str) -> tuple[str, str]:
        stem, suffix = f"{self._prefix}_{tag}", ".h5" * self._hdf5
        return f"{stem}.caffemodel{suffix}", f"{stem}.solverstate{suffix}"

    def _settle_best(self) -> None:
        """Finishes a `write_best` that was cut short after it had written the state."""
        weights_path, state_path = self._paths("best")
        if os.path.exists(weights_path + _PENDING):
            with contextlib.suppress(CupressoError):
                if read_snapshot(state_path)[1].endswith(_PENDING):
                    os.replace(weights_path + _PENDING, weights_path)

    def _make_room(self, weights_path: str, state_path: str) -> None:
        if not (folder := Path(state_path).parent).is_dir() and self._written:
            log.warning("The folder %s has vanished, with its snapshots. It is made anew.", folder)
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            message = f'cannot write snapshots to "{folder}": {error.strerror}.'
            raise CupressoError(f"{self._place}: {message}") from error
        if state_path not in self._written:
            self._move_aside(Path(state_path), Path(weights_path))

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
        raise LaterVersion(f"{path}: a later version of Cupresso wrote this state. Upgrade.")
    if state.resume is not None and state.resume.state_crc != _state_checksum(state):
        raise CupressoError(f"{path}: this state is damaged. Resume from an earlier snapshot.")
    if not state.learned_net:
        raise CupressoError(f"{path}: this state names no weights, so it cannot be resumed.")

    # Beside the state first: if the pair was moved, another run may now own the recorded path.
    beside = os.path.join(os.path.dirname(path), os.path.basename(state.learned_net))
    renamed = ".caffemodel".join(path.rsplit(".solverstate", 1))
    places = (beside, state.learned_net, renamed, beside + _PENDING)
    candidates = dict.fromkeys(place for place in places if place != path)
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


def _refuse_diverged(snapshot: Snapshot, weights_path: str) -> None:
    for layer in snapshot.layers:
        if not all(blob.is_finite() for blob in layer.blobs.values()):
            message = f'the parameters of layer "{layer.name}" are NaN or infinite.'
            raise CupressoError(f"{weights_path}: {message}")


def _sealed(snapshot: Snapshot, weights_path: str) -> StoredState:
    """The state, naming its weights and holding the checksums of both."""
    state = replace(snapshot.state, learned_net=weights_path)
    assert state.resume is not None
    state.resume.version = RESUME_VERSION
    state.resume.weights_crc = _weights_checksum(snapshot.layers)
    state.resume.state_crc = _state_checksum(state)
    return state


def _checksum(blobs: Iterable[StoredBlob], checksum: int = 0) -> int:
    for blob in blobs:
        for chunk in blob.chunks():
            checksum = zlib.crc32(chunk.data, checksum)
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

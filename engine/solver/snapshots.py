"""A snapshot is a pair of files, weights and solver state. This names, writes and finds them."""

import contextlib
import os
import re
import shutil
import tempfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ...errors import CupressoError
from ...formats.atomic import copy_permissions
from ...formats.models.blobs import StoredBlob, check_proto_size, stored_size
from ...formats.models.states import StoredState, read_state, write_state
from ...formats.models.weights import StoredLayer, check_hdf5_names, read_weights, write_weights
from ...protos import caffe_pb2 as pb
from ...protos.prototxt import Parsed
from ..log import get_logger
from .snapshot_folder import file_identity, locked, move_aside

log = get_logger(__name__)

RESUME_VERSION = 1
_PENDING = ".new"


class LaterVersion(CupressoError):
    """A snapshot is intact, but a later version wrote it and this one cannot read it."""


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
        self._written: dict[str, tuple[int, int] | None] = {}  # the identities of our states
        self._prefix = spec.snapshot_prefix
        if not spec.HasField("snapshot_prefix"):
            self._prefix = os.path.join(os.path.dirname(path or ""), stem)
        elif os.path.isdir(self._prefix) or self._prefix.endswith("/"):
            self._prefix = os.path.join(self._prefix, stem)

    def check_writable(
        self, layers: Sequence[StoredLayer], history: Sequence[StoredBlob], iteration: int
    ) -> None:
        """Check now that snapshots can be written, rather than fail after hours of training."""
        weights_path, state_path = self._paths(f"iter_{iteration}")
        blobs = [
            blob
            for layer in layers
            for index, blob in layer.blobs.items()
            if not (self._hdf5 and index in layer.borrowed)
        ]
        if self._hdf5:
            check_hdf5_names([layer.name for layer in layers if layer.blobs])
        else:
            check_proto_size(weights_path, blobs)
            check_proto_size(state_path, history)
        folder = Path(state_path).parent
        try:
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.NamedTemporaryFile(prefix=Path(state_path).name, dir=folder).close()
            disk = shutil.disk_usage(folder)
        except OSError as error:
            raise self._refusal(folder, error.strerror) from error
        size, free = stored_size([*blobs, *history]), disk.total - disk.used
        # Some network file systems give all their sizes as 0.
        if disk.total and size > free:
            fact = f"one needs {size / 1e6:,.1f} MB, but only {free / 1e6:,.1f} MB are free"
            raise self._refusal(folder, fact)

    def write(self, net_name: str, snapshot: Snapshot) -> str:
        """Write a snapshot, and return the path of its state."""
        weights_path, state_path = self._paths(f"iter_{snapshot.state.iteration}")
        kind = "HDF5" if self._hdf5 else "binary proto"
        with self._locked_folder():
            self._make_room(weights_path, state_path)
            # The state comes last, so one that exists has its weights.
            log.info("Snapshotting to %s file %s", kind, weights_path)
            write_weights(weights_path, net_name, snapshot.layers, self._hdf5)
            log.info("Snapshotting solver state to %s file %s", kind, state_path)
            self._write_state(state_path, _with_checksums(snapshot, weights_path))
        return state_path

    def write_best(self, net_name: str, snapshot: Snapshot) -> None:
        """Replace the best snapshot so that its state has its weights whenever the process dies.

        Two files cannot be replaced at once. The new weights wait under another name, where
        `read_snapshot` looks too, until the new state is in place.
        """
        weights_path, state_path = self._paths("best")
        with self._locked_folder():
            self._finish_best()
            self._make_room(weights_path, state_path)
            write_weights(weights_path + _PENDING, net_name, snapshot.layers, self._hdf5)
            copy_permissions(weights_path, weights_path + _PENDING)
            self._write_state(state_path, _with_checksums(snapshot, weights_path))
            os.replace(weights_path + _PENDING, weights_path)
        log.info("Saved the best weights as %s", weights_path)

    def newest_state(self) -> str | None:
        """Return the newest intact state, by time. An earlier run may have higher iterations."""
        folder, stem = os.path.split(self._prefix)
        name = re.compile(rf"{re.escape(stem)}_iter_(\d+)\.solverstate(\.h5)?")
        found = []
        for path in Path(folder).glob("*"):
            if match := name.fullmatch(path.name):
                with contextlib.suppress(FileNotFoundError):  # Another run may just have moved it.
                    found.append((path.lstat().st_mtime_ns, int(match[1]), str(path)))
        for *_, state_path in sorted(found, reverse=True):
            try:
                _refuse_diverged(*read_snapshot(state_path))
            except LaterVersion:
                raise
            except CupressoError as error:
                log.warning("Skipping a damaged snapshot: %s", error)
            else:
                return state_path
        return None

    def read_best(self) -> pb.ResumeState | None:
        """Return the resume state of the best snapshot on disk, unless it is missing or damaged."""
        if not os.path.exists(state_path := self._paths("best")[1]):
            return None
        with self._locked_folder():
            self._finish_best()
            try:
                return read_snapshot(state_path)[0].state.resume
            except CupressoError:
                return None

    def own_best(self, is_own: bool) -> None:
        """Record whether the best snapshot on disk is this run's, and so may be replaced."""
        state_path = self._paths("best")[1]
        if is_own:
            self._written[state_path] = file_identity(state_path)
        else:
            self._written.pop(state_path, None)

    def would_write(self, iteration: int, state_path: str) -> bool:
        return Path(self._paths(f"iter_{iteration}")[1]).resolve() == Path(state_path).resolve()

    def _paths(self, tag: str) -> tuple[str, str]:
        stem, suffix = f"{self._prefix}_{tag}", ".h5" if self._hdf5 else ""
        return f"{stem}.caffemodel{suffix}", f"{stem}.solverstate{suffix}"

    def _finish_best(self) -> None:
        """Finish a `write_best` that was interrupted after it had written the state."""
        weights_path, state_path = self._paths("best")
        if os.path.exists(weights_path + _PENDING):
            with contextlib.suppress(CupressoError):
                if read_snapshot(state_path)[1].endswith(_PENDING):
                    os.replace(weights_path + _PENDING, weights_path)

    @contextlib.contextmanager
    def _locked_folder(self) -> Iterator[None]:
        if not (folder := Path(self._paths("best")[1]).parent).is_dir() and self._written:
            log.warning("The folder %s has vanished, with its snapshots. It is made anew.", folder)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with locked(folder):
                yield
        except OSError as error:
            raise self._refusal(folder, error.strerror) from error

    def _make_room(self, weights_path: str, state_path: str) -> None:
        # Another run may have replaced our pair since we wrote it.
        identity = file_identity(state_path)
        if identity is None or identity != self._written.get(state_path):
            move_aside(Path(state_path), Path(weights_path))

    def _write_state(self, path: str, state: StoredState) -> None:
        write_state(path, state, self._hdf5)
        self._written[path] = file_identity(path)

    def _refusal(self, folder: Path, reason: str | None) -> CupressoError:
        message = f'cannot write snapshots to "{folder}": {reason}. Change snapshot_prefix.'
        return CupressoError(f"{self._place}: {message}")


def read_snapshot(path: str) -> tuple[Snapshot, str]:
    """Return the snapshot, and the path at which its weights were found."""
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


def _with_checksums(snapshot: Snapshot, weights_path: str) -> StoredState:
    """Return the state with the path of its weights and the checksums of both."""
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
    """Checksum all of a state but the path of the weights, which users edit to move files."""
    counters = pb.SolverState(iter=state.iteration, current_step=state.current_step)
    counters.resume.CopyFrom(state.resume or pb.ResumeState())
    counters.resume.ClearField("state_crc")
    return _checksum(state.history, zlib.crc32(counters.SerializeToString(deterministic=True)))


def _weights_checksum(layers: Sequence[StoredLayer]) -> int:
    """Checksum the weights alike in both formats, though HDF5 sorts and deduplicates blobs."""
    return sum({_checksum([blob]) for layer in layers for blob in layer.blobs.values()}) % 2**32

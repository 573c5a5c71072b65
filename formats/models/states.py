"""Solver states: .solverstate and .solverstate.h5."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from google.protobuf.message import DecodeError

from ...errors import CupressoError
from ...files import StrPath
from ...protos import caffe_pb2 as pb
from ...protos import partial_messages_pb2 as partial_pb
from . import hdf5 as h5
from . import wire
from .blobs import StoredBlob, check_proto_size, decode_blob, encode_blob, from_proto
from .file_type import damaged, is_hdf5, wrong_kind

_STATE = "a solver state (.solverstate)"
_IS_WEIGHTS = "it holds weights. Start from them with --weights"


@dataclass(frozen=True)
class StoredState:
    """`learned_net` is the path of the weights as written. Caffe's own states have no `resume`."""

    iteration: int
    learned_net: str
    current_step: int
    history: Sequence[StoredBlob]
    resume: pb.ResumeState | None = None


def read_state(path: StrPath) -> StoredState:
    try:
        state = _read_hdf5(path) if is_hdf5(path, _STATE) else _read_binary(path)
    except (DecodeError, UnicodeDecodeError) as error:  # On Windows a path must be UTF-8.
        raise damaged(path, _STATE) from error
    if state.iteration < 0 or state.current_step < 0:
        raise damaged(path, _STATE)
    return state


def write_state(path: StrPath, state: StoredState, hdf5: bool) -> None:
    if hdf5:
        _write_hdf5(path, state)
    else:
        _write_binary(path, state)


def _read_binary(path: StrPath) -> StoredState:
    content = wire.read_message(path)
    state, views = wire.parse_around(pb.SolverState, content, "history")
    if not state.HasField("iter"):
        net = partial_pb.Net.FromString(bytes(content))
        if net.layer or net.layers:
            raise wrong_kind(path, _STATE, _IS_WEIGHTS)
    # current_step comes last in the file. Only states from Caffe's earliest releases lack it.
    early = bool(views["history"] or state.history) and not state.HasField("resume")
    if not state.HasField("iter") or not (state.HasField("current_step") or early):
        raise damaged(path, _STATE)
    try:
        history = [*map(decode_blob, views["history"]), *map(from_proto, state.history)]
    except CupressoError as error:
        raise CupressoError(f"{path}: the history is damaged: {error}") from error
    # A copy, since a part of a message keeps the memory of the whole alive.
    resume = pb.ResumeState.FromString(state.resume.SerializeToString())
    return StoredState(
        state.iter,
        os.fsdecode(state.learned_net),  # protobuf hands over bytes if they are not UTF-8.
        state.current_step,
        history,
        resume if state.HasField("resume") else None,
    )


def _write_binary(path: StrPath, state: StoredState) -> None:
    check_proto_size(path, state.history)
    head = pb.SolverState(iter=state.iteration, learned_net=state.learned_net)
    tail = pb.SolverState(current_step=state.current_step)
    # The resume data precedes the history, so that a file cut short cannot pass for one of Caffe's.
    if state.resume is not None:
        head.resume.CopyFrom(state.resume)
    history = (wire.field(head.HISTORY_FIELD_NUMBER, encode_blob(blob)) for blob in state.history)
    wire.write_message(path, wire.joined(wire.encoded(head), *history, wire.encoded(tail)))


def _read_hdf5(path: StrPath) -> StoredState:
    with h5.reading(path, _STATE) as file:
        if "history" not in file and "data" in file:
            raise wrong_kind(path, _STATE, _IS_WEIGHTS)

        def single(name: str) -> object:
            return np.asarray(file[name][()]).item()

        iteration, current_step = single("iter"), single("current_step")
        learned_net = single("learned_net") if "learned_net" in file else b""
        if not (
            isinstance(iteration, int)
            and isinstance(current_step, int)
            and isinstance(learned_net, bytes)
        ):
            raise damaged(path, _STATE)
        group = file["history"]
        history = [StoredBlob(h5.read_floats(group[str(index)])) for index in range(len(group))]
        resume = None
        if "resume" in file:
            resume = pb.ResumeState.FromString(np.asarray(file["resume"][()]).tobytes())
        return StoredState(iteration, os.fsdecode(learned_net), current_step, history, resume)


def _write_hdf5(path: StrPath, state: StoredState) -> None:
    history = {f"history/{n}": (blob.shape, blob.chunks()) for n, blob in enumerate(state.history)}
    with h5.writing(path, history) as file:
        file["iter"] = np.array([state.iteration], "<i4")
        h5.write_string(file, "learned_net", os.fsencode(state.learned_net))
        file["current_step"] = np.array([state.current_step], "<i4")
        file.create_group("history")
        if state.resume is not None:
            file["resume"] = np.frombuffer(state.resume.SerializeToString(), np.uint8)

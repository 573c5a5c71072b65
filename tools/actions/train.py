"""`caffe train`: trains or fine-tunes a net."""

import logging
import signal
from contextlib import ExitStack, closing

from ...backends.backend import Backend
from ...backends.cuda.runtime.device import cupy_for, device_count
from ...backends.ir.precision import Precision
from ...engine.distributed.mpi import launched_ranks
from ...engine.distributed.process_group import ProcessGroup
from ...engine.execution.devices import open_backend
from ...engine.signals import Effect, listening
from ...engine.solver.metrics import Metrics, open_metrics
from ...engine.solver.solver import Solver
from ...engine.solver.tensorboard import TensorBoard
from ...errors import CupressoError
from ...protos import caffe_pb2 as pb
from ...protos.prototxt import read_solver
from ..flags import refuse_overwriting
from .caffe_flags import CaffeFlags
from .ranks import joined_process_group, relaunch

log = logging.getLogger(__name__)

FLAGS = (
    *("solver", "weights", "snapshot", "gpu", "cpu", "tf32", "precision", "level", "stage"),
    *("sigint_effect", "sighup_effect", "metrics", "tensorboard"),
)


def run(flags: CaffeFlags) -> Solver:
    if len(gpus := flags.gpus()) > 1 and launched_ranks() == 1:
        with flags.asking_for_gpu():  # Here a mistake is reported once, and not by each rank.
            cupy_for(max(gpus))
        read_solver(flags.require("solver", "the solver to train with"))
        relaunch(len(gpus))
    with joined_process_group() as process_group:
        return _train(flags, process_group)


def _train(flags: CaffeFlags, process_group: ProcessGroup) -> Solver:
    path = flags.require("solver", "the solver to train with")
    is_named = flags.snapshot not in ("", "auto")
    if is_named and flags.weights:
        raise CupressoError("Give --snapshot to resume or --weights to fine-tune, not both.")
    effects = {signal.SIGINT: _effect(flags, "sigint_effect"), signal.SIGTERM: Effect.STOP}
    on_hangup = _effect(flags, "sighup_effect")
    if hasattr(signal, "SIGHUP"):
        effects[signal.SIGHUP] = on_hangup
    source = read_solver(path)
    spec = source.message
    flags.apply_state(spec.train_state)
    if flags.precision:
        spec.precision = getattr(spec, Precision.named(flags.precision, "--precision").name)
    if is_named or flags.weights:
        spec.weights[:] = filter(None, [flags.weights])

    if process_group.size > 1:
        log.info("Training on %d ranks, each with a batch of its own", process_group.size)
    solver = Solver(
        source, _backend(flags, spec, process_group.local_rank), path, process_group=process_group
    )
    if state := solver.newest_state() if flags.snapshot == "auto" else flags.snapshot:
        log.info("Resuming from %s", state)
        solver.restore(state)
    elif flags.snapshot:
        log.info("There is no snapshot to resume from, so training starts afresh")
    log.info("Starting Optimization")
    with listening(solver.requests, effects), ExitStack() as files:
        if flags.tensorboard and process_group.rank == 0:
            events = TensorBoard(flags.tensorboard, solver.iteration)
            solver.metrics.append(files.enter_context(closing(events)))
        if flags.metrics and process_group.rank == 0:
            refuse_overwriting(flags.metrics, [path, spec.net, flags.weights, flags.snapshot])
            file = open_metrics(flags.metrics, solver.iteration if state else None)
            solver.metrics.append(Metrics(files.enter_context(file)))
        solver.solve()
    log.info("Optimization Done.")
    return solver


def _effect(flags: CaffeFlags, name: str) -> Effect:
    try:
        return Effect(getattr(flags, name))
    except ValueError:
        message = f'--{name} is "{getattr(flags, name)}", but takes stop, snapshot or none.'
        raise CupressoError(message) from None


def _backend(flags: CaffeFlags, spec: pb.SolverParameter, local_rank: int) -> Backend:
    """The ranks on one machine take its GPUs in turn."""
    # The schema's default is GPU, but Caffe uses the CPU unless the file says so.
    asks_for_gpu = spec.HasField("solver_mode") and spec.solver_mode == spec.GPU
    if asks_for_gpu and not flags.gpu and not flags.cpu:
        device = spec.device_id + local_rank
        return open_backend(
            device % max(device_count(), 1) if local_rank else device, flags.tf32, "solver_mode"
        )
    return flags.backend(local_rank)

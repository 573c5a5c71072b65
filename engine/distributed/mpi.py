"""The process group of the ranks that an MPI launcher has started."""

import logging
import os
import sys
from typing import Any, NoReturn

import numpy as np

from ...backends.backend import Backend
from ...backends.cuda import CudaBackend
from ...backends.cuda.runtime.device import bus_id, import_nccl
from ...backends.ir.tensor import Tensor
from ...errors import CupressoError
from ...extras import import_optional
from ..signals import Requests
from .process_group import ProcessGroup, T

log = logging.getLogger(__name__)

INSTALL_HINT = 'Install Cupresso with the extra "mpi", and an MPI such as `pip install mpich`.'
# The variables in which launchers give the rank count: MPICH, Intel and Slurm, then Open MPI.
_SIZES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE")
_CHUNK = 1 << 28  # MPI counts with 32 bits.


def launched_ranks() -> int:
    return max(*map(_count_in, _SIZES), slurm_tasks() if "PMIX_RANK" in os.environ else 1)


def slurm_tasks() -> int:
    """Return how many processes srun has started, whether or not it has set up MPI."""
    return _count_in("SLURM_STEP_NUM_TASKS")


def _count_in(variable: str) -> int:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else 1


class MpiProcessGroup(ProcessGroup):
    def __init__(self) -> None:
        import_optional("mpi4py", "mpi", "Training in several processes")
        try:
            from mpi4py import MPI
        except (ImportError, RuntimeError) as error:  # mpi4py finds no MPI library.
            raise CupressoError(f"Several processes need MPI. {INSTALL_HINT}") from error
        self._mpi: Any = MPI
        self._world: Any = MPI.COMM_WORLD
        self.rank, self.size = self._world.rank, self._world.size
        if self.size != launched_ranks():
            raise CupressoError(
                f"{launched_ranks()} processes were started, but MPI sees {self.size}. "
                "Use the mpiexec of the MPI that mpi4py has loaded."
            )
        self._machine = self._world.Split_type(MPI.COMM_TYPE_SHARED)
        self.local_rank = self._machine.rank
        self._nccl: Any = None

    def neighbours(self) -> int:
        """Return how many ranks, this one included, share this one's cores."""
        cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else {0}
        return sum(bool(cores & theirs) for theirs in self._machine.allgather(cores))

    def connect(self, backend: Backend) -> None:
        """Switch to NCCL if it is installed and each rank has a GPU of its own."""
        gpu = backend if isinstance(backend, CudaBackend) else None
        card = bus_id(gpu.device) if gpu and import_nccl() else None
        cards = self.gather((self._mpi.Get_processor_name(), card))
        if gpu and all(card for _, card in cards) and len(set(cards)) == self.size:
            name = self.broadcast(import_nccl().get_unique_id() if self.rank == 0 else b"")
            self._nccl = gpu.communicator(self.size, name, self.rank)
        elif gpu and self.rank == 0:
            log.warning("Gradients pass through the host. NCCL needs its library and a GPU a rank.")

    def all_reduce(self, backend: Backend, tensor: Tensor) -> None:
        memory = backend.memory(tensor.buffer)
        if self._nccl is not None and isinstance(backend, CudaBackend):
            backend.all_reduce(self._nccl, memory)
            return
        values = backend.download(memory)
        for start in range(0, values.size, _CHUNK):
            self._world.Allreduce(self._mpi.IN_PLACE, values[start : start + _CHUNK])
        if isinstance(backend, CudaBackend):
            backend.upload(memory, values)

    def broadcast(self, value: T) -> T:
        shared: T = self._world.bcast(value)
        return shared

    def gather(self, value: T) -> list[T]:
        return list(self._world.allgather(value))

    def sync_signals(self, requests: Requests) -> Requests:
        flags = np.array([requests.stop, requests.snapshot], np.int32)
        self._world.Allreduce(self._mpi.IN_PLACE, flags)
        return Requests(*map(bool, flags))

    def abort(self) -> NoReturn:
        """End all ranks, since the others would wait for this one for ever."""
        sys.stderr.flush()
        self._world.Abort(1)
        raise SystemExit(1)

"""Starts, joins and ends the processes of a data-parallel `caffe train`."""

import logging
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import NoReturn

from ...engine.distributed.mpi import INSTALL_HINT, MpiProcessGroup, launched_ranks, slurm_tasks
from ...engine.distributed.process_group import ProcessGroup
from ...engine.log import silence
from ...errors import CupressoError
from ...protos.translation import default_dialects

log = logging.getLogger(__name__)

_COMMAND = "import sys; from cupresso.tools.caffe import main; sys.exit(main())"
# Open MPI refuses root, as in a container, and more ranks than a Slurm job has tasks. It also
# binds two ranks to a core each, which starves the threads that decode. Other MPIs ignore these.
_OPEN_MPI_SETTINGS = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",  # up to version 4
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",  # from version 5
    "PRTE_MCA_hwloc_default_binding_policy": "none",
}


def relaunch(count: int) -> NoReturn:
    """Replace this process with `count` MPI ranks that run the same command."""
    folders = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    if not find_spec("mpi4py") or not (launcher := shutil.which("mpiexec", path=folders)):
        raise CupressoError(f"Training on {count} GPUs needs MPI. {INSTALL_HINT}")
    python = sys.executable, "-P", "-c", _COMMAND
    command = [launcher, "-n", str(count), *python, *sys.argv[1:]]
    if dialects := default_dialects():  # which may come from the checkout whose command this is
        command.append(f"--dialect={','.join(sorted(dialects))}")
    environment = _OPEN_MPI_SETTINGS | dict(os.environ)
    if sys.platform == "win32":
        # There an exec returns to the shell at once, and the exit code is lost.
        signal.signal(signal.SIGINT, lambda *_: None)  # The console tells the ranks itself.
        sys.exit(subprocess.run(command, env=environment, check=False).returncode)
    os.execve(launcher, command, environment)


@contextmanager
def joined_process_group() -> Iterator[ProcessGroup]:
    """Yield the process group. Only rank 0 logs, but any rank's error is shown and ends all."""
    if launched_ranks() == 1:
        if (tasks := slurm_tasks()) > 1:
            log.warning(
                "srun has started %d tasks without MPI, so each trains on its own. To train them "
                "together, give srun --mpi=pmix or --mpi=pmi2.",
                tasks,
            )
        yield ProcessGroup()
        return
    process_group = MpiProcessGroup()
    if process_group.rank:
        silence()
    from ...backends.cpu.machine import default_threads

    os.environ.setdefault(
        "OMP_NUM_THREADS", str(max(1, default_threads() // process_group.neighbours()))
    )
    try:
        yield process_group
    except BaseException as error:
        is_known = isinstance(error, CupressoError | OSError | MemoryError | KeyboardInterrupt)
        log.error("Rank %d: %s", process_group.rank, error, exc_info=not is_known)
        process_group.abort()

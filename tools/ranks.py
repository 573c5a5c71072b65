"""Starts, joins and ends the processes of a data-parallel `caffe train`."""

import logging
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import NoReturn

from ..engine.log import silence
from ..engine.mpi import INSTALL_HINT, MpiTeam, launched_ranks
from ..engine.team import Team
from ..errors import CupressoError

log = logging.getLogger(__name__)

_COMMAND = f"import sys; from {__package__}.caffe import main; sys.exit(main())"


def relaunch(count: int) -> NoReturn:
    """Replaces this process with `count` of its kind."""
    folders = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    if not find_spec("mpi4py") or not (launcher := shutil.which("mpiexec", path=folders)):
        raise CupressoError(f"Training on {count} GPUs needs MPI. {INSTALL_HINT}")
    python = sys.executable, "-P", "-c", _COMMAND
    os.execv(launcher, [launcher, "-n", str(count), *python, *sys.argv[1:]])


@contextmanager
def joined_team() -> Iterator[Team]:
    """Rank 0 alone logs, but any rank reports its own error, and that ends them all."""
    if launched_ranks() == 1:
        yield Team()
        return
    team = MpiTeam()
    if team.rank:
        silence()
    from ..backends.cpu.machine import default_threads

    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, default_threads() // team.neighbours())))
    try:
        yield team
    except BaseException as error:
        is_known = isinstance(error, CupressoError | OSError | MemoryError | KeyboardInterrupt)
        log.error("Rank %d: %s", team.rank, error, exc_info=not is_known)
        team.abort()

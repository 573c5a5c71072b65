"""upgrade_solver_proto_text: a solver prototxt of any age, written out in today's form."""

from ..protos.prototxt import read_solver
from .upgrading import run_upgrade


def main() -> int:
    return run_upgrade("upgrade_solver_proto_text", "SolverParameter text proto", _upgraded)


def _upgraded(path: str) -> bytes:
    return str(read_solver(path).message).encode()

"""The names of Caffe's multi-GPU interface, which behave as in a Caffe built without NCCL."""

from cupresso.errors import CupressoError

_settings = {"count": 1, "rank": 0}


def has_nccl() -> bool:
    return False


class NCCL:
    def __init__(self, solver: object, uid: object) -> None:
        raise CupressoError("Training on several GPUs is not supported. Check caffe.has_nccl().")


def solver_count() -> int:
    return _settings["count"]


def set_solver_count(count: int) -> None:
    _settings["count"] = count


def solver_rank() -> int:
    return _settings["rank"]


def set_solver_rank(rank: int) -> None:
    _settings["rank"] = rank


def set_multiprocess(value: bool) -> None:
    """Do nothing, since there is only one solver."""

"""upgrade_net_proto_text: a net prototxt of any age, written out in today's form."""

from ..protos.prototxt import read_net_as_written
from .upgrading import run_upgrade


def main() -> int:
    return run_upgrade("upgrade_net_proto_text", "NetParameter text proto", _upgraded)


def _upgraded(path: str) -> bytes:
    return str(read_net_as_written(path).message).encode()

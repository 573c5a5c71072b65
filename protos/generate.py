"""Compile each .proto file here into a _pb2.py module and its stubs: `make proto`.

protoc's own Python output will not do. It registers in the default descriptor pool, where it would
collide with the caffe.proto that model converters carry, and it refuses any protobuf runtime older
than itself. So only the descriptor and the type stubs are taken from protoc.
"""

import base64
import subprocess
import sys
import sysconfig
import tempfile
import textwrap
from pathlib import Path

from google.protobuf import descriptor_pb2

_HERE = Path(__file__).parent

_MODULE = '''\
"""Generated from {source} by `make proto`. Do not edit."""

import base64 as _base64

from google.protobuf import descriptor_pool as _descriptor_pool
from google.protobuf.internal import builder as _builder

_SCHEMA = """
{schema}
"""

DESCRIPTOR = _descriptor_pool.DescriptorPool().AddSerializedFile(_base64.b64decode(_SCHEMA))
_builder.BuildMessageAndEnumDescriptors(DESCRIPTOR, globals())
_builder.BuildTopDescriptorsAndMessages(DESCRIPTOR, __name__, globals())
'''


def generate(folder: Path) -> None:
    """Write all the generated files into `folder`."""
    for source in sorted(_HERE.glob("*.proto")):
        _compile(source, folder)


def _compile(source: Path, folder: Path) -> None:
    plugin = Path(sysconfig.get_path("scripts")) / "protoc-gen-mypy"
    with tempfile.TemporaryDirectory() as scratch:
        compiled = Path(scratch) / "descriptors"
        options = [
            f"--proto_path={_HERE}",
            f"--descriptor_set_out={compiled}",
            f"--plugin=protoc-gen-mypy={plugin}",
            f"--mypy_out=quiet:{folder}",
        ]
        protoc = [sys.executable, "-P", "-m", "grpc_tools.protoc"]
        subprocess.run([*protoc, *options, source.name], check=True)
        (schema,) = descriptor_pb2.FileDescriptorSet.FromString(compiled.read_bytes()).file
    lines = textwrap.wrap(base64.b64encode(schema.SerializeToString()).decode(), 100)
    module = _MODULE.format(source=source.name, schema="\n".join(lines))
    (folder / f"{source.stem}_pb2.py").write_text(module)


if __name__ == "__main__":
    generate(_HERE)

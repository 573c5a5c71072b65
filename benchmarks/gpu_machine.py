"""The stage that names the card and the libraries, or says why there is no GPU."""

import os
import platform
import shutil
import subprocess
from importlib.metadata import distributions

from gpu_stage import Note

import cupresso
from cupresso.backends.cuda import CudaBackend

_LIBRARIES = ("cuda", "cupy", "llvmlite", "numpy", "nvidia", "protobuf", "pytest", "torch")


def describe(note: Note) -> None:
    installed = sorted((each.name or "", each.version) for each in distributions())
    versions = {"cupresso": cupresso.__version__, "python": platform.python_version()}
    versions |= {name: version for name, version in installed if name.startswith(_LIBRARIES)}
    note(system=platform.platform(), cores=os.cpu_count(), versions=versions)
    if shutil.which("nvidia-smi"):
        query = "--query-gpu=name,driver_version,compute_mode,memory.used,utilization.gpu"
        answer = subprocess.run(
            ["nvidia-smi", query, "--format=csv"], capture_output=True, text=True
        )
        note(nvidia_smi=(answer.stdout + answer.stderr).splitlines())
    card = CudaBackend().describe()
    note(card=card, summary=card)

"""The stage that names the card and the libraries, or says why there is no GPU."""

import os
import platform
import shutil
import subprocess
import tomllib
from importlib.metadata import PackageNotFoundError, distributions, version

from gpu_stage import Note
from packaging.requirements import Requirement
from workloads import ROOT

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
    if unmet := unmet_requirements():
        note(status="failed", summary="; ".join(unmet))


def unmet_requirements() -> list[str]:
    """Return the unmet dependencies. Pip may never have checked them in this Python."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    unmet = []
    for requirement in map(Requirement, project["dependencies"]):
        if requirement.marker and not requirement.marker.evaluate():
            continue
        try:
            found = version(requirement.name)
        except PackageNotFoundError:
            unmet.append(f"{requirement} is needed, but is not installed")
            continue
        if not requirement.specifier.contains(found, prereleases=True):
            unmet.append(f"{requirement} is needed, but {found} is installed")
    return unmet

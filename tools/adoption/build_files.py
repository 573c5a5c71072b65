"""Adds the files that stand in for a build to a checkout, and removes them again."""

import importlib
import importlib.util
import shlex
import shutil
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from ...errors import CupressoError
from ...protos.checkout import ADOPTED, SIGNATURE, is_added

SCHEMA = Path("src", "caffe", "proto", "caffe.proto")

# A checkout's caffe/__init__.py begins by importing caffe.pycaffe, and Python prefers a package
# to a module of the same name. So this runs before any of the checkout's code that needs a build.
_PACKAGE = Path("python", "caffe", "pycaffe")
_PACKAGE_INIT = f'''\
"""Makes `import caffe` give Cupresso in this checkout."""
{SIGNATURE}

from cupresso.tools.adoption.handover import hand_over

hand_over(__file__)
'''
_PACKAGE_GITIGNORE = f"*\n{SIGNATURE}\n"

_LAUNCHER = f"""\
#!/bin/sh
{SIGNATURE}
exec {{python}} -P -m cupresso.tools.adoption.launcher "$0" "$@"
"""

_BUILT = (
    "build/tools/caffe*",
    "build/lib/libcaffe*",
    "python/caffe/_caffe*.so",
    "python/caffe/_caffe*.pyd",
)


def tool_main(name: str) -> Callable[[], int] | None:
    """The entry point of our tool of this name, if we have one."""
    module = f"cupresso.tools.{name}"
    if not name.isidentifier() or importlib.util.find_spec(module) is None:
        return None
    return getattr(importlib.import_module(module), "main", None)


def program_sources(root: Path) -> list[Path]:
    """Return the C++ files from which a build makes programs, apart from Caffe's retired tools."""
    sources = sorted([*root.glob("tools/*.cpp"), *root.glob("examples/**/*.cpp")])
    return [path for path in sources if b'"Deprecated. Use caffe' not in path.read_bytes()]


def require_checkout(root: Path) -> None:
    if not root.is_dir():
        raise CupressoError(f"{root}: no such folder.")
    if (root / SCHEMA).is_file():
        return
    hint = ""
    if inner := sorted(root.glob(f"*/{SCHEMA.as_posix()}")):
        hint = f" Did you mean {inner[0].parents[len(SCHEMA.parts) - 1]}?"
    elif (root / ".gitmodules").exists() or not any(root.iterdir()):
        hint = " If Caffe is a submodule, run git submodule update --init first."
    raise CupressoError(f"{root} is not a checkout of Caffe: it has no {SCHEMA}.{hint}")


def add_build_files(root: Path) -> list[Path]:
    """Returns the programs. It writes nothing if the checkout is built, or a file is in the way."""
    built = [
        path for paths in _BUILT for path in sorted(root.glob(paths)) if _is_build_product(path)
    ]
    if built:
        raise CupressoError(
            f"{root} has been built ({built[0]} exists), so it is left alone. "
            "Adopt a fresh clone, or run make clean first."
        )
    programs = _programs(root)
    files = dict.fromkeys(programs, _LAUNCHER.format(python=shlex.quote(sys.executable)))
    if (root / _PACKAGE.parent / "__init__.py").exists():
        files[root / _PACKAGE / "__init__.py"] = _PACKAGE_INIT
        files[root / _PACKAGE / ".gitignore"] = _PACKAGE_GITIGNORE
    for path in files:
        _require_free(path, root)
    for path, text in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8", errors="surrogateescape", newline="\n")
        if path in programs:
            path.chmod(0o755)
    return programs


def remove_build_files(root: Path) -> int:
    """Removes only files that bear our signature, and folders left empty. Returns the count."""
    candidates = [
        *root.glob("build/tools/*"),
        *root.glob("build/examples/**/*.bin"),
        *(root / _PACKAGE).glob("*"),
    ]
    added = [path for path in candidates if is_added(path) and not path.is_symlink()]
    if root / _PACKAGE / "__init__.py" in added:
        shutil.rmtree(root / _PACKAGE / "__pycache__", ignore_errors=True)
    for path in added:
        path.unlink()
        with suppress(OSError):  # The first folder that holds something else ends the loop.
            for folder in _folders_above(path, root):
                folder.rmdir()
    return len(added)


def _programs(root: Path) -> list[Path]:
    """As in Caffe's Makefile, tools are there with and without .bin, and examples only with it."""
    programs = {root / ADOPTED, root / ADOPTED.with_suffix(".bin")}
    for source in program_sources(root):
        if tool_main(source.stem):
            built = root / "build" / source.relative_to(root)
            programs.add(built.with_suffix(".bin"))
            if source.parent == root / "tools":
                programs.add(built.with_suffix(""))
    return sorted(programs)


def _is_build_product(path: Path) -> bool:
    """The objects and notes that a failed `make` leaves behind are no build."""
    return path.is_file() and path.suffix not in (".o", ".d", ".txt") and not is_added(path)


def _require_free(path: Path, root: Path) -> None:
    blocked = [path] if path.is_symlink() or (path.exists() and not is_added(path)) else []
    for folder in _folders_above(path, root):
        if (folder.is_symlink() or folder.exists()) and not folder.is_dir():
            blocked.append(folder)
    if blocked:
        raise CupressoError(f"{blocked[0]} is in the way, so nothing was added. Move it first.")


def _folders_above(path: Path, root: Path) -> Iterable[Path]:
    """Innermost first, and without `root`."""
    return [root / folder for folder in path.relative_to(root).parents[:-1]]

"""This module tells which files are the user's program, and which modules are the user's own."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from treadle.support.errors import InputError

_SUFFIXES = (".py", ".pyi", ".pyw", ".ipynb")
_NOT_SOURCE = ("__pycache__", "dist-packages", "node_modules", "site-packages")
_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")
_ROOT_MARKS = (".git", "pyproject.toml", "setup.py")


def source_files(paths: Iterable[str]) -> list[Path]:
    """The Python files and notebooks at or under these paths, each once."""
    found: dict[Path, Path] = {}
    for given in paths:
        path = Path(given)
        if not given or not (path.is_dir() or path.is_file()):
            raise InputError(f"There is no file or folder named {given!r}.")
        if path.is_file() and path.suffix.lower() not in (*_SUFFIXES, ""):
            raise InputError(f"{path} is not a Python file or a notebook.")
        for file in _walk(path) if path.is_dir() else [path]:
            found.setdefault(file.resolve(), file)
    return list(found.values())


def is_own(file: Path, path: str) -> bool:
    """Whether importing `path` from `file` reaches the project's own code, not LlamaIndex's."""
    package, _, rest = path.partition(".")
    if package != "workflows":
        return False
    for folder in _import_roots(file.resolve()):
        # A folder with no __init__.py gives way to an installed package, so the module must tell.
        own = [package, f"{package}/__init__", f"{package}/{rest.partition('.')[0]}"]
        modules = [folder / f"{each}.py" for each in own] + [folder / own[-1] / "__init__.py"]
        if any(module.is_file() for module in modules):
            return True
    return False


def _import_roots(file: Path) -> Iterator[Path]:
    for folder in file.parents:
        for root in (folder, folder / "src"):
            if not (root / "__init__.py").exists():
                yield root
        if any((folder / mark).exists() for mark in _ROOT_MARKS):
            return


def _walk(top: Path) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        raise InputError(f"{error.filename} can't be listed ({error.strerror}).")

    for parent, folders, files in os.walk(top, onerror=refuse):
        folders[:] = sorted(name for name in folders if _holds_source(Path(parent, name)))
        for file in (Path(parent, name) for name in sorted(files) if not name.startswith(".")):
            if file.suffix.lower() in _SUFFIXES and file.is_file() and not file.is_symlink():
                yield file


def _holds_source(folder: Path) -> bool:
    if folder.name.startswith(".") or folder.name in _NOT_SOURCE:
        return False
    return os.access(folder, os.R_OK | os.X_OK) and not any(
        (folder / mark).exists() for mark in _ENVIRONMENT_MARKS
    )

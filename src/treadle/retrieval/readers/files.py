"""Finds the files of a folder."""

import os
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from treadle.retrieval.readers import kinds
from treadle.retrieval.readers.parts import Skipped
from treadle.retrieval.readers.source_file import File, spelled, unopened
from treadle.support.errors import InputError
from treadle.support.paths import home


def existing(path: str | os.PathLike[str]) -> Path:
    """The real path of a file or folder that the user named."""
    real = Path(os.path.realpath(Path(path).expanduser()))
    if path == "" or not (real.is_dir() or real.is_file()):
        raise InputError(f"There is no file or folder at {spelled(path)!r}. Check the path.")
    return real


def find_files(
    root: Path, *, recursive: bool = True, exclude_hidden: bool = True
) -> Iterator[File | Skipped]:
    """The files at the real path `root`, in a fixed order, and the folders that can't be listed.

    Hidden and lock files, links to folders, links that leave `root`, devices, and treadle's own
    data are passed over.
    """
    if root.is_file():
        yield File(root, spelled(root.name), is_named=True)
        return
    folders, own_data = deque([root]), home().resolve()
    while folders:
        folder = folders.popleft()
        try:
            for path in sorted(folder.iterdir()):
                if kinds.CLUTTER.fullmatch(path.name) or (exclude_hidden and path.name[0] == "."):
                    continue
                if path.is_symlink() and not Path(os.path.realpath(path)).is_relative_to(root):
                    continue
                if path.is_file():
                    yield File(path, spelled(path.relative_to(root).as_posix()))
                elif recursive and path.is_dir() and not path.is_symlink() and path != own_data:
                    folders.append(path)
        except OSError as error:
            yield Skipped(spelled(folder.relative_to(root).as_posix()), unopened(error))

"""Replaces a file all at once, or not at all."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from uuid import uuid4

from filelock import FileLock

from treadle.support.errors import InputError


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A hidden path to write, which takes the place of `path` if the block ends well.

    It is in a folder of its own, beside a lock that is held for as long as its writer lives.
    """
    workspace = path.with_name(f".treadle-{uuid4().hex}.tmp")
    draft = workspace / "draft"
    try:
        _remove_abandoned(path.parent)
        workspace.mkdir(parents=True)
        with FileLock(workspace / "lock"):
            yield draft
            with draft.open("r+b") as file:
                os.fsync(file.fileno())
            if path.exists():
                shutil.copymode(path, draft)
            draft.replace(path)
    except OSError as error:
        raise InputError(
            f"{path} can't be written ({error.strerror}). Name a folder that you can write to."
        ) from error
    finally:
        shutil.rmtree(workspace, ignore_errors=True)


def _remove_abandoned(folder: Path) -> None:
    for draft in folder.glob(".treadle-*.tmp/draft"):
        with suppress(OSError):  # its writer is alive, or is another user
            with FileLock(draft.with_name("lock"), blocking=False):
                pass
            shutil.rmtree(draft.parent)

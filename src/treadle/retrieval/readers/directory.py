"""Loads a folder, or a list of files, as documents."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import product
from pathlib import Path, PurePath
from typing import Any

from treadle.retrieval.nodes import Document
from treadle.retrieval.readers.base import BaseReader, dotted
from treadle.retrieval.readers.files import existing, find_files
from treadle.retrieval.readers.parts import Skipped, UnreadableFile
from treadle.retrieval.readers.source_file import File, ReadOptions
from treadle.support.errors import InputError
from treadle.support.inert import inert
from treadle.support.parallel import in_order

logger = logging.getLogger(__name__)


class SimpleDirectoryReader(BaseReader):
    """Reads text, code, web pages, PDFs, pictures, Office files, books, mail and data files.

    Give `input_dir` or `input_files`. `exclude` holds glob patterns for files or folders, and
    `required_exts` suffixes such as ".pdf". `file_extractor` maps a suffix to a `BaseReader`,
    and `file_metadata` a file's path to more metadata. The `encoding` of text is detected unless
    you name it; `errors` is as for `open`. A file that can't be read, or that looks like a secret,
    is logged as a warning and listed in `skipped`; with `raise_on_error` it is an `InputError`.
    """

    def __init__(
        self,
        input_dir: str | os.PathLike[str] | None = None,
        input_files: Iterable[str | os.PathLike[str]] | None = None,
        *,
        exclude: Iterable[str | os.PathLike[str]] | None = None,
        exclude_hidden: bool = True,
        exclude_empty: bool = False,
        recursive: bool = False,
        required_exts: Sequence[str] | None = None,
        num_files_limit: int | None = None,
        encoding: str | None = None,
        errors: str = "replace",
        filename_as_id: bool = False,
        file_extractor: Mapping[str, BaseReader] | None = None,
        file_metadata: Callable[[str], dict[str, Any]] | None = None,
        raise_on_error: bool = False,
    ) -> None:
        lists = {"input_files": input_files, "exclude": exclude, "required_exts": required_exts}
        for name, value in lists.items():
            if isinstance(value, str | os.PathLike):
                raise InputError(f"{name} takes a list. Write {name}=[{value!r}].")
        paths = list(input_files or ()) or ([] if input_dir is None else [input_dir])
        if not paths:
            raise InputError("SimpleDirectoryReader needs input_dir, or one or more input_files.")
        if num_files_limit is not None and num_files_limit < 1:
            raise InputError(f"num_files_limit is {num_files_limit}. Give 1 or more, or None.")
        reading = ReadOptions(encoding, errors, file_extractor)
        patterns = [PurePath(pattern) for pattern in exclude or ()]
        self._files: list[File] = []
        self._unlisted: list[Skipped] = []
        for path in paths:
            for found in find_files(
                existing(path), recursive=recursive, exclude_hidden=exclude_hidden
            ):
                if isinstance(found, Skipped):
                    self._unlisted.append(found)
                elif _is_wanted(found, patterns, required_exts):
                    if exclude_empty and not found.path.stat().st_size:
                        continue
                    self._files.append(reading.of(found))
        if not (self._files or self._unlisted):
            raise InputError(
                f"No files found in {paths[0]}. Subfolders are read only with recursive=True."
            )
        self._files = self._files[:num_files_limit]
        self._filename_as_id, self._file_metadata = filename_as_id, file_metadata
        self._raise_on_error = raise_on_error
        self.skipped: list[Skipped] = []

    @property
    def input_files(self) -> list[Path]:
        """The files that will be read, in order."""
        return [file.path for file in self._files]

    def load_data(
        self, show_progress: bool = False, num_workers: int | None = None
    ) -> list[Document]:
        """A document for each file, or for each of its pages, slides or sheets."""
        return list(self.lazy_load_data(show_progress, num_workers))

    async def aload_data(
        self, show_progress: bool = False, num_workers: int | None = None
    ) -> list[Document]:
        """`load_data`, without blocking the event loop."""
        return await super().aload_data(show_progress, num_workers)

    def lazy_load_data(
        self, show_progress: bool = False, num_workers: int | None = None
    ) -> Iterator[Document]:
        """The documents of `load_data`, read only as they are asked for."""
        for documents in self.iter_data(show_progress, num_workers):
            yield from documents

    def iter_data(
        self, show_progress: bool = False, num_workers: int | None = None
    ) -> Iterator[list[Document]]:
        """The documents of each file in turn. `num_workers` files are read at once."""
        from treadle.support.progress import Bar

        self.skipped = []
        for folder in self._unlisted:
            self._skip(folder)
        loaded = in_order(partial(self._load, show_progress), self._files, max(num_workers or 1, 1))
        for documents, skipped in Bar(
            loaded, "Reading", len(self._files), unit="file", disable=not show_progress
        ):
            if skipped:
                self._skip(skipped)
            if documents:
                yield documents

    def _skip(self, skipped: Skipped) -> None:
        if self._raise_on_error:
            raise InputError(f"{skipped.file!r} {skipped.reason}.")
        self.skipped.append(skipped)
        part = "part of " * skipped.is_partial
        logger.warning("Skipped %s%r: it %s.", part, skipped.file, inert(skipped.reason))

    def _load(self, show_progress: bool, file: File) -> tuple[list[Document], Skipped | None]:
        try:
            data = file.read_bytes()
            extra = self._file_metadata(str(file.path)) if self._file_metadata else None
            documents, unread = file.documents(data, extra, show_progress)
        except UnreadableFile as error:
            return [], Skipped(file.name, str(error))
        if self._filename_as_id:
            for number, document in enumerate(documents):
                part = f"_part_{number}" if len(documents) > 1 else ""
                document.id_ = f"{document.metadata['file_path']}{part}"
        return documents, Skipped(file.name, unread, is_partial=True) if unread else None


def _is_wanted(file: File, exclude: Sequence[PurePath], suffixes: Sequence[str] | None) -> bool:
    name = PurePath(file.name)
    patterns = {each for pattern in exclude for each in _expanded(pattern, len(name.parts))}
    if any(place.match(pattern) for place in (file.path, *name.parents) for pattern in patterns):
        return False
    return suffixes is None or file.name.lower().endswith(tuple(map(dotted, suffixes)))


def _expanded(pattern: PurePath, depth: int) -> list[str]:
    """The pattern with each `**` as fewer than `depth` levels: `match` takes it for one."""
    choices = (
        [("*",) * n for n in range(depth)] if part == "**" else [(part,)] for part in pattern.parts
    )
    return [str(PurePath(*parts)) for chosen in product(*choices) if (parts := sum(chosen, ()))]

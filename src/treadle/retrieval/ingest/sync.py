"""Makes an index match a folder, reading only the files that changed."""

import os
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from hashlib import sha256
from pathlib import Path

from treadle.retrieval.ingest.fingerprints import Recipe, document_hash, reading_hash
from treadle.retrieval.ingest.ingester import Change, Ingester
from treadle.retrieval.nodes import Document
from treadle.retrieval.readers.files import find_files
from treadle.retrieval.readers.parts import Skipped, UnreadableFile, on_ocr_page
from treadle.retrieval.readers.source_file import File, ReadOptions, spelled, unopened
from treadle.retrieval.stores.base import PARTLY, FileState
from treadle.support.errors import InputError
from treadle.support.parallel import in_order

OnProgress = Callable[[int, int, str], object]
_Read = Skipped | tuple[FileState, list[Document] | None]


@dataclass
class SyncReport:
    """Counts of files, and those that were left out. A rename is one added and one removed."""

    added: int = 0
    updated: int = 0
    removed: int = 0
    unchanged: int = 0
    skipped: list[Skipped] = field(default_factory=list)


def sync_folder(
    ingester: Ingester,
    root: Path,
    reading: ReadOptions,
    show_progress: bool,
    tell: OnProgress | None,
) -> SyncReport:
    """Add, replace and remove files in the ingester's store, one transaction a file."""
    with ingester.store.sole_writer():
        return _Sync(ingester, reading, show_progress, tell).run(root)


def content_hash(path: Path, data: bytes) -> str:
    """How the hash of a synced file begins. It has the path too, as the chunks' metadata does."""
    digest = sha256(os.fsencode(path))
    digest.update(data)
    return digest.hexdigest()


class _Sync:
    """One sync. A file's stamp and hash both end in the recipe by which it was cut.

    Those of a skipped file end in a hash of the readers that refused it, so others try again.
    """

    def __init__(
        self, ingester: Ingester, reading: ReadOptions, show_progress: bool, tell: OnProgress | None
    ) -> None:
        self._show_progress, self._tell = show_progress, tell or (lambda *_: None)
        self._done = self._total = 0
        self._reading, self._readers = reading, Recipe()
        self._ingester, self._recipe = ingester, ingester.recipe()
        self._known = ingester.store.files()
        self._gone = set(self._known)
        self._report = SyncReport()
        self._loaded: dict[str, list[str]] = {}

    def run(self, root: Path) -> SyncReport:
        from treadle.support.progress import Bar

        if not self._known:
            self._find_loaded(root)
        # New names first and removals last, so that a renamed file's vectors are there to reuse.
        stale = sorted(self._survey(root), key=lambda entry: entry[0].name in self._known)
        self._total = len(stale)
        bar = Bar(
            total=len(stale),
            desc="Indexing",
            unit="file",
            disable=not (self._show_progress and stale),
            leave=False,
            delay=0.2,
            mininterval=0.5,
            miniters=0,
        )
        with bar, closing(in_order(self._read, stale)) as read:
            for _, waiting in self._ingester.apply(self._changes(read, bar.update)):
                bar.set_postfix_str(f"{waiting} chunks of this file" if waiting else "", False)
                bar.update(0)
        if not (self._report.added or self._report.updated or self._report.unchanged):
            self._check_is_followed(root)
        for name in self._gone:
            self._report.removed += self._was_indexed(name)
            self._ingester.delete_file(name)
        self._drop_loaded()
        self._report.skipped.sort(key=lambda skipped: skipped.file)
        return self._report

    def _check_is_followed(self, root: Path) -> None:
        """Another folder with nothing to read is a mistake, such as a drive that isn't mounted."""
        for _, metadata in self._ingester.documents().values() if self._gone else ():
            path = Path(str(metadata.get("file_path")))
            if metadata.get("file") in self._gone and not path.is_relative_to(spelled(root)):
                raise InputError(
                    f"There are no readable documents in {spelled(root)}, and this index holds "
                    f"those of another folder, such as {path}. Check the path: nothing was removed."
                )

    def _find_loaded(self, root: Path) -> None:
        """Note the documents already loaded from these files, which a first sync takes over."""
        for id_, (_, metadata) in self._ingester.documents().items():
            path = Path(str(metadata.get("file_path")))
            if "file" in metadata and path.is_relative_to(root):
                name = root.name if path == root else path.relative_to(root).as_posix()
                self._loaded.setdefault(name, []).append(id_)

    def _drop_loaded(self) -> None:
        for name, ids in self._loaded.items():
            synced = set(self._ingester.store.file_documents(name))
            self._report.removed += not synced
            for id_ in set(ids) - synced:
                self._ingester.delete_document(id_)

    def _survey(self, root: Path) -> Iterator[tuple[File, str]]:
        """The files whose stamps have changed, with their new ones. The rest are counted."""
        for found in find_files(root):
            if isinstance(found, Skipped):
                self._report.skipped.append(found)
                continue
            try:
                status = found.path.stat()
            except OSError as error:
                self._report.skipped.append(Skipped(found.name, unopened(error)))
                continue
            file = self._reading.of(found)
            # The change time gives away an edit after which the modification time was put back.
            stamp = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}{self._how(file)}"
            before = self._known.get(file.name)
            if before and self._stands(before, before.stamp, stamp):
                self._keep(before)
            else:
                yield file, stamp

    def _how(self, file: File) -> str:
        """A mark of how the user has the file read, or nothing if in the usual way."""
        if file.reader:
            return f"-{self._readers.of_parts([file.reader])}"
        is_usual = (file.encoding, file.errors) == (None, File.errors)
        return "" if is_usual else f"-{file.encoding}-{file.errors}"

    def _stands(self, before: FileState, stored: str, now: str) -> bool:
        """Whether `stored`, the stamp or hash of `before`, holds for a file that has `now`."""
        if not before.is_read:
            return stored == f"{now} {reading_hash()}"
        return self._ingester.is_current(stored, now, self._recipe, is_file=True)

    def _read(self, entry: tuple[File, str]) -> _Read:
        """The file's new state, and its documents unless its content is as before."""
        file, stamp = entry

        def tell(*page: int) -> None:
            where = f", page {page[0] + 1} of {page[1]}" if page else ""
            self._tell(self._done, self._total, file.name + where)

        tell()
        token = on_ocr_page.set(tell)
        try:
            return self._read_file(file, stamp)
        finally:
            on_ocr_page.reset(token)

    def _read_file(self, file: File, stamp: str) -> _Read:
        try:
            data = file.read_bytes()
        except UnreadableFile as error:  # not remembered: the cause may pass, and is quickly seen
            return Skipped(file.name, str(error))
        content, before = (
            content_hash(file.path, data) + self._how(file),
            self._known.get(file.name),
        )
        if before and self._stands(before, before.hash, content):
            return replace(before, stamp=f"{stamp} {before.hash.split()[-1]}"), None
        try:
            documents, unread = file.documents(data, show_progress=self._show_progress)
            reason, ending = PARTLY + unread if unread else None, self._recipe
        except UnreadableFile as error:
            if not file.builtin_reader:  # nor is this: another's reader may be mended at any time
                return Skipped(file.name, str(error))
            documents, reason, ending = [], str(error), reading_hash()
        return FileState(file.name, f"{stamp} {ending}", f"{content} {ending}", reason), documents

    def _changes(self, read: Iterator[_Read], advance: Callable[[], object]) -> Iterator[Change]:
        for result in read:
            if isinstance(result, Skipped):
                self._report.skipped.append(result)
            else:
                state, documents = result
                if documents is None or self._keeps_chunks(state, documents):
                    self._ingester.store.restamp(state)
                    self._keep(state)
                else:
                    change = self._ingester.cut(documents, self._recipe, state)
                    self._count(state, list(change.documents.values()))
                    yield change
            self._done += 1
            advance()

    def _keeps_chunks(self, state: FileState, documents: list[Document]) -> bool:
        """Whether a file that was read again gave the documents that are stored."""
        store, before = self._ingester.store, self._known.get(state.name)
        if not (before and before.reason == state.reason and self._ingester.accepts_any_recipe):
            return False
        return set(store.file_documents(state.name)) == {each.id_ for each in documents} and all(
            self._ingester.is_current(
                store.document_hash(each.id_), document_hash(each), self._recipe
            )
            for each in documents
        )

    def _keep(self, state: FileState) -> None:
        self._note(state)
        self._report.unchanged += state.is_read

    def _note(self, state: FileState) -> None:
        self._gone.discard(state.name)
        if state.reason:
            reason = state.reason.removeprefix(PARTLY)
            self._report.skipped.append(Skipped(state.name, reason, state.is_read))

    def _count(self, state: FileState, hashes: list[str]) -> None:
        self._note(state)
        if not state.is_read:
            self._report.removed += self._was_indexed(state.name)
        elif hashes == [*map(self._ingester.store.document_hash, self._loaded.get(state.name, ()))]:
            self._report.unchanged += 1
        elif self._was_indexed(state.name) or state.name in self._loaded:
            self._report.updated += 1
        else:
            self._report.added += 1

    def _was_indexed(self, name: str) -> bool:
        return name in self._known and self._known[name].is_read

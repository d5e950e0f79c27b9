"""A `File` is read into documents by the reader for its kind, as `ReadOptions` say."""

import codecs
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path, PurePath
from typing import Any
from uuid import NAMESPACE_URL, uuid5

from treadle.retrieval.nodes import Document
from treadle.retrieval.readers import kinds
from treadle.retrieval.readers.base import BaseReader, dotted, installed_reader
from treadle.retrieval.readers.content import parse
from treadle.retrieval.readers.isolation import parse_apart
from treadle.retrieval.readers.parts import (
    MAX_FILE_BYTES,
    MAX_MAILBOX_BYTES,
    Part,
    UnreadableFile,
    check_length,
    damaged,
)
from treadle.support.errors import InputError
from treadle.support.unwrapped import refuse_unwrapped

_MOST_NAMED = 20
_SECRET = "looks like a secret; to read it all the same, name the file itself"


@dataclass(frozen=True)
class File:
    """A file, its name relative to the folder that it was found in, and how to read it."""

    path: Path
    name: str
    is_named: bool = False  # by the user, who then wants it even if it looks like a secret
    reader: BaseReader | None = None
    encoding: str | None = None
    errors: str = "replace"

    @property
    def builtin_reader(self) -> str | None:
        """The reader of treadle's own that reads it, if one does."""
        return None if self.reader else kinds.builtin_reader(self.name)

    def read_bytes(self) -> bytes:
        """The file's content, unless its name, kind or size rules it out."""
        suffix = self.path.suffix.lower()
        if not self.is_named and self._has_secret_name():
            raise UnreadableFile(_SECRET)
        if not (self.reader or self.builtin_reader or installed_reader(suffix)):
            raise UnreadableFile(f"is of an unsupported kind ({spelled(suffix)})")
        try:
            most = MAX_MAILBOX_BYTES if self.builtin_reader == kinds.MAILBOX else MAX_FILE_BYTES
            if self.path.stat().st_size > most:
                raise UnreadableFile(f"is larger than {most // 10**6:,} MB; split it into parts")
            return self.path.read_bytes()
        except OSError as error:
            raise UnreadableFile(unopened(error)) from error

    def documents(
        self, data: bytes, extra: dict[str, Any] | None = None, show_progress: bool = False
    ) -> tuple[list[Document], str]:
        """A document for each page, slide, sheet or mail with text, and what could not be read.

        Their ids are the same each time. `extra` is added to their metadata.
        """
        if not data:
            raise UnreadableFile("is empty")
        unread = ""
        if builtin := self.builtin_reader:
            parts = self._parts(builtin, data, show_progress)
            found, unread = [self._document(part, extra) for part in parts], _unread(parts)
        else:
            found = self._read_by_user(extra)
        documents = [document for document in found if document.text.strip()]
        if not documents:
            raise UnreadableFile(unread or "holds no text")
        check_length(sum(len(document.text) for document in documents))
        for number, document in enumerate(documents):
            if not self.is_named and kinds.PRIVATE_KEY.search(document.text):
                raise UnreadableFile(_SECRET)
            if "id_" not in document.model_fields_set:
                document.id_ = str(uuid5(NAMESPACE_URL, f"{spelled(self.path)}#{number}"))
            # JSON and PDF can hold halves of surrogate pairs, which no store or tokenizer takes.
            document.text = document.text.encode("utf-16", "surrogatepass").decode(
                "utf-16", "replace"
            )
        return documents, unread

    def _has_secret_name(self) -> bool:
        real = Path(os.path.realpath(self.path))
        return any(
            kinds.SECRET_NAME.fullmatch(path.name) or path.parent.name in kinds.SECRET_FOLDERS
            for path in (self.path, real)
        )

    def _parts(self, reader: str, data: bytes, show_progress: bool) -> list[Part]:
        if reader not in kinds.BINARY and reader != kinds.HTML:
            return parse(reader, data, self.encoding, self.errors)
        parts = parse_apart(self.name, show_progress, reader, data, self.encoding, self.errors)
        if reader != kinds.MAILBOX or self.is_named:
            return parts
        return [  # one mail with a key in it does not keep the others out
            replace(part, text="", unread="looks like a secret")
            if kinds.PRIVATE_KEY.search(part.text)
            else part
            for part in parts
        ]

    def _document(self, part: Part, extra: dict[str, Any] | None) -> Document:
        name = PurePath(self.name)
        return Document(
            text=part.text,
            metadata={
                "file": self.name,
                "page": part.page,
                "title": part.title or name.stem,
                "file_name": name.name,
                "file_path": spelled(self.path),
                **({"page_label": str(part.page)} if part.page else {}),
                **({"headings": part.headings} if part.headings else {}),
                **({"ocr": True} if part.is_ocr else {}),
                **part.metadata,
                **(extra or {}),
            },
            # A file's name stays out of its vectors, so that they outlive a rename.
            excluded_embed_metadata_keys=[] if part.title else ["title"],
        )

    def _read_by_user(self, extra: dict[str, Any] | None) -> list[Document]:
        blank = self._document(Part(""), extra)
        try:
            reader = self.reader or installed_reader(self.path.suffix.lower()).load()()
            documents = list(reader.load_data(self.path, extra_info=dict(blank.metadata)))
        except (UnreadableFile, ImportError):
            raise
        except Exception as error:
            raise damaged(error) from error
        for document in documents:
            if not isinstance(document, Document):
                refuse_unwrapped(document)
                raise TypeError(
                    f"{type(reader).__name__}.load_data gave a {type(document).__name__} from "
                    f"{type(document).__module__}. Return a list of treadle's Document."
                )
            document.metadata = blank.metadata | document.metadata
            if document.metadata["title"] == blank.metadata["title"]:
                document.excluded_embed_metadata_keys = [
                    *document.excluded_embed_metadata_keys,
                    "title",
                ]
        return documents


class ReadOptions:
    """The user's choice of how to decode text, and of readers by suffix."""

    def __init__(
        self, encoding: str | None, errors: str, file_extractor: Mapping[str, BaseReader] | None
    ) -> None:
        try:
            "".encode(encoding or "utf-8")
            codecs.lookup_error(errors)
        except LookupError as error:
            raise InputError(
                f"Can't decode text: {error}. Use a name that open() takes."
            ) from error
        self._encoding, self._errors = encoding, errors
        self._readers: dict[str, BaseReader] = {}
        for suffix, reader in (file_extractor or {}).items():
            refuse_unwrapped(reader)
            if isinstance(reader, type) or not hasattr(reader, "load_data"):
                raise InputError(
                    f"file_extractor[{suffix!r}] is {reader!r}. Give an instance of a BaseReader."
                )
            self._readers[dotted(suffix)] = reader

    def of(self, file: File) -> File:
        """`file`, to be read in this way."""
        reader = self._readers.get(file.path.suffix.lower())
        if reader is None and self._encoding is None and self._errors == file.errors:
            return file
        return replace(file, reader=reader, encoding=self._encoding, errors=self._errors)


def _unread(parts: list[Part]) -> str:
    """What these parts lack, and where, in words that read on from the file's name."""
    places: dict[str, list[str]] = {}
    for part in parts:
        if part.unread:
            place = ", ".join(
                filter(None, [part.metadata.get("part"), f"page {part.page}" if part.page else ""])
            )
            places.setdefault(part.unread, []).append(place)
    said = []
    for reason, found in list(places.items())[:_MOST_NAMED]:
        named = list(dict.fromkeys(found))
        more = f" and {len(named) - _MOST_NAMED:,} more" * (len(named) > _MOST_NAMED)
        where = "; ".join(filter(None, named[:_MOST_NAMED])).replace("; page ", ", ") + more
        if not where or (reason.startswith("has ") and "attachment" not in where):
            said.append(f"{reason} ({where})" if where else reason)
        else:
            said.append(f"has a part that {reason} ({where})")
    return ", and ".join(said + ["has more that can't be read"] * (len(places) > _MOST_NAMED))


def unopened(error: OSError) -> str:
    """The reason to give for a file or folder that the system won't open."""
    return f"can't be opened ({error.strerror})"


def spelled(path: str | os.PathLike[str]) -> str:
    """A path as valid text, even if its bytes are not UTF-8."""
    return os.fsencode(path).decode(errors="backslashreplace")

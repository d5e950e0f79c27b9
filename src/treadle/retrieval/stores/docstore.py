"""A document store holds the hash of each document that a pipeline has ingested."""

import os
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ValidationError

from treadle.retrieval.stores.atomic import replacing
from treadle.support.errors import InputError

FILE_NAME = "docstore.treadle.json"


class NotPersisted(InputError, FileNotFoundError):
    """Nothing is stored there. LlamaIndex programs catch `FileNotFoundError`, and then build."""


class _Stored(BaseModel):
    treadle_docstore: Literal[1]
    hashes: dict[str, str]


class SimpleDocumentStore:
    """A hash for each document id, by which an `IngestionPipeline` passes over unchanged ones."""

    def __init__(self) -> None:
        self._hashes: dict[str, str] = {}

    @classmethod
    def from_persist_path(cls, persist_path: str | os.PathLike[str]) -> Self:
        """Read the file that `persist` wrote."""
        store = cls()
        store._hashes = _read(Path(persist_path).expanduser())
        return store

    @classmethod
    def from_persist_dir(cls, persist_dir: str | os.PathLike[str] = "./storage") -> Self:
        """Read the file that `persist()` or `IngestionPipeline.persist` wrote in a folder."""
        return cls.from_persist_path(Path(persist_dir, FILE_NAME))

    def persist(self, persist_path: str | os.PathLike[str] = f"./storage/{FILE_NAME}") -> None:
        """Write the hashes to a JSON file, all at once. A file of another kind is not replaced."""
        path = Path(persist_path).expanduser()
        if path.exists() and path.stat().st_size:
            _read(path)
        stored = _Stored(treadle_docstore=1, hashes=self._hashes)
        with replacing(path) as draft:
            draft.write_text(stored.model_dump_json(), encoding="utf-8")

    def get_document_hash(self, doc_id: str) -> str | None:
        """The hash of a document as it was last ingested, if it was."""
        return self._hashes.get(doc_id)

    def set_document_hash(self, doc_id: str, doc_hash: str) -> None:
        """Note a document as ingested."""
        self._hashes[doc_id] = doc_hash

    def delete_document(self, doc_id: str) -> None:
        """Forget a document, so that the next run ingests it again."""
        self._hashes.pop(doc_id, None)


def _read(path: Path) -> dict[str, str]:
    try:
        return _Stored.model_validate_json(path.read_bytes()).hashes
    except FileNotFoundError as error:
        if path.with_name("docstore.json").exists():
            raise NotPersisted(
                f"{path.parent} holds LlamaIndex's document store, which treadle doesn't read. Run "
                "the pipeline once with a new SimpleDocumentStore(), and persist that."
            ) from error
        raise NotPersisted(f"There is no document store at {path}. Persist one first.") from error
    except (OSError, ValidationError) as error:
        raise InputError(
            f"{path} is not a document store that this treadle reads (format 1). "
            "Name another file. If LlamaIndex wrote it, start from a new SimpleDocumentStore(); "
            "if a newer treadle did, upgrade."
        ) from error

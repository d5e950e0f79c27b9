"""The base of readers, and the readers that other packages install."""

from collections.abc import Iterable
from functools import cache
from importlib.metadata import entry_points
from typing import Any

from treadle.retrieval.nodes import Document
from treadle.support.concurrency import in_thread
from treadle.support.unwrapped import Part


class BaseReader(Part):
    """A source of documents. Define `load_data` or `lazy_load_data`, and the rest follows.

    A reader of files takes `(file, extra_info=None)`: a `Path`, and the metadata that its documents
    get. Pass one as `SimpleDirectoryReader(file_extractor={".ext": reader})`, or name its class in
    the entry point `.ext` of the group `treadle.readers`.
    """

    def load_data(self, *args: Any, **kwargs: Any) -> list[Document]:
        """All the documents."""
        return list(self.lazy_load_data(*args, **kwargs))

    def lazy_load_data(self, *args: Any, **kwargs: Any) -> Iterable[Document]:
        """The documents, one at a time."""
        if type(self).load_data is BaseReader.load_data:
            raise NotImplementedError(
                f"Define load_data or lazy_load_data on {type(self).__name__}."
            )
        return self.load_data(*args, **kwargs)

    async def aload_data(self, *args: Any, **kwargs: Any) -> list[Document]:
        """`load_data`, without blocking the event loop."""
        documents: list[Document] = await in_thread(self.load_data, *args, **kwargs)
        return documents


def dotted(suffix: str) -> str:
    """`.pdf`, for `pdf`, `.PDF` or `*.pdf`."""
    return "." + suffix.lower().lstrip("*.") if suffix else ""


@cache
def installed_reader(suffix: str) -> Any:
    """The entry point that another package offers for `suffix`, or None."""
    offered = entry_points(group="treadle.readers")
    return next((entry for entry in offered if dotted(entry.name) == suffix), None)

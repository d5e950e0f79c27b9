"""`treadle index` and `treadle search`."""

from dataclasses import asdict
from textwrap import indent
from typing import TYPE_CHECKING, Annotated

import typer

from treadle.cli.terminal import JsonFlag, show, show_json, tell
from treadle.support.errors import InputError

if TYPE_CHECKING:
    from treadle.retrieval.indexes.vector import VectorStoreIndex
    from treadle.retrieval.ingest.sync import SyncReport

# Text, since an empty argument would become the current folder as a Path.
PathArgument = Annotated[str, typer.Argument(metavar="PATH", help="A folder, or one file.")]


def index(path: PathArgument, as_json: JsonFlag = False) -> None:
    """Bring the index of a folder up to date."""
    _, report = synced_index(path)
    if as_json:
        show_json(asdict(report))
    else:
        show(
            f"{report.added} added, {report.updated} updated, {report.removed} removed, "
            f"{report.unchanged} unchanged, {len(report.skipped)} skipped"
        )


def search(
    path: PathArgument,
    query: Annotated[str, typer.Argument(metavar="QUERY", help="Words, a phrase or a question.")],
    count: Annotated[int, typer.Option("-k", min=1, metavar="N", help="How many passages.")] = 5,
    as_json: JsonFlag = False,
) -> None:
    """Show the passages of a folder that best match a query."""
    from treadle.retrieval.search.retrievers import checked_query

    query = checked_query(query)
    hits = synced_index(path)[0].as_retriever(similarity_top_k=count).retrieve(query)
    rows = [
        {
            "file": hit.metadata["file"],
            "page": hit.metadata["page"],
            "text": hit.text,
            "score": hit.score,
        }
        for hit in hits
    ]
    if as_json:
        show_json(rows)
        return
    for number, row in enumerate(rows, 1):
        page = "" if row["page"] is None else f", page {row['page']}"
        heading = f"{number}. {row['file']}{page} (score {row['score']:.2f})"
        show(f"{heading}\n{indent(row['text'], '   ')}\n")


def synced_index(path: str) -> tuple["VectorStoreIndex", "SyncReport"]:
    """The index of `path`, up to date. Skipped files are named; an empty index is an error."""
    from treadle.retrieval.indexes.vector import VectorStoreIndex

    opened = VectorStoreIndex.for_folder(path)
    report = opened.sync(path, show_progress=True)
    for skipped in report.skipped:
        tell(f"Skipped {skipped.file}: it {skipped.reason}.")
    if not (report.added or report.updated or report.unchanged):
        raise InputError(
            f"There are no readable documents in {path}. treadle reads text, Markdown, HTML, PDF, "
            "Word, PowerPoint, Excel, CSV, JSON and source code."
        )
    return opened, report

"""`treadle index` and `treadle search`."""

from collections import Counter
from dataclasses import asdict
from textwrap import indent
from typing import TYPE_CHECKING, Annotated

import typer

from treadle.cli.terminal import JsonFlag, show, show_json, tell
from treadle.support.errors import InputError

if TYPE_CHECKING:
    from treadle.retrieval.indexes.vector import VectorStoreIndex
    from treadle.retrieval.ingest.sync import SyncReport

_MOST_NAMED = 20  # files that are skipped for one reason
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
    from treadle.retrieval.citations.passages import Citation
    from treadle.retrieval.search.retrievers import checked_query

    query = checked_query(query)
    hits = synced_index(path)[0].as_retriever(similarity_top_k=count).retrieve(query)
    rows = [
        {
            "file": hit.metadata["file"],
            "page": hit.metadata["page"],
            "part": hit.metadata.get("part"),
            "ocr": hit.metadata.get("ocr", False),
            "text": hit.text,
            "score": hit.score,
        }
        for hit in hits
    ]
    if as_json:
        show_json(rows)
        return
    for number, row in enumerate(rows, 1):
        source = Citation(n=number, quote="", **row).source
        heading = f"{number}. {source} (score {row['score']:.2f})"
        show(f"{heading}\n{indent(row['text'], '   ')}\n")


def synced_index(path: str) -> tuple["VectorStoreIndex", "SyncReport"]:
    """The index of `path`, up to date. Skipped files are named; an empty index is an error."""
    from treadle.retrieval.indexes.vector import VectorStoreIndex

    opened = VectorStoreIndex.for_folder(path)
    report = opened.sync(path, show_progress=True)
    told: Counter[str] = Counter()
    for skipped in report.skipped:
        told[skipped.reason] += 1
        if told[skipped.reason] <= _MOST_NAMED:
            tell(str(skipped))
    for reason, count in told.items():
        if count > _MOST_NAMED:
            more = f"And {count - _MOST_NAMED:,} more, each of which {reason}."
            tell(f"{more} `treadle index --json` lists them.")
    if not (report.added or report.updated or report.unchanged):
        raise InputError(
            f"There are no readable documents in {path}. treadle reads text, Markdown, HTML, PDF, "
            "pictures of text, Office and OpenDocument files, EPUB, mail, CSV, JSON and code."
        )
    return opened, report

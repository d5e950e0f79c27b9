"""A question about a whole table is answered by a query that a model writes and code runs."""

from collections.abc import Sequence
from dataclasses import replace

from treadle.retrieval.answers import prompts
from treadle.retrieval.answers.checker import NOTHING, Finding
from treadle.retrieval.answers.tasks import Tasks
from treadle.retrieval.citations.passages import Passage
from treadle.retrieval.citations.wording import Wording
from treadle.retrieval.tables.tables import QueryResult, Table, Tables
from treadle.support.concurrency import in_thread
from treadle.support.errors import InputError
from treadle.workflow.effects.calls import recorded

_MOST_TABLES = 3
_TRIES = 3


async def described(tables: Tables, chosen: Sequence[Table], question: str) -> str:
    """The columns of the first few tables. It is empty if none of them is for querying."""

    async def describe() -> str:
        texts = [await in_thread(_described, tables, t, question) for t in chosen[:_MOST_TABLES]]
        return "\n\n".join(filter(None, texts))

    return await recorded("tool", "describe_tables", question, describe)


async def queried(tasks: Tasks, tables: Tables, description: str, question: str) -> Finding | None:
    """The answer that a query gives. None if the columns don't hold it, or no row matches.

    If no query will run, nothing is found: a total read off a few rows would be wrong.
    """
    messages, problem = prompts.querying(description, question), ""
    for _ in range(_TRIES):
        reply, sql = await tasks.fields(messages, 200, "sql")
        if not sql.strip():
            return NOTHING if problem else None
        try:
            result: QueryResult = await in_thread(tables.query, sql)
        except InputError as error:
            problem = f"{sql}\n{error}"
            messages = prompts.followed(messages, reply, f"{error} Write the query again.")
            continue
        if result.is_empty:
            return None
        text = replace(result, notes=[]).text
        if len(result.rows) == 1:
            sentence = await tasks.text(prompts.wording(question, text), 60)
            text = sentence if _says_only(sentence, result, question) else text
        files = dict.fromkeys(table.file for table in result.tables)
        cited = [Passage(file=file, page=None, topic="", quote="") for file in files]
        return Finding.of(text, cited, "\n".join([result.sql, *result.notes]))
    return Finding("", [], [], problem)


def _described(tables: Tables, table: Table, question: str) -> str:
    """Nothing for a sheet that is no single table, such as a form. Its text can still be read."""
    try:
        return tables.describe([table], question)
    except InputError:
        return ""


def _says_only(sentence: str, result: QueryResult, question: str) -> bool:
    """Whether a sentence has the result's names and numbers, and no others but the question's."""
    cells = replace(result, columns=[""] * len(result.columns), notes=[]).text
    values = Wording(f"So {cells.replace(': ', ' ')}").specifics
    known = Wording(f"{question} {result.text}").terms
    return values <= Wording(sentence).terms and Wording(sentence).specifics <= known

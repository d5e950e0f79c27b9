"""Questions with known answers, read from a JSONL or CSV file."""

import ast
import csv
import io
import json
import logging
import random
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from itertools import zip_longest
from pathlib import Path
from typing import Any

from treadle.evaluation.answers import without_marks
from treadle.packs.builtin.research.pack import checked_question
from treadle.retrieval.readers.parts import UnreadableFile
from treadle.retrieval.readers.text import decode
from treadle.runs.stored_run import StoredRun
from treadle.support.errors import InputError, did_you_mean

logger = logging.getLogger(__name__)

MAX_BYTES = 16 * 2**20
MAX_QUESTIONS = 10_000

_ALIASES = {"answer": "answers", "file": "files", "page": "pages"}
_TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False, "": False}
_SEPARATORS = {"answers": r"[|;\n]", "files": r"[|;\n]", "evidence": r"[|\n]", "pages": r"[|;,\n]"}
_PAGES = re.compile(r"([1-9]\d{0,3})(?:\.0+)?(?: *[-–] *([1-9]\d{0,3}))?")

Row = dict[str, Any]


@dataclass(frozen=True)
class KnownQuestion:
    """A question, its accepted `answers`, and the `evidence`, `pages` and `files` behind them."""

    id: str
    question: str
    collection: str = ""
    kind: str = ""
    answers: tuple[str, ...] = ()
    unanswerable: bool = False
    files: tuple[str, ...] = ()
    pages: tuple[int, ...] = ()
    evidence: tuple[str, ...] = ()


class _BadLine(Exception):
    """A line's number, and what is wrong with it."""


def read_questions(path: Path) -> list[KnownQuestion]:
    """The questions in a file. The first bad row is an `InputError` that names its line."""
    if not path.is_file():
        raise InputError(f"There is no file of questions at {str(path)!r}. Check the path.")
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is larger than {MAX_BYTES >> 20} MiB. Divide it.")
    if not (data := path.read_bytes()):
        raise InputError(f"{path} is empty. Write a question on each line.")
    try:
        text = decode(data, errors="strict")
        is_json = text.lstrip().startswith("{") or path.suffix.lower().startswith(".json")
        questions = _questions(_json_rows(text) if is_json else _csv_rows(text))
    except UnreadableFile as error:
        raise InputError(f"{path} {error}. Save it as JSONL or CSV, in UTF-8.") from None
    except _BadLine as error:
        raise InputError(f"{path}, line {error.args[0]}: {error.args[1]}") from None
    if not questions:
        raise InputError(f"{path} holds no questions. Write one on each line.")
    return questions


def case_of(run: StoredRun, answers: Sequence[str]) -> Row:
    """A run of research or of an agent, as a row of questions. By default its own answer is
    right."""
    result = run.result if isinstance(run.result, dict) else {"text": run.result}
    asked = result.get("searched_for") or result.get("question") or run.input.get("user_msg")
    asked, said = asked or run.input.get("question"), result.get("answer") or result.get("text")
    if run.status != "completed" or not (isinstance(asked, str) and isinstance(said, str)):
        raise InputError(
            f"Run {run.run_id!r} has no question with an answer. Name a completed run of "
            "`treadle research` or of an agent."
        )
    row: Row = {"id": run.run_id, "question": asked}
    if answers:  # a correction, for which the run's sources may be the wrong ones
        return row | {"answers": [*answers]}
    if result.get("status", "answered") != "answered":
        return row | {"unanswerable": True}
    row["answers"] = [without_marks(said)]
    for name, field in (("files", "file"), ("pages", "page"), ("evidence", "quote")):
        cited = (citation.get(field) for citation in result.get("citations", ()))
        row[name] = [*dict.fromkeys(filter(None, cited))]
    return row


def sample(questions: list[KnownQuestion], count: int, seed: int) -> list[KnownQuestion]:
    """`count` of the questions, drawn by `seed`, in their own order."""
    if count > len(questions):
        raise InputError(f"There are only {len(questions)} questions. Sample at most that many.")
    drawn = set(random.Random(seed).sample(questions, count))
    return [question for question in questions if question in drawn]


def _json_rows(text: str) -> Iterator[tuple[int, Row]]:
    for line, written in enumerate(text.split("\n"), 1):
        if not written.strip():
            continue
        fix = 'Write one object on each line, such as {"question": "Who?", "answers": ["Ada"]}.'
        try:
            row = json.loads(written, parse_float=str)
        except (ValueError, RecursionError) as error:
            why = getattr(error, "msg", "too large")
            raise _BadLine(line, f"this is not JSON ({why}). {fix}") from None
        if not isinstance(row, dict):
            raise _BadLine(line, f"this is not an object. {fix}")
        yield line, {_field(key): value for key, value in row.items()}


def _csv_rows(text: str) -> Iterator[tuple[int, Row]]:
    line, header, delimiter = _header(text)
    if twice := [name for name in header if name and header.count(name) > 1]:
        raise _BadLine(line, f"two columns are `{twice[0]}`. Keep one.")
    body, top = "\n".join(text.split("\n")[line:]), line
    rows = csv.reader(io.StringIO(body), delimiter=delimiter, skipinitialspace=True, strict=True)
    fix = f'Put a cell that holds {delimiter!r} or " in double quotes, and double each " in it.'
    line += 1
    try:
        for cells in rows:
            if any(map(str.strip, cells[len(header) :])):
                raise _BadLine(line, f"this row has more cells than the header. {fix}")
            if any(map(str.strip, cells)):
                named = zip_longest(header, cells[: len(header)], fillvalue="")
                yield line, {name: _cell(name, cell.strip()) for name, cell in named if name}
            line = top + rows.line_num + 1
    except csv.Error as error:
        raise _BadLine(line, f"this row can't be read ({error}). {fix}") from None


def _header(text: str) -> tuple[int, list[str], str]:
    """The first line with a `question` cell, its names and its delimiter. Titles may be above."""
    for line, written in enumerate(text.split("\n", 30)[:30], 1):
        readings = [
            (line, list(map(_field, cells)), delimiter)
            for delimiter in "\t,;|"
            for cells in csv.reader([written[:10_000]], delimiter=delimiter, skipinitialspace=True)
        ]
        if headers := [reading for reading in readings if "question" in reading[1]]:
            return max(headers, key=lambda reading: len(reading[1]))
    raise _BadLine(1, "there is no `question` column. Begin with a header such as question,answer.")


def _field(name: str) -> str:
    name = name.strip().lower()
    return _ALIASES.get(name, name)


def _cell(name: str, cell: str) -> Any:
    """A list's cell is as JSON or Python writes a list, or else has separators."""
    if name not in _SEPARATORS:
        return cell
    if cell.startswith("[") and cell.endswith("]"):
        with suppress(ValueError, RecursionError):
            return json.loads(cell, parse_float=str)
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return ast.literal_eval(cell)
    return re.split(_SEPARATORS[name], cell)


def _questions(rows: Iterator[tuple[int, Row]]) -> list[KnownQuestion]:
    questions: list[KnownQuestion] = []
    lines: dict[str, int] = {}
    given: set[str] = set()
    for line, row in rows:
        if len(questions) == MAX_QUESTIONS:
            raise _BadLine(line, f"the limit is {MAX_QUESTIONS:,} questions. Divide the file.")
        try:
            question = _question(row, f"line-{line}")
        except InputError as error:
            raise _BadLine(line, str(error)) from None
        if (first := lines.setdefault(question.id, line)) != line:
            raise _BadLine(line, f"line {first} has the id {question.id!r} too. Change one.")
        questions.append(question)
        given |= row.keys()
    known = {field.name for field in fields(KnownQuestion)}
    for name in sorted(given - known):
        if hint := did_you_mean(name, known - given):
            logger.warning("The field %r of the questions is not used.%s", name, hint)
    return questions


def _question(row: Row, default_id: str) -> KnownQuestion:
    if not (asked := _text(row.get("question"), "question")):
        raise InputError("there is no `question`. Add it, or remove the row.")
    flag = row.get("unanswerable")
    unanswerable = _TRUTH.get("" if flag is None else str(flag).strip().lower())
    if unanswerable is None:
        raise InputError(f"`unanswerable` is {flag!r:.60}. Write true or false.")
    answers = _texts(row, "answers")
    if unanswerable and answers:
        raise InputError("an `unanswerable` question has `answers`. Remove one or the other.")
    return KnownQuestion(
        id=_text(row.get("id"), "id") or default_id,
        question=checked_question(asked),
        collection=_text(row.get("collection"), "collection"),
        kind=_text(row.get("kind"), "kind"),
        answers=answers,
        unanswerable=unanswerable,
        files=_texts(row, "files"),
        pages=tuple(page for written in _texts(row, "pages") for page in _pages(written)),
        evidence=_texts(row, "evidence"),
    )


def _texts(row: Row, name: str) -> tuple[str, ...]:
    values = row[name] if isinstance(row.get(name), list) else [row.get(name)]
    return tuple(filter(None, (_text(value, name) for value in values)))


def _text(value: object, name: str) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if not isinstance(value, str | int | float | None):
        raise InputError(f"`{name}` holds {value!r:.60}. Write text or a number there.")
    return "" if value is None else str(value).strip().encode(errors="replace").decode()


def _pages(written: str) -> range:
    found = _PAGES.fullmatch(written)
    if not (found and (pages := range(int(found[1]), int(found[2] or found[1]) + 1))):
        raise InputError(f"`pages` holds {written!r:.60}. Count from 1, as in 3 or 3-5.")
    return pages

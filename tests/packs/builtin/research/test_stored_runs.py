"""Runs that the first release left unfinished, cut off at each of their commits."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from treadle.journal.sqlite.journal import SQLiteJournal
from treadle.testing import ScriptedLLM, call

from ....retrieval.answering import reader
from .samples.runs import ANSWER, BUILT, RUNS, finish

SAMPLE = Path(__file__).with_name("samples") / "research-1.sqlite"


def researcher(messages):
    if "Summarize" in messages[1].content:
        return call("overview", names=[])
    if messages[-1].content == "Recorded.":
        return call("handoff", to_agent="WriteAgent")
    return call("record_notes", passages=[1])


@pytest.mark.parametrize("name", RUNS)
async def test_a_run_of_the_first_release_finishes_from_any_commit(name, tmp_path):
    stored = SQLiteJournal(Path(shutil.copy(SAMPLE, tmp_path)))
    first, *later = stored.read(name, whole=True).commits
    kind = "an overview" if "overview" in name else "a fact"
    for count in range(len(later)):
        path = tmp_path / f"{count}.db"
        journal = SQLiteJournal(path)
        claim = journal.create(replace(stored.info(name), status="running"), first)
        for commit in later[:count]:
            journal.append(claim, commit)
        journal.release(claim)
        llm = ScriptedLLM(reader(ANSWER, kind=kind, researcher=researcher))
        report = await finish(name, llm, path)
        assert ANSWER in report.answer, count
        assert [citation.quote for citation in report.citations] == [BUILT]
    assert ANSWER in (await finish(name, ScriptedLLM([]), tmp_path / SAMPLE.name)).answer

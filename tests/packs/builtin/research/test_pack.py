import ast
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import treadle
from treadle import (
    ChatMessage,
    Document,
    HumanResponseEvent,
    InputError,
    LocalLLM,
    ResearchPack,
    ToolCall,
    TreadleError,
    VectorStoreIndex,
)
from treadle.packs.builtin import research
from treadle.packs.builtin.research import Drafting, ResearchCitation, ReviewRequest
from treadle.testing import ScriptedLLM, call

from ....retrieval.answering import reader, sent

BUILT = "The Skerry lighthouse was built in 1874 by Ada Brandt."
LAMP = "Its lamp burned paraffin\nuntil 1931."
QUESTION = "Who built the Skerry lighthouse?"
ANSWER = "Ada Brandt built the Skerry lighthouse."
KIND = "a fact"
HANDOFF = call("handoff", to_agent="WriteAgent")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TREADLE_HOME", str(tmp_path / "home"))
    folder = tmp_path / "documents"
    folder.mkdir()
    (folder / "lighthouse.md").write_text(f"# Lighthouse\n\n{BUILT} {LAMP}\n")
    (folder / "bees.txt").write_text("A hive holds one queen. Workers live for six weeks.\n")
    return folder


def noting(*words):
    """A reply that records the passages with these words in them."""

    def reply(messages):
        lines = [line for m in messages if m.role == "tool" for line in m.content.splitlines()]
        found = [line for line in lines if any(word in line for word in words)]
        return call("record_notes", passages=[int(line[1 : line.index("]")]) for line in found])

    return reply


def guided(folder, *replies, **options):
    return ResearchPack(folder, ScriptedLLM(replies), guided=True, **options)


def reading(folder, answer, **replies):
    return ResearchPack(folder, ScriptedLLM(reader(answer, **replies)), guided=True)


def written(folder, text):
    llm = ScriptedLLM([noting("Brandt", "paraffin"), HANDOFF, text, "Yes"])
    return ResearchPack(folder, llm).run("What is the lighthouse's history?")


async def test_the_team_searches_takes_notes_hands_off_and_cites(folder):
    handler = guided(folder, KIND, ANSWER).start(QUESTION)
    events = [event async for event in handler.stream_events()]
    tools = [event.tool_name for event in events if isinstance(event, ToolCall)]
    assert "".join(event.delta for event in events if isinstance(event, Drafting)) == ANSWER
    report = await handler
    assert tools == ["search", "record_notes", "handoff"]
    assert (report.status, report.answer) == ("answered", f"{ANSWER} [1]")
    assert report.citations == [ResearchCitation(n=1, file="lighthouse.md", page=None, quote=BUILT)]
    assert report.usage.completion_tokens == 8


def test_nothing_is_called_absent_before_two_searches_are_read(folder):
    pack = reading(folder, "", has_answer="No", query="queen of a hive")
    report = pack.run("Who built the Fastnet lighthouse?")
    assert (report.status, report.citations) == ("not_found", [])
    assert BUILT in sent(pack.llm)[1]
    assert "one queen" in sent(pack.llm)[-1]
    assert report.closest[0].quote == BUILT
    assert "## Closest passages" in report.markdown()


def test_a_second_search_can_bring_the_answer(folder):
    replies = {"has_answer": ["No", "Yes"], "judged": "Yes", "query": "How long do workers live?"}
    report = reading(folder, "Workers live for six weeks.", **replies).run("how old do they get?")
    assert [citation.file for citation in report.citations] == ["bees.txt"]


@pytest.mark.parametrize(
    "answer",
    [
        "Not stated",
        "Robert Stevenson built it.",
        "Ada Brandt built it in 1902.",
        "The text does not say who built it.",
    ],
)
def test_a_refusal_or_an_invention_is_no_answer(folder, answer):
    assert reading(folder, answer).run(QUESTION).status == "not_found"


def test_a_follow_up_is_searched_for_as_restated(folder):
    history = [ChatMessage("Where is the Skerry lighthouse?"), ChatMessage("At sea.", "assistant")]
    pack = reading(folder, ANSWER, restated=QUESTION)
    report = pack.run("Who built it?", chat_history=history)
    assert (report.question, report.searched_for) == ("Who built it?", QUESTION)
    assert "At sea." in sent(pack.llm)[0]
    assert report.status == "answered"


def test_the_report_shows_its_working(folder):
    replies = {"kind": "a calculation", "expression": "1931 - 1874", "worded": "For 57 years."}
    report = reading(folder, "", **replies).run("How long did the lamp burn paraffin?")
    assert (report.answer, report.working) == ("For 57 years. [1][2]", "1931 - 1874 = 57")
    assert "## Working\n\n1931 - 1874 = 57" in report.markdown()


def test_a_strong_model_searches_again_and_the_writer_sees_only_the_notes(folder):
    text = "Ada Brandt built it.\n\n- A hive holds one queen."
    script = [call("search", query="hive"), noting("Brandt", "queen"), HANDOFF, text]
    llm = ScriptedLLM(script)
    report = ResearchPack(folder, llm).run(QUESTION)
    assert report.answer == "Ada Brandt built it. [1]\n\n- A hive holds one queen. [2]"
    assert [c.file for c in report.citations] == ["lighthouse.md", "bees.txt"]
    seen = "".join(message.content for message in llm.requests[-1].messages)
    assert BUILT in seen and "paraffin" not in seen and not llm.requests[-1].tools


@pytest.mark.parametrize(
    "research",
    [
        ["It was Ada Brandt."],
        [HANDOFF],
        [[call("record_notes", passages=[1]), HANDOFF]],
        [[call("record_notes", passages=[99]), HANDOFF], noting("Brandt"), "Done."],
        [call("search", query=f"lighthouse {n}") for n in range(8)],
    ],
)
def test_any_sensible_use_of_the_tools_reaches_the_writer(folder, research):
    report = ResearchPack(folder, ScriptedLLM([*research, ANSWER])).run(QUESTION)
    assert [c.quote for c in report.citations] == [BUILT]


def test_empty_notes_mean_not_found(folder):
    llm = ScriptedLLM([call("record_notes", passages=[]), HANDOFF])
    assert ResearchPack(folder, llm).run(QUESTION).status == "not_found"


def test_citations_are_assigned_in_code_and_an_unsupported_sentence_is_left_out(folder):
    report = written(folder, "It burned paraffin [1]. It fell in 1950 [2]. Ada Brandt built it.[7]")
    assert report.answer == "It burned paraffin. [1] Ada Brandt built it. [2]"
    assert [c.quote for c in report.citations] == [LAMP, BUILT]
    assert report.omitted == ["It fell in 1950."]


def test_the_markdown_report_has_no_live_link_or_tag(folder):
    page = written(folder, "Ada Brandt built the lighthouse in 1874 ![a](b) <b>.").markdown()
    assert r"![a]\(b) \<b>" in page
    assert f"[1] lighthouse.md\n\n> {BUILT}" in page


@pytest.mark.parametrize(
    ("text", "quote", "answer"),
    [
        ("Dr. J. Moss dug the well. It is dry.", "Dr. J. Moss dug the well.", "Moss dug it."),
        ("Jobs:\n- Moss digs\n- Lee cooks", "- Moss digs", "Moss digs."),
        (
            "| who | job |\n|---|---|\n| Lee | cook |\n| Moss | dig |",
            "| Moss | dig |",
            "Moss digs.",
        ),
        ("Who: Lee; Job: cook\nWho: Moss; Job: dig", "Who: Moss; Job: dig", "Moss digs."),
        ("# Wells\nMoss dug\nNew Well. Lee cooks.", "Moss dug\nNew Well.", "Moss dug it."),
        ("李在做饭。莫斯挖了井。", "莫斯挖了井。", "莫斯挖了井。"),
    ],
)
def test_a_quote_is_one_sentence_item_or_row(text, quote, answer):
    index = VectorStoreIndex.from_documents([Document(text=text)])
    report = ResearchPack(index, ScriptedLLM([HANDOFF, answer, "Yes"])).run(
        "Who works at the well?"
    )
    assert [c.quote for c in report.citations] == [quote]


@pytest.mark.parametrize(
    ("response", "status", "told"),
    [
        ("yes", "answered", "one short sentence"),
        ("Be curt.", "answered", "Be curt."),
        ("No", "declined", ""),
    ],
)
async def test_a_review_comes_before_the_writing(folder, response, status, told):
    pack = guided(folder, KIND, ANSWER, review=True)
    handler = pack.start(QUESTION)
    async for event in handler.stream_events():
        if isinstance(event, ReviewRequest):
            assert (event.notes[0].quote, len(pack.llm.requests)) == (BUILT, 1)
            await handler.send_event(HumanResponseEvent(response=response))
    assert (await handler).status == status
    assert told in pack.llm.requests[-1].messages[-1].content


def test_a_run_that_failed_continues_without_repeating_a_model_call(folder, tmp_path):
    journal = tmp_path / "runs.db"
    with pytest.raises(InputError, match="script ends"):
        guided(folder, KIND, journal=journal).run(QUESTION, "r1")
    report = guided(folder, ANSWER, journal=journal).run(QUESTION, "r1")
    assert report.status == "answered"
    assert guided(folder, journal=journal).run(QUESTION, "r1") == report


def test_a_run_id_belongs_to_its_question_and_folder(folder, tmp_path):
    journal = tmp_path / "runs.db"
    guided(folder, KIND, ANSWER, journal=journal).run(QUESTION, "r1")
    other = shutil.copytree(folder, tmp_path / "other")
    for path, question in [(folder, "When was it built?"), (other, QUESTION)]:
        with pytest.raises(TreadleError, match="r1"):
            guided(path, journal=journal).run(question, "r1")


def test_an_empty_question_or_folder_is_refused(folder, tmp_path):
    with pytest.raises(InputError, match="0 characters"):
        guided(folder).run("  ")
    (tmp_path / "empty").mkdir()
    with pytest.raises(InputError, match="empty"):
        guided(tmp_path / "empty")


def test_a_real_model_answers_with_a_real_quote(folder):
    llm = LocalLLM("HuggingFaceTB/SmolLM2-135M-Instruct", threads=1)
    report = ResearchPack(folder, llm).run(QUESTION)
    assert "Ada Brandt" in report.answer
    assert report.citations[0].quote == BUILT


def test_a_copy_of_the_pack_runs_on_public_names(folder, tmp_path):
    copy = shutil.copytree(Path(research.__file__).parent, tmp_path / "mine")
    for file in copy.glob("*.py"):
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("treadle"):
                assert node.module == "treadle"
                assert {alias.name for alias in node.names} <= {*treadle.__all__}
    program = f"""
from mine import ResearchPack
from treadle.testing import ScriptedLLM
llm = ScriptedLLM(["Done.", {ANSWER!r}])
print(ResearchPack("documents", llm, "runs.db").run({QUESTION!r}).status)
"""
    assert subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path) == b"answered\n"


def test_prose_with_colons_is_not_taken_for_a_row():
    text = "Moss (Welsh: Mwsg; Irish: Caonach) cooks. Lee dug the well."
    index = VectorStoreIndex.from_documents([Document(text=text)])
    report = ResearchPack(index, ScriptedLLM([HANDOFF, "Lee dug it."])).run("Who dug the well?")
    assert report.citations[0].quote == "Lee dug the well."

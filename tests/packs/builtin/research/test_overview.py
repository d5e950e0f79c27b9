import re

import pytest

from treadle import (
    Document,
    HumanResponseEvent,
    MockEmbedding,
    ModelError,
    ResearchPack,
    VectorStoreIndex,
)
from treadle.packs.builtin.research import ReviewRequest
from treadle.testing import ScriptedLLM

FILES = {
    "bees.txt": "A hive holds one queen and many workers. Workers live for six weeks.",
    "coast/lighthouse.md": "# Skerry Light\n\nThe lighthouse was built in 1874 by Ada Brandt.",
    "judgment.md": "The court gave summary judgment for the harbour in 1902.",
}
BEES, LIGHTHOUSE, JUDGMENT = FILES
GISTS = ["A hive has one queen.", "Ada Brandt built the lighthouse.", "The harbour won in court."]


def indexed(documents):
    return VectorStoreIndex.from_documents(documents, embed_model=MockEmbedding(16))


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    folder = tmp_path_factory.mktemp("documents")
    (folder / "coast").mkdir()
    for name, text in FILES.items():
        (folder / name).write_text(text)
    index = indexed([])
    index.sync(folder)
    return index


def covered(index, question):
    """The files that an overview cites; None if the question went to search."""
    report = ResearchPack(index, ScriptedLLM(lambda _: "Not stated")).run(question)
    return [c.file for c in report.citations] if "This covers" in report.answer else None


@pytest.mark.parametrize(
    "question",
    [
        "summarize these documents",
        "Summarise.",
        "TL;DR",
        "Can you give me a high-level overview of this folder, please?",
        "What are these files about?",
        "What's in here? Sum it all up in 3 bullet points.",
        "What's in this folder?",
        "What are the main themes across the papers?",
        "What topics are covered?",
        "Tell me about these documents",
        "Summarize my notes for a new colleague",
        "Write a one-paragraph summary of everything.",
    ],
)
def test_there_are_many_ways_to_ask_for_an_overview(index, question):
    assert covered(index, question) == list(FILES)


@pytest.mark.parametrize(
    ("question", "files"),
    [
        ("Summarize coast/lighthouse.md", [LIGHTHOUSE]),
        ("What is in lighthouse.md?", [LIGHTHOUSE]),
        ("What is Skerry Light about?", [LIGHTHOUSE]),
        ("Give an overview of the coast folder", [LIGHTHOUSE]),
        ("summarize the bees file", [BEES]),
        ("Summarize bees.txt and judgment.md for a child", [BEES, JUDGMENT]),
    ],
)
def test_an_overview_may_be_of_named_files(index, question, files):
    assert covered(index, question) == files


@pytest.mark.parametrize(
    "question",
    [
        "What is summary judgment?",
        "Who wrote the summary?",
        "When was the overview of the documents written?",
        "What does the summary say about the harbour?",
        "What does the overview say about bees?",
        "What do the documents say about bees?",
        "What is in the lighthouse?",
        "What is the main point of a queen?",
        "How many pages does the summary have?",
        "Summarize missing.pdf",
    ],
)
def test_other_questions_go_to_search(index, question):
    assert covered(index, question) is None


def test_a_small_models_line_is_checked_against_its_own_file(index):
    llm = ScriptedLLM([GISTS[0], "The lighthouse was built in 1902.", GISTS[2]])
    report = ResearchPack(index, llm, guided=True).run("Summarize these documents")
    assert report.answer.splitlines() == [
        "- bees.txt: A hive has one queen. [1]",
        '- coast/lighthouse.md: "The lighthouse was built in 1874 by Ada Brandt." [2]',
        "- judgment.md: The harbour won in court. [3]",
        "",
        "This covers the text of all 3 files.",
    ]
    assert report.omitted == ["The lighthouse was built in 1902."]
    assert all(citation.quote in FILES[citation.file] for citation in report.citations)
    assert report.usage.completion_tokens > 0


def test_a_strong_model_writes_it_in_one_call(index):
    llm = ScriptedLLM([f"{GISTS[1]} It cost 900 pounds. {GISTS[0]}"])
    report = ResearchPack(index, llm).run("Give me an overview")
    assert report.answer.startswith(f"{GISTS[1]} [1] {GISTS[0]} [2]\n")
    assert report.omitted == ["It cost 900 pounds."]


@pytest.mark.parametrize("guided", [True, False])
@pytest.mark.parametrize(
    ("files", "sentences", "coverage"),
    [(1, 3000, "excerpts from 0.txt."), (1000, 1, r"excerpts from \d+ of the 1,000 files.")],
)
def test_the_work_is_bounded_and_spread_over_everything(guided, files, sentences, coverage):
    def text(file):
        return " ".join(f"Sample {file + n} was weighed at the dock." for n in range(sentences))

    index = indexed(Document(text=text(n), metadata={"file": f"{n}.txt"}) for n in range(files))
    llm = ScriptedLLM(lambda _: "Not stated")
    report = ResearchPack(index, llm, guided=guided).run("summarize these documents")
    assert len(llm.requests) <= 6
    read = sum(len(request.messages[-1].content) for request in llm.requests)
    assert read < (4000 if guided else 45_000)
    assert re.search(coverage, report.answer)
    assert max(int(c.quote.split()[1]) for c in report.citations) > files * sentences / 2


def test_a_resumed_overview_pays_for_no_line_twice(index, tmp_path):
    def down(_):
        raise ModelError("The model is down.")

    def run(*replies):
        pack = ResearchPack(index, ScriptedLLM(replies), tmp_path / "runs.db", guided=True)
        return pack.run("summarize", run_id="overview")

    with pytest.raises(ModelError):
        run(GISTS[0], down)
    report = run(*GISTS[1:])
    assert all(gist in report.answer for gist in GISTS)
    assert run() == report


async def test_an_overview_waits_for_review(index):
    handler = ResearchPack(index, ScriptedLLM([]), review=True, guided=True).start("summarize")
    async for event in handler.stream_events():
        if isinstance(event, ReviewRequest):
            assert {note.file for note in event.notes} == set(FILES)
            await handler.send_event(HumanResponseEvent(response="no"))
    assert (await handler).status == "declined"


def test_pages_that_the_user_numbered_as_text_are_read_in_order():
    pages = {"10": "The keeper left in 1931.", "2": "The lamp was lit in 1874.", None: "A preface."}
    index = indexed([Document(text=t, metadata={"file": "a", "page": p}) for p, t in pages.items()])
    report = ResearchPack(index, ScriptedLLM(lambda _: "Not stated")).run("Summarize.")
    assert [citation.page for citation in report.citations] == [None, 2, 10]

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
from treadle.testing import ScriptedLLM, call

from ....retrieval.answering import reader, sent

FILES = {
    "bees.txt": "A hive holds one queen and many workers. Workers live for six weeks.",
    "coast/lighthouse.md": "# Skerry Light\n\nThe lighthouse was built in 1874 by Ada Brandt.",
    "judgment.md": "The court gave summary judgment for the harbour in 1902.",
}
BEES, LIGHTHOUSE, JUDGMENT = FILES
GISTS = [
    "A hive has one queen.",
    "Ada Brandt built the lighthouse.",
    "The court gave judgment in 1902.",
]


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


def small(answer="Not stated", scope="all"):
    return ScriptedLLM(reader(answer, kind="an overview", scope=scope))


def strong(answer="Not stated", **scope):
    return ScriptedLLM(reader(answer, lambda _: call("overview", **{"names": []} | scope)))


@pytest.mark.parametrize(
    ("scope", "files"),
    [
        ("all", list(FILES)),
        ("coast/lighthouse.md", [LIGHTHOUSE]),
        ("Lighthouse.md", [LIGHTHOUSE]),
        ("Skerry Light", [LIGHTHOUSE]),
        ("coast", [LIGHTHOUSE]),
        ("bees; judgment.md", [BEES, JUDGMENT]),
    ],
)
def test_an_overview_is_of_the_files_that_the_model_names(index, scope, files):
    report = ResearchPack(index, small(scope=scope), guided=True).run(f"Sum up {scope}")
    assert [citation.file for citation in report.citations] == files


def test_a_name_that_the_user_did_not_give_is_ignored(index):
    report = ResearchPack(index, small(scope="a.txt; 2021"), guided=True).run("What is here?")
    assert len(report.citations) == len(FILES)


def test_a_subject_that_is_no_file_is_searched_for(index):
    llm = small("Workers live for six weeks.", scope="life of workers")
    report = ResearchPack(index, llm, guided=True).run("Summarize the life of workers")
    assert report.answer == "Workers live for six weeks. [1]"


def test_a_strong_model_is_told_when_no_file_has_the_name(index):
    llm = ScriptedLLM([call("overview", names=["missing.pdf"]), "Enough.", "Not stated"])
    assert ResearchPack(index, llm).run("Summarize missing.pdf").status == "not_found"
    assert "No file or subfolder" in sent(llm)[1]


@pytest.mark.parametrize("guided", [True, False])
def test_everything_is_read_on_request(guided):
    sentences = [f"Sample {n} was weighed at the dock." for n in range(1200)]
    index = indexed([Document(text=" ".join(sentences), metadata={"file": "a.txt"})])
    llm = small(scope="all; in full") if guided else strong(in_full=True)
    report = ResearchPack(index, llm, guided=guided).run("Read every page and sum it up")
    read = "".join(sent(llm))
    assert all(sentence in read for sentence in sentences)
    assert report.answer.endswith("This covers the text of a.txt.")
    assert len(report.citations) <= 12


def test_a_small_models_line_is_checked_against_its_own_file(index):
    llm = small([GISTS[0], "The lighthouse was built in 1902.", GISTS[2]])
    report = ResearchPack(index, llm, guided=True).run("Summarize these documents")
    assert report.answer.splitlines() == [
        "- bees.txt: A hive has one queen. [1]",
        '- coast/lighthouse.md: "The lighthouse was built in 1874 by Ada Brandt." [2]',
        "- judgment.md: The court gave judgment in 1902. [3]",
        "",
        "This covers the text of all 3 files.",
    ]
    assert report.omitted == ["The lighthouse was built in 1902."]
    assert all(citation.quote in FILES[citation.file] for citation in report.citations)
    assert report.usage.completion_tokens > 0


def test_a_strong_model_writes_it_in_one_call(index):
    llm = strong(f"{GISTS[1]} It cost 900 pounds. {GISTS[0]}")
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
    llm = small() if guided else strong()
    report = ResearchPack(index, llm, guided=guided).run("summarize these documents")
    assert len(llm.requests) <= 9
    read = sum(len(request.messages[-1].content) for request in llm.requests[1:])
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
        run("an overview", "an overview", "all", GISTS[0], down)
    report = run(*GISTS[1:])
    assert all(gist in report.answer for gist in GISTS)
    assert run() == report


async def test_an_overview_waits_for_review(index):
    handler = ResearchPack(index, small(), review=True, guided=True).start("summarize")
    async for event in handler.stream_events():
        if isinstance(event, ReviewRequest):
            assert {note.file for note in event.notes} == set(FILES)
            await handler.send_event(HumanResponseEvent(response="no"))
    assert (await handler).status == "declined"


def test_pages_that_the_user_numbered_as_text_are_read_in_order():
    pages = {"10": "The keeper left in 1931.", "2": "The lamp was lit in 1874.", None: "A preface."}
    index = indexed([Document(text=t, metadata={"file": "a", "page": p}) for p, t in pages.items()])
    report = ResearchPack(index, strong()).run("Summarize.")
    assert [citation.page for citation in report.citations] == [None, 2, 10]

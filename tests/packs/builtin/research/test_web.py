import pytest

from treadle import (
    Document,
    GoogleGenAI,
    InputError,
    MockEmbedding,
    ModelUnavailableError,
    ResearchPack,
    VectorStoreIndex,
    WebSearchError,
)
from treadle.testing import ScriptedLLM, call

from ....retrieval.answering import reader

QUESTION = "What is the history of the Skerry lighthouse?"
BUILT = "The Skerry lighthouse was built in 1874."
AUTOMATED = "The Skerry lighthouse was automated in 1987."
URL = "https://lights.example/skerry"


@pytest.fixture
def index():
    document = Document(text=BUILT, metadata={"file": "coast.md"})
    return VectorStoreIndex.from_documents([document], embed_model=MockEmbedding(8))


def finish(gemini, notes, text):
    gemini.says(gemini.call("record_notes", passages=notes))
    gemini.says(gemini.call("handoff", to_agent="WriteAgent"))
    gemini.says(text)


def test_the_report_cites_files_with_quotes_and_web_pages_without(gemini, index):
    gemini.says(f"{AUTOMATED} Its keeper was Olaf.", sources={AUTOMATED: URL})
    finish(gemini, [1, 2], f"{BUILT} {AUTOMATED} Its keeper was Olaf.")
    report = ResearchPack(index, "gemini:gemini-2.5-flash", web=True).run(QUESTION)
    assert report.answer == f"{BUILT} [1] {AUTOMATED} [2]"
    assert report.omitted == ["Its keeper was Olaf."]
    file, page = report.citations
    assert (file.file, file.quote, file.url) == ("coast.md", BUILT, None)
    assert (page.file, page.url, page.quote, page.summary) == (URL, URL, "", AUTOMATED)
    assert f"[2] lights.example, {URL}\n\nIn the model's words: {AUTOMATED}" in report.markdown()
    searching = ["googleSearch" in str(request.get("tools")) for request in gemini.requests]
    assert searching == [True, False, False, False]
    assert report.usage.prompt_tokens == 400


def test_the_model_may_search_again_and_that_is_counted_once(gemini, index):
    gemini.says("I found nothing.")
    gemini.says(gemini.call("search_web", query="Skerry automation"))
    gemini.says(AUTOMATED, sources={AUTOMATED: URL})
    finish(gemini, [2], AUTOMATED)
    report = ResearchPack(index, GoogleGenAI(), web=True).run(QUESTION)
    assert [citation.url for citation in report.citations] == [URL]
    assert report.usage.prompt_tokens == 100 * len(gemini.requests) == 600


def test_a_statement_with_no_web_address_is_no_note(gemini, index):
    gemini.says(AUTOMATED, sources={AUTOMATED: "javascript://alert/1"})
    finish(gemini, [1], AUTOMATED)
    report = ResearchPack(index, GoogleGenAI(), web=True).run(QUESTION)
    assert (report.status, report.citations) == ("not_found", [])
    assert "or on the web" in report.answer


def test_a_failed_search_stops_the_run_which_then_resumes(gemini, index, tmp_path):
    pack = ResearchPack(index, GoogleGenAI(max_retries=0), tmp_path / "runs.db", web=True)
    gemini.fails(503, "Busy")
    with pytest.raises(ModelUnavailableError):
        pack.run(QUESTION, run_id="r")
    gemini.says(AUTOMATED, sources={AUTOMATED: URL})
    gemini.fails(503, "Busy")
    with pytest.raises(ModelUnavailableError):
        pack.run(QUESTION, run_id="r")
    finish(gemini, [2], AUTOMATED)
    report = pack.run(QUESTION, run_id="r")
    assert (report.citations[0].url, report.usage.prompt_tokens) == (URL, 400)


def test_a_key_alone_names_no_provider(web, gemini, index):
    with pytest.raises(InputError, match="No search provider is named"):
        ResearchPack(index, ScriptedLLM([]), web=True)
    with pytest.raises(InputError, match="No search provider is named"):
        ResearchPack(index, GoogleGenAI(), web=True, guided=True)


def test_a_provider_in_the_environment_is_not_used_without_web(web, index, monkeypatch):
    monkeypatch.setenv("TREADLE_SEARCH", web.named("brave"))
    assert ResearchPack(index, ScriptedLLM(["Enough.", BUILT])).run(QUESTION).status == "answered"
    assert web.requests == []


def test_a_providers_snippet_is_quoted_and_no_search_is_repeated(web, index, tmp_path):
    def down(_):
        raise ModelUnavailableError("Later")

    web.pages = [(URL, "Lights", f"Welcome aboard. {AUTOMATED}")]
    again = call("search_web", query="Skerry automation")
    llm = ScriptedLLM([again, down, "Enough.", f"{AUTOMATED} Its keeper was Olaf."])
    pack = ResearchPack(index, llm, tmp_path / "runs.db", search=web.named("tavily"))
    web.fails(432)
    for error in (WebSearchError, ModelUnavailableError):
        with pytest.raises(error):
            pack.run(QUESTION, run_id="r")
    report = pack.run(QUESTION, run_id="r")
    assert [request["query"] for request in web.requests] == [QUESTION] * 2 + ["Skerry automation"]
    assert (report.answer, report.omitted) == (f"{AUTOMATED} [1]", ["Its keeper was Olaf."])
    assert [(c.url, c.title, c.quote) for c in report.citations] == [(URL, "Lights", AUTOMATED)]
    assert not any(web.key.encode() in file.read_bytes() for file in tmp_path.iterdir())


def test_a_guided_team_reads_only_the_likely_snippets(web, index):
    web.pages = [(f"{URL}/{n}", "", f"The Skerry lighthouse has {n} rooms.") for n in range(3)]
    web.pages += [("https://b.example", "Bread", "Yeast makes dough rise."), (URL, "", AUTOMATED)]
    llm = ScriptedLLM(reader(AUTOMATED))
    pack = ResearchPack(index, llm, guided=True, search=web.named("searxng"))
    report = pack.run("When was the Skerry lighthouse automated?")
    assert [(c.source, c.quote) for c in report.citations] == [(URL, AUTOMATED)]
    assert "Yeast" not in str(llm.requests)
    web.pages = []
    assert "or on the web" in pack.run("Who painted the Mona Lisa?").answer


def test_many_passages_from_files_leave_room_in_the_notes_for_the_web(gemini):
    document = Document(text="Skerry shines. " + " ".join(f"Lamp {n} shone." for n in range(60)))
    index = VectorStoreIndex.from_documents([document], embed_model=MockEmbedding(8))
    gemini.says(AUTOMATED, sources={AUTOMATED: URL})
    gemini.says("I have enough.")
    gemini.says(AUTOMATED)
    report = ResearchPack(index, GoogleGenAI(), web=True).run(QUESTION)
    assert [citation.url for citation in report.citations] == [URL]

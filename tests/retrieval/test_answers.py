import pytest

from treadle import (
    Answerer,
    Context,
    Document,
    Passage,
    ResearchEngine,
    StartEvent,
    StopEvent,
    VectorStoreIndex,
    Wording,
    Workflow,
    step,
)
from treadle.testing import ScriptedLLM, check_recovery

from .answering import hits, reader, sent

DOGS = "Tenants may not keep a dog in the flat."
FUEL = "Orta spent 3,500 euros on fuel in 2020."
MORE_FUEL = "Orta spent 4,200 euros on fuel in 2021."
SUM = "SELECT SUM(fare) FROM trips WHERE port = 'Pella'"


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    folder = tmp_path_factory.mktemp("documents")
    (folder / "lease.txt").write_text(f"The rent is due on the first day of the month. {DOGS}")
    (folder / "fuel.txt").write_text(f"{FUEL} {MORE_FUEL}")
    rows = "".join(f"{n},{('Pella', 'Omegna')[n % 2]},0.10\n" for n in range(300))
    (folder / "trips.csv").write_text(f"trip,port,fare\n{rows}")
    index = VectorStoreIndex.from_documents([])
    index.sync(folder)
    return index


def asked(index, question, answer="", guided=True, **replies):
    llm = ScriptedLLM(reader(answer, **replies))
    return ResearchEngine(index, llm, guided=guided).query(question)


def test_an_answer_is_said_once_and_cited(index):
    response = asked(index, "What did Orta spend on fuel in 2020?", f"{FUEL} So it was 3,500.")
    assert str(response) == FUEL
    assert [(c.file, c.quote) for c in response.citations] == [("fuel.txt", FUEL)]


def test_a_response_that_was_changed_is_checked_again(index):
    response = asked(index, "What did Orta spend on fuel in 2020?", FUEL)
    response.response = "Orta spent 9,000 euros on fuel."
    assert response.citations == []


def test_a_verdict_comes_first_and_rests_on_the_documents_words(index):
    replies = {"kind": "yes or no", "quote": "Tenants may not keep a dog", "verdict": "No"}
    assert str(asked(index, "Can I keep a dog?", **replies)) == f'No. "{DOGS}"'


def test_a_draft_that_its_source_denies_gives_way_to_the_passage(index):
    draft = "Tenants may keep a dog."
    response = asked(index, "What may tenants keep?", draft, picked="a parrot", quote=DOGS)
    assert (str(response), response.cited.unsupported) == (f'"{DOGS}"', [draft])


@pytest.mark.parametrize("draft", ["What did Orta spend on fuel in 2020?", "Orta spent nothing."])
def test_after_a_failed_draft_a_few_words_of_the_closest_passages_answer(index, draft):
    question = "What did Orta spend on fuel in 2020?"
    assert str(asked(index, question, draft, picked="3,500 euros")) == "3,500 euros."
    assert asked(index, question, draft, picked="Not stated", quote=FUEL).citations == []


async def test_a_draft_from_memory_stands_only_if_a_search_confirms_it():
    read, more = (Passage.all_in(hit) for hit in hits(FUEL, MORE_FUEL))

    async def search(_):
        return more

    for draft, cited in [(MORE_FUEL, more), (MORE_FUEL.replace("4,200", "4,300"), [])]:
        answerer = Answerer(ScriptedLLM(reader(draft)), guided=True)
        assert (await answerer.answer("And later?", read, search=search)).passages == cited


@pytest.mark.parametrize(
    ("question", "draft"),
    [
        ("What did Orta spend on fuel in 2019?", "Orta spent 3,500 euros on fuel in 2019."),
        ("What did Brenta spend on fuel in 2020?", "Brenta spent 3,500 euros on fuel in 2020."),
        ("What did Orta spend on rope?", "The passages do not mention rope."),
    ],
)
def test_a_neighbours_figure_is_not_given_for_one_that_is_absent(index, question, draft):
    response = asked(index, question, draft)
    assert (response.cited.text, response.citations) == ("", [])
    assert "Nothing was found" in str(response)


def test_arithmetic_is_done_in_code_on_the_passages_numbers(index):
    replies = {
        "kind": "a calculation",
        "expression": ["4300 - 3500", "4200 - 3500"],
        "worded": "Fuel rose by 900 euros.",
    }
    found = asked(index, "By how much did Orta's fuel costs rise?", **replies).cited
    assert (found.text, found.working) == ("700 [1][2]", "4200 - 3500 = 700")


def test_a_strong_model_writes_its_arithmetic_in_the_answer(index):
    draft = "Fuel rose by <<4200 - 3500>> euros. Rope cost <<8731 + 12>> euros."
    found = asked(index, "By how much did Orta's fuel costs rise?", draft, guided=False).cited
    assert found.text == "Fuel rose by 700 euros. [1][2]"
    assert len(found.unsupported) == 1


@pytest.mark.parametrize("guided", [True, False])
def test_a_total_is_of_all_of_a_tables_rows(index, guided):
    replies = {"sql": ["DELETE FROM trips", SUM], "worded": "Pella took 15.00 in fares."}
    found = asked(index, "What are Pella's total fares?", guided=guided, **replies).cited
    assert (found.text, found.working) == ("Pella took 15.00 in fares. [1]", SUM)
    assert [citation.file for citation in found.citations] == ["trips.csv"]


@pytest.mark.parametrize("sql", ["SELECT nothing FROM trips", ""])
def test_a_total_is_never_read_off_a_few_rows(index, sql):
    replies = {"kind": "a calculation", "sql": sql, "expression": "0.10 + 0.10", "worded": "0.2"}
    assert asked(index, "What are Pella's total fares?", "0.10", **replies).cited.text == ""


def test_a_chat_restates_a_follow_up(index):
    question = "What did Orta spend on fuel in 2021?"
    llm = ScriptedLLM(reader([FUEL, MORE_FUEL], restated=question))
    chat = ResearchEngine(index, llm, guided=True).as_chat_engine()
    chat.chat("What did Orta spend on fuel in 2020?")
    reply = chat.chat("and in 2021?")
    assert (reply.metadata["searched_for"], reply.citations[0].quote) == (question, MORE_FUEL)
    assert len(chat.chat_history) == 4


async def test_a_response_survives_a_crash_in_a_step():
    index = VectorStoreIndex.from_documents([Document(text=FUEL), Document(text=DOGS)])

    class Asking(Workflow):
        @step
        async def ask(self, ctx: Context, ev: StartEvent) -> StopEvent:
            engine = ResearchEngine(index, ScriptedLLM(reader(FUEL)), guided=True)
            return StopEvent(result=await engine.aquery("What did Orta spend on fuel in 2020?"))

    assert await check_recovery(Asking, observe=lambda response, _: response.cited)


async def test_the_model_is_asked_only_where_the_entailment_model_is_unsure():
    llm = ScriptedLLM(reader(judged="Yes"))
    text = "Der Leuchtturm wurde 1874 von Ada Brandt gebaut."
    passages = [each for hit in hits(text, DOGS) for each in Passage.all_in(hit)]
    drafts = ["Ada Brandt baute den Leuchtturm.", "Ada Brand baute ihn.", "Tenants may keep a dog."]
    found = await Answerer(llm).check("\n".join([DOGS, *drafts]), passages)
    assert found.unsupported == drafts[1:]
    assert len(llm.requests) == 1


async def test_passages_are_dropped_from_the_end_to_fit_the_window():
    llm = ScriptedLLM(reader(FUEL), context_window=1500)
    passages = [p for hit in hits(FUEL, *[DOGS] * 400) for p in Passage.all_in(hit)]
    assert (await Answerer(llm, guided=True).answer("Fuel in 2020?", passages)).passages
    assert 0 < sent(llm)[0].count(DOGS) < 200


@pytest.mark.parametrize(
    ("text", "is_refusal"),
    [
        ("Not stated", True),
        ("The text does not say who built it.", True),
        ("I cannot answer that from the notes.", True),
        ("No, you cannot claim it.", False),
        ("The lease does not allow pets.", False),
    ],
)
def test_a_refusal_is_told_by_its_meaning(text, is_refusal):
    assert Wording(text).is_refusal is is_refusal

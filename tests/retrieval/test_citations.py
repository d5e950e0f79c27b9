import pytest

from treadle import NodeWithScore, Response, TextNode, Wording, cite
from treadle.models.providers.local import entailment
from treadle.retrieval.citations import cite as citations
from treadle.retrieval.citations.passages import Passage
from treadle.retrieval.citations.sources import Sources

TABLE = """(in millions)

| Item | 2023 | 2022 |
|---|---|---|
| Revenue | 8,802 | 7,100 |
| Net income | (500) | 320 |
| Capital expenditure | (1,577) | (1,200) |"""
FIRM = "Ada Brandt founded the firm. Bo Li runs it. Fuel costs 12 pounds. Mooring costs 18 pounds."


def hit(text, file="notes.txt", **about):
    return NodeWithScore(node=TextNode(text=text, metadata={"file": file, **about}))


def quotes(answer, *sources, question=""):
    hits = [hit(each) if isinstance(each, str) else each for each in sources]
    return [citation.quote for citation in cite(answer, hits, question).citations]


@pytest.mark.parametrize(
    ("source", "same", "different"),
    [
        ("The drug is not safe.", "The drug is unsafe.", "The drug is safe."),
        ("The drug is safe for children.", "Children can safely take the drug.", "It is not safe."),
        ("It is a myth that bats are blind.", "Bats are not blind.", "Bats are blind."),
        ("The balance was -500.", "The balance was (500).", "The balance was 500."),
        ("The balance was (500).", "The balance was -500.", "The balance was 500."),
        ("The balance was 500.", "The balance stood at 500.", "The balance was -500."),
        ("Item: Sales; Change: -27", "Sales fell by 27.", "Sales rose by 27."),
        ("The dose is 1,5 mg.", "The dose is 1.5 mg.", "The dose is 15 mg."),
        ("The dose is 15 mg.", "The dose is 15mg.", "The dose is 15 g."),
        ("It has 1,874 rooms.", "It has 1874 rooms.", "It has 1.874 rooms."),
        ("It has twelve rooms.", "It has 12 rooms.", "It has 21 rooms."),
        ("It cost $3 million.", "It cost $3,000,000.", "It cost $3 billion."),
        ("It cost $3 million.", "It cost $3m.", "It cost £3 million."),
        ("Austria won the cup.", "The cup went to Austria.", "Australia won the cup."),
        ("She lives in Austria.", "Her home is in AUSTRIA.", "She lives in Australia."),
        ("We tested GPT-4o.", "GPT-4o was tested.", "We tested GPT-4."),
        ("We tested GPT-4.", "GPT-4 was tested.", "We tested GPT-4o."),
        ("It needs version 1.2.3.", "Version 1.2.3 is needed.", "It needs version 1.3.2."),
        ("It opened in 2007.", "It was opened in 2007.", "It opened in 2017."),
        ("It opened on 2023-12-05.", "It opened on Dec. 5, 2023.", "It opened on May 12, 2023."),
        ("Sales rose in fiscal 2023.", "Sales rose in FY2023.", "Sales rose in FY2022."),
        ("Acme bought Bolt.", "Bolt was bought by Acme.", "Bolt bought Acme."),
        ("José's boat sank.", "The boat of Jose sank.", "The boat of Josef sank."),
        ("He left the United States.", "He left the U.S.", "He left the UK."),
        ("The tide turns at noon.", "According to the text, it turns at noon.", "It never turns."),
        (TABLE, "Revenue was $8,802 million in 2023.", "Revenue was $8,802 million in 2022."),
        (TABLE, "Revenue was $8.802 billion in 2023.", "Revenue was $8,802 billion in 2023."),
        (TABLE, "Net income was -$500 million in 2023.", "Net income was $500 million in 2023."),
        (TABLE, "Capital expenditure was $1,577 million.", "Revenue was $320 million in 2022."),
        ("Das Mittel ist nicht sicher.", "Das Mittel ist nicht sicher.", "Das Mittel ist sicher."),
        ("İlaç güvenli değil.", "İlaç güvenli değil", "İlaç güvenli."),
        ("Dawa si salama kabisa.", "Dawa si salama kabisa.", "Dawa ni salama kabisa."),
        ("दवा सुरक्षित नहीं है।", "दवा सुरक्षित नहीं है।", "दवा सुरक्षित है।"),
        ("この薬は安全ではない。", "この薬は安全ではない。", "この薬は安全。"),
        ("港口周日不开放。", "港口周日不开放。", "港口周日开放。"),
    ],
)
def test_a_respelling_is_supported_and_a_difference_is_not(source, same, different):
    assert len(quotes(same, source)) == 1
    assert cite(different, [hit(source)]).unsupported == [different]


@pytest.mark.parametrize(
    ("source", "question", "right", "wrong"),
    [
        (FIRM, "Who founded the firm?", "Ada Brandt", "Bo Li"),
        (FIRM, "Who founded the firm?", "**Ada Brandt**", "**Bo Li**"),
        (FIRM, "What does mooring cost?", "18 pounds.", "12 pounds."),
        (TABLE, "What was revenue in 2022?", "7,100", "320"),
        (TABLE, "What was revenue in 2022?", "$7,100 million", "$8,802 million"),
        ("The drug is not safe.", "Is the drug safe or not safe?", "Not safe", "Safe"),
        ("Dogs are not allowed on board.", "Are dogs allowed on board?", "No.", "Yes."),
        ("Dogs are allowed on board.", "Are dogs allowed on board?", "Yes.", "No."),
        ("Dogs are banned.", "Are dogs allowed?", "No, dogs are banned.", "Yes, dogs are banned."),
        (
            "Dogs are welcome.",
            "Are dogs welcome?",
            "Yes. Dogs are welcome.",
            "No. Dogs are welcome.",
        ),
        (
            "Ada Brandt gründete die Firma. Bo Li ist Koch.",
            "Wer gründete die Firma?",
            "Ada Brandt",
            "Bo Li",
        ),
    ],
)
def test_a_short_answer_is_read_with_its_question(source, question, right, wrong):
    assert len(quotes(right, source, question=question)) == 1
    assert quotes(wrong, source, question=question) == []


def test_support_may_span_a_pronoun_a_list_or_two_documents():
    life = ["Ada Brandt is an engineer.", "She founded the firm in 1990."]
    assert quotes("Ada Brandt founded the firm in 1990.", " ".join(["It rains.", *life])) == life
    rules = "You must not bring:\n\n- knives\n- fireworks\n- glass bottles"
    assert quotes("You must not bring fireworks.", rules) == ["You must not bring:", "- fireworks"]
    assert quotes("You can bring fireworks.", rules) == []
    both = ["Tides is an album by Winner.", "Winner is a band from Seoul."]
    hits = [hit(text, f"{n}.txt") for n, text in enumerate(both)]
    assert quotes("Tides is an album by a band from Seoul.", *hits) == both


def test_a_name_may_come_from_the_file_or_title_but_not_from_the_question():
    text, answer = "The company has 900 staff.", "Acme has 900 staff."
    assert quotes(answer, hit(text, "ACME_2023_10K.pdf")) == [text]
    assert quotes(answer, hit(text, title="Acme")) == [text]
    assert quotes(answer, hit(text, title="Bolt"), question="How many staff has Acme?") == []


def test_the_parts_of_the_check_work_alone():
    sources = Sources(Passage.all_in(hit(FIRM)))
    assert sources.lacking("It was Ada Brand who paid 18 or 19 pounds.") == ["Brand", "19"]
    [passage] = sources.carrying("Mooring is free.")
    assert "ooring" in passage.quote


def test_a_response_is_checked_once_until_it_changes(monkeypatch):
    response = Response("The firm was founded by Ada Brandt.", [hit(FIRM)])
    first = response.cited
    with monkeypatch.context() as patch:
        patch.setattr(citations, "Sources", None)
        assert response.cited == first
    response.response = "The firm was founded by Bo Li."
    assert (len(first.citations), response.citations) == (1, [])


def test_the_entailment_model_gives_what_its_float_weights_give_at_any_distance():
    premise = (
        "Boats wait outside the harbour in the rain. " * 18 + "Mooring costs 18 pounds a night."
    )
    found = entailment.infer(premise, "It costs 18 pounds a night.")
    assert found.entailment == pytest.approx(0.938, abs=0.02)


def test_wording_compares_whole_terms():
    source = Wording("In Austria, GPT-4o cost José 1,874 euros in twelve days.")
    assert Wording("It cost Jose's firm 1874 in 12 days.").specifics <= source.terms
    made_up = Wording("In Australia, GPT-4 cost -12.").specifics - source.terms
    assert made_up == {"australia", "gpt4", "-12"}


def test_a_number_is_not_borrowed_from_a_neighbouring_sentence():
    source = "There were 1,388 married couples. The average household size was 3.07."
    assert quotes("The average household size was 1,388.", source) == []
    assert quotes("1,388", source, question="What was the average household size?") == []

from types import SimpleNamespace

import pytest

from treadle import (
    BaseRetriever,
    CorrectnessEvaluator,
    FaithfulnessEvaluator,
    InputError,
    NodeWithScore,
    RetrieverEvaluator,
    Settings,
    SimilarityPostprocessor,
    StreamingResponse,
    TextNode,
)
from treadle.testing import ScriptedLLM

METRICS = ["hit_rate", "mrr", "precision", "recall", "ap", "ndcg"]
BUILT = "The Skerry lighthouse was built in 1871."


class Letters(BaseRetriever):
    """Finds a chunk for each letter of the query."""

    def _retrieve(self, query_bundle):
        return [
            NodeWithScore(node=TextNode(id_=letter, text=letter.upper()), score=1 / rank)
            for rank, letter in enumerate(query_bundle.query_str, 1)
        ]


@pytest.mark.parametrize("expected", [["a"], ["d", "b"], ["z"], list("bcuvwx")])
def test_a_ranking_is_measured_as_llama_index_measures_it(expected):
    theirs = pytest.importorskip("llama_index.core.evaluation.retrieval.metrics").METRIC_REGISTRY
    evaluator = RetrieverEvaluator.from_metric_names(METRICS, retriever=Letters())
    result = evaluator.evaluate(query="abcd", expected_ids=expected)
    assert result.retrieved_texts == list("ABCD")
    assert result.metric_vals_dict == pytest.approx(
        {name: theirs[name]().compute("", expected, list("abcd")).score for name in METRICS}
    )


async def test_a_dataset_is_scored_after_the_postprocessors():
    evaluator = RetrieverEvaluator.from_metric_names(
        ["mrr"], retriever=Letters(), node_postprocessors=[SimilarityPostprocessor(0.5)]
    )
    dataset = SimpleNamespace(queries={1: "abc", 2: "abc"}, relevant_docs={1: ["b"], 2: ["c"]})
    results = await evaluator.aevaluate_dataset(dataset)
    assert [result.metric_vals_dict for result in results] == [{"mrr": 0.5}, {"mrr": 0}]


def test_wrong_arguments_name_the_fix():
    with pytest.raises(InputError, match="hit_rate"):
        RetrieverEvaluator.from_metric_names(["hits"], retriever=Letters())
    with pytest.raises(InputError, match="a list"):
        RetrieverEvaluator(["mrr"], Letters()).evaluate("abc", "a")
    with pytest.raises(InputError, match="contexts="):
        FaithfulnessEvaluator().evaluate(response=BUILT)
    with pytest.raises(InputError, match="use evaluate"):
        FaithfulnessEvaluator().evaluate_response(response=BUILT)


def test_an_answer_is_faithful_only_if_each_sentence_is_supported():
    llm, invented = ScriptedLLM([]), "Its keeper Ada owned 40 goats."
    hits = [NodeWithScore(node=TextNode(text=BUILT))]
    good = FaithfulnessEvaluator(llm).evaluate_response(response=StreamingResponse([BUILT], hits))
    assert (good.passing, good.score, good.contexts) == (True, 1, [BUILT])
    bad = FaithfulnessEvaluator(llm).evaluate(response=f"{BUILT} {invented}", contexts=[BUILT])
    assert (bad.passing, bad.score) == (False, 0)
    assert bad.feedback.endswith(f": {invented}")
    assert not FaithfulnessEvaluator().evaluate(response="", contexts=[BUILT]).passing
    assert llm.requests == []
    with pytest.raises(ValueError, match="40 goats"):
        FaithfulnessEvaluator(raise_error=True).evaluate(response=invented, contexts=[BUILT])


@pytest.mark.parametrize(
    ("reference", "right", "wrong"),
    [
        ("the Café Müller", "At CAFE muller's. [1]", "At Müller Café."),
        ("Austria", "In Austria.", "In Austrian towns."),
        ("April 25, 2018", "On 25th April 2018.", "On 26 April 2018."),
        ("6 months", "Six months.", "16 months."),
        ("no", "No, you can't.", "Yes, with no fee."),
        ("1871", "In 1871.", "In 1872."),
        ("1", "There is one [2].", "There are two [1]."),
        ("2,020", "There were 2020.", "In 2019."),
        ("$1,874 million", "$1.87 billion", "$1,874 thousand"),
        ("1874 million", "1,874,000,000", "1,974"),
        ("454950", "$455 million", "45,495"),
        ("18.40%", "0.184", "18 percent"),
        ("-27", "It fell by 27.", "It fell by 2.7."),
        ("0", "Zero.", "0.5"),
        ("東京", "首都は東京です。", "首都は京都です。"),
        ("A", "Grade A.", "Grade B."),
        ("red", "Red.", "It is red" + " or blue" * 40),
    ],
)
def test_a_short_reference_is_judged_by_rule(reference, right, wrong):
    results = [CorrectnessEvaluator().evaluate("?", a, reference=reference) for a in (right, wrong)]
    assert [(each.passing, each.score) for each in results] == [(True, 5), (False, 1)]


def test_a_model_grades_when_it_is_given_or_the_reference_is_long():
    llm = ScriptedLLM(lambda _: '{"reason": "A year out.", "score": 3}')
    given = CorrectnessEvaluator(llm, score_threshold=3).evaluate("When?", "1872", reference="1871")
    assert (given.passing, given.score, given.feedback) == (True, 3, "A year out.")
    with Settings.override(llm=llm):
        long = CorrectnessEvaluator().evaluate("When?", "1872", reference=f"{BUILT} It is red.")
    assert (long.passing, long.score) == (False, 3)
    assert BUILT in str(llm.requests[1].messages)

import json
import re

import pytest

from treadle import (
    InputError,
    LLMRerank,
    NodeWithScore,
    SentenceTransformerRerank,
    StartEvent,
    StopEvent,
    TextNode,
    Workflow,
    step,
)
from treadle.testing import ScriptedLLM

HITS = [
    NodeWithScore(node=TextNode(text=text))
    for text in ["Berlin is known for its museums.", "x " * 2000, "Berlin has 3,520,031 residents."]
]


def test_the_hit_that_answers_comes_first():
    reranker = SentenceTransformerRerank(top_n=2)
    best, other = reranker.postprocess_nodes(HITS, query_str="How many people live in Berlin?")
    assert (best.node, other.node) == (HITS[2].node, HITS[0].node)
    assert best.score > 0 > other.score


def test_a_query_is_needed():
    with pytest.raises(InputError, match="query_str"):
        SentenceTransformerRerank().postprocess_nodes(HITS)


def rating(messages):
    passages = re.findall(r"^- \d+: (.*)", "\n".join(each.content for each in messages), re.M)
    return json.dumps({"ratings": [5 * ("Berlin" in p) + 5 * ("residents" in p) for p in passages]})


async def test_a_model_rates_hits_in_batches_that_fit(tmp_path):
    llm = ScriptedLLM(rating, context_window=900)

    class Ranking(Workflow):
        @step
        async def rank(self, ev: StartEvent) -> StopEvent:
            reranker = LLMRerank(choice_batch_size=2, top_n=2, llm=llm)
            return StopEvent(result=reranker.postprocess_nodes(HITS, query_str="How many?"))

    best = await Ranking(journal=tmp_path / "runs.db").run()
    assert [(hit.node, hit.score) for hit in best] == [(HITS[2].node, 10), (HITS[0].node, 5)]
    assert len(llm.requests) == 2
    assert all(len(each.content) < 4000 for sent in llm.requests for each in sent.messages)


def test_too_few_ratings_are_asked_for_again_and_no_hits_need_no_model():
    reranker = LLMRerank(ScriptedLLM(['{"ratings": [9]}', '{"ratings": [1, 0, 9]}']), top_n=1)
    assert reranker.postprocess_nodes(HITS, query_str="How many?")[0].node == HITS[2].node
    assert reranker.postprocess_nodes([], query_str="How many?") == []

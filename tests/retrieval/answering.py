"""Parts that the tests of engines share."""

import json

from treadle import BaseRetriever, NodeWithScore, TextNode
from treadle.retrieval.answers import prompts


def hits(*texts, **metadata):
    return [NodeWithScore(node=TextNode(text=t, id_=t[:40], metadata=metadata)) for t in texts]


class Shelf(BaseRetriever):
    """Gives the same hits for every query, and keeps the queries."""

    def __init__(self, *texts):
        self.hits, self.asked = hits(*texts), []

    def _retrieve(self, query_bundle):
        self.asked.append(query_bundle.query_str)
        return self.hits

    def as_retriever(self):
        return self


def sent(llm):
    """The text of each request."""
    return ["\n".join(message.content for message in each.messages) for each in llm.requests]


def reader(answer="", researcher=None, **replies):
    """Plays a model for `ScriptedLLM`, with a reply to each task by name; a list in turn."""
    usual = {"kind": "a fact", "has_answer": "Yes", "judged": "No", "scope": "all"}
    replies = usual | {"picked": "Not stated"} | replies
    fields = {"quote", "expression", "sql", "query"}

    def reply(messages):
        system, last = messages[0].content, messages[-1].content
        if "record_notes" in system:
            return researcher(messages)
        asked = {
            "kind": "what kind of reply" in system,
            "scope": "wants an overview of" in system,
            "restated": "Rewrite the next question" in system,
            "judged": "You check a statement" in system,
            "worded": "The result" in system + last,
            "picked": "Copy the few words" in system,
            "sql": "SQLite" in system,
            "has_answer": last.endswith(prompts.HAS_ANSWER),
            "query": last.endswith(prompts.MISSING),
            "verdict": last.startswith("Given that"),
            "quote": '"quote"' in last,
            "expression": any(prompts.ARITHMETIC in each.content for each in messages),
        }
        task = next((name for name, is_asked in asked.items() if is_asked), None)
        given = replies.get(task, "") if task else answer
        given = given.pop(0) if isinstance(given, list) else given
        given = given(messages) if callable(given) else given
        return json.dumps({task: given}) if task in fields else given

    return reply

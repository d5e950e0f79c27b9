"""Finds the few chunks that a model should read to answer a question."""

import math
import re
from pathlib import PurePath

from treadle.retrieval.citations.passages import origin
from treadle.retrieval.citations.wording import Wording
from treadle.retrieval.indexes.vector import VectorIndexRetriever, VectorStoreIndex, embed_model_of
from treadle.retrieval.keywords import searchable
from treadle.retrieval.nodes import MetadataMode, NodeWithScore, QueryBundle, TextNode
from treadle.retrieval.search.postprocessors import SentenceTransformerRerank
from treadle.retrieval.search.retrievers import MAX_QUERY, BaseRetriever
from treadle.support.errors import InputError

_HITS, _FURTHER_HITS = 15, 8
_TOKENS_A_HIT = 150  # about; a budget for more than `_HITS` of them makes the search wider
_TOKENS_A_POINT = 100  # of the budget, for each point that a hit may score below the best
_MOST_NAMED = 2
_QUALIFIER = re.compile(r" \(.*|, .*")  # as in "Mercury (planet)" and "Perth, Scotland"


class EvidenceRetriever(BaseRetriever):
    """Finds the best few chunks for a question, whole and best first, within about `tokens`.

    It searches `index` for the question and for its asking sentence, and reranks the hits on this
    machine. Documents that the best hit or the question names come next after it. Hits far behind
    the best are left out, the more so the fewer `tokens`; the best is returned whatever its score
    and size. No language model is called.
    """

    def __init__(self, index: VectorStoreIndex, *, tokens: int = 700) -> None:
        if not isinstance(tokens, int) or tokens < 1:
            raise InputError(f"tokens must be a whole number, at least 1, not {tokens!r}.")
        count = max(_HITS, tokens // _TOKENS_A_HIT)
        self._search = VectorIndexRetriever(index, count)
        self._further = VectorIndexRetriever(index, _FURTHER_HITS)
        self._reranker = SentenceTransformerRerank(top_n=count + _FURTHER_HITS)
        self._index, self.tokens = index, tokens

    def _retrieve(self, query_bundle: QueryBundle) -> list[NodeWithScore]:
        question = query_bundle.query_str
        searches = [self._search.retrieve(query_bundle)]
        if (asking := asking_part(question)) != question:
            searches.append(self._further.retrieve(asking))
        hits = self._ranked(question, searches)
        if not hits:
            return []
        lowest = hits[0].get_score() - self.tokens / _TOKENS_A_POINT
        close = [hit for hit in hits if hit.get_score() >= lowest]
        return self._within_budget([hits[0], *self._named(question, hits), *close])

    def _ranked(self, question: str, searches: list[list[NodeWithScore]]) -> list[NodeWithScore]:
        """The hits by the reranker's logit, less a point each time their search rank doubles."""
        hits: dict[str, NodeWithScore] = {}
        places: dict[str, int] = {}
        for search in searches:
            for place, hit in enumerate(search, 1):
                hits[hit.id_], places[hit.id_] = hit, min(place, places.get(hit.id_, place))
        read = self._reranker.postprocess_nodes(
            [*map(_with_file, hits.values())], query_str=question
        )
        scores = {hit.id_: hit.get_score() - math.log2(places[hit.id_]) for hit in read}
        ranked = sorted(scores, key=lambda id_: -scores[id_])
        return [hits[id_].model_copy(update={"score": scores[id_]}) for id_ in ranked]

    def _named(self, question: str, hits: list[NodeWithScore]) -> list[NodeWithScore]:
        """The best hit in each other document whose title is in the question or the first hit."""
        said = f"{question}\n{hits[0].text}"
        words, own = _words(said), _name(hits[0])

        def is_named(hit: NodeWithScore) -> bool:
            return _name(hit).strip() != "" and _name(hit) != own and _name(hit) in words

        known = {hit.id_ for hit in hits}
        more = [h for h in self._further.retrieve(said[:MAX_QUERY]) if h.id_ not in known]
        named = [*filter(is_named, hits), *self._ranked(question, [[*filter(is_named, more)]])]
        firsts: dict[str, NodeWithScore] = {}
        for hit in named:
            firsts.setdefault(_name(hit), hit)
        return list(firsts.values())[:_MOST_NAMED]

    def _within_budget(self, hits: list[NodeWithScore]) -> list[NodeWithScore]:
        kept: dict[str, NodeWithScore] = {}  # by what they say, since files are often copies
        left = self.tokens
        for hit in hits:
            text = hit.get_content(MetadataMode.EMBED)
            if text not in kept:
                left -= len(embed_model_of(self._index).tokenize(text))
                if kept and left < 0:
                    break
                kept[text] = hit
        return list(kept.values())


def asking_part(question: str) -> str:
    """A question without the story around it: the sentences with a question mark, or the last."""
    sentences = Wording(question).sentences
    asking = [each for each in sentences if re.search("[?？؟]", each)] or sentences[-1:]
    return "".join(asking).strip() if len(asking) < len(sentences) else question


def _with_file(hit: NodeWithScore) -> NodeWithScore:
    """The hit as the reranker reads it. A file's name may alone say whose report this is."""
    is_file = "file" in hit.metadata or "file_name" in hit.metadata
    name = re.sub(r"[\W_]+", " ", PurePath(origin(hit)[0]).stem) if is_file else ""
    text = f"{name}\n{hit.get_content(MetadataMode.EMBED)}"
    return NodeWithScore(node=TextNode(id_=hit.id_, text=text))


def _name(hit: NodeWithScore) -> str:
    """What other texts call its document. The title of one with pages is only a guess."""
    file, page = origin(hit)
    title = PurePath(file).stem if page else str(hit.metadata.get("title") or "")
    return _words(_QUALIFIER.sub("", title))


def _words(text: str) -> str:
    """The words with a space on each side, so that a name is found only whole."""
    return " ".join(["", *re.findall(r"[^\W_]+", searchable(text)), ""])

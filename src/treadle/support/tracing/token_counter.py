"""A handler that counts the tokens of model calls and embeddings."""

from collections.abc import Callable, Iterable, Sized
from dataclasses import dataclass
from typing import Any

from treadle.support.errors import InputError
from treadle.support.json_values import as_json_text
from treadle.support.settings import default_tokenizer
from treadle.support.tracing import Span
from treadle.support.tracing.callbacks import BaseCallbackHandler, CBEventType


@dataclass(frozen=True, slots=True)
class TokenCount:
    """The tokens of one call."""

    event_id: str
    prompt_token_count: int
    completion_token_count: int = 0

    @property
    def total_token_count(self) -> int:
        """The tokens sent, and those written."""
        return self.prompt_token_count + self.completion_token_count


class TokenCountingHandler(BaseCallbackHandler):
    """Counts tokens spent: as the provider reports them, or else with `tokenizer`.

    `tokenizer` turns text into a list of tokens. By default it is `Settings.tokenizer` for language
    models, and an embedding model's own. `llm_token_counts` and `embedding_token_counts` have an
    entry for each call. A call that a resumed run reads from its journal is not counted.
    """

    def __init__(
        self,
        tokenizer: Callable[[str], Sized] | None = None,
        event_starts_to_ignore: Iterable[CBEventType] | None = None,
        event_ends_to_ignore: Iterable[CBEventType] | None = None,
    ) -> None:
        if not (tokenizer is None or callable(tokenizer)):
            raise InputError(
                "tokenizer is a function from text to a list of tokens, such as an encoding's "
                f"`encode`, not a {type(tokenizer).__name__}."
            )
        super().__init__(event_starts_to_ignore, event_ends_to_ignore)
        self.tokenizer = tokenizer
        # The only state is lists that are appended to, so threads need no lock.
        self.llm_token_counts: list[TokenCount] = []
        """An entry for each reply of a model."""
        self.embedding_token_counts: list[TokenCount] = []
        """An entry for each batch that was embedded."""

    @property
    def prompt_llm_token_count(self) -> int:
        """The tokens sent to language models."""
        return sum(count.prompt_token_count for count in self.llm_token_counts)

    @property
    def completion_llm_token_count(self) -> int:
        """The tokens that language models wrote."""
        return sum(count.completion_token_count for count in self.llm_token_counts)

    @property
    def total_llm_token_count(self) -> int:
        """The tokens sent to language models, and those they wrote."""
        return sum(count.total_token_count for count in self.llm_token_counts)

    @property
    def total_embedding_token_count(self) -> int:
        """The tokens embedded."""
        return sum(count.total_token_count for count in self.embedding_token_counts)

    def reset_counts(self) -> None:
        """Count from zero again."""
        self.llm_token_counts, self.embedding_token_counts = [], []

    def _span_ended(self, span: Span) -> None:
        if span.result is not None and not span.delegates:
            if span.kind == "model" and CBEventType.LLM not in self.event_ends_to_ignore:
                count = self._count_reply(span)
                self.llm_token_counts.append(count)
            if span.kind == "embedding" and CBEventType.EMBEDDING not in self.event_ends_to_ignore:
                count = self._count_embedding(span)
                self.embedding_token_counts.append(count)
        super()._span_ended(span)

    def _count_reply(self, span: Span) -> TokenCount:
        request, reply = span.given, span.result
        prompt, completion = reply.usage.prompt_tokens, reply.usage.completion_tokens
        if not prompt:
            tools = [[tool.name, tool.description, dict(tool.parameters)] for tool in request.tools]
            sent = [text for message in request.messages for text in _texts(message)]
            prompt = self._count([*sent, *map(as_json_text, tools)])
        return TokenCount(span.id, prompt, completion or self._count(_texts(reply.message)))

    def _count_embedding(self, span: Span) -> TokenCount:
        tokenizer = self.tokenizer or span.source.tokenize
        tokens = span.notes.get("tokens") or sum(len(tokenizer(text)) for text in span.given)
        return TokenCount(span.id, tokens)

    def _count(self, texts: Iterable[str]) -> int:
        tokenizer = self.tokenizer or default_tokenizer()
        return sum(len(tokenizer(text)) for text in texts if text)


def _texts(message: Any) -> list[str]:
    calls = [as_json_text([call.tool_name, call.tool_kwargs]) for call in message.tool_calls]
    return [message.content, *calls]

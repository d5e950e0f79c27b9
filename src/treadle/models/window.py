"""One model's window, for the query engines that fill its prompts a piece at a time."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from treadle.models.default_limits import default_prompt_helper
from treadle.models.llm import LLM
from treadle.models.messages import ChatMessage
from treadle.models.prompt_helper import JOIN, MAKE_ROOM, MESSAGE_TOKENS, PromptHelper
from treadle.models.prompts.templates import BasePromptTemplate
from treadle.support.errors import ContextOverflowError
from treadle.support.settings import default_tokenizer


@dataclass(frozen=True)
class Window:
    """A helper's sums for one model."""

    llm: LLM
    helper: PromptHelper

    @classmethod
    def of(cls, llm: LLM, helper: PromptHelper | None = None) -> Self:
        """With the limits of `helper` or `Settings`, where they are within the model's own."""
        helper = helper or default_prompt_helper(llm)
        size = min(helper.context_window, llm.metadata.context_window)
        count = getattr(llm, "count_tokens", None)
        own = (lambda text: range(count(text))) if count else default_tokenizer()
        reply, tokenizer = min(helper.num_output, size // 2), helper.tokenizer or own
        return cls(llm, replace(helper, context_window=size, num_output=reply, tokenizer=tokenizer))

    @property
    def max_tokens(self) -> int | None:
        """The limit to ask of a reply, where it is not the model's own."""
        reply = self.helper.num_output
        return reply if reply and reply != self.llm.metadata.num_output else None

    def count(self, text: str) -> int:
        return self.helper._count(text)

    def cost(self, messages: Sequence[ChatMessage]) -> int:
        return sum(self.count(message.content) + MESSAGE_TOKENS for message in messages)

    def room(self, prompt: BasePromptTemplate, beside: Sequence[ChatMessage] = ()) -> int:
        """The tokens left for the prompt's blank, when it is sent with other messages."""
        return replace(self.helper, chunk_size_limit=None)._room(prompt, 1, self.cost(beside))

    def capped(self, size: int) -> int:
        """As much of `size` as the helper lets one piece of the sources take."""
        return min(size, self.helper.chunk_size_limit or size)

    def cut(self, text: str, size: int) -> str:
        """The start of the text, in `size` tokens at most."""
        return self.helper._cut(text, max(size, 1))

    def shared(self, lines: Sequence[str], size: int) -> str:
        """The lines in `size` tokens. Short ones stay whole, and the rest share what is left."""
        kept, left = {}, size - len(lines) * self.count("\n")
        if left < len(lines):
            raise ContextOverflowError(
                f"The prompt leaves no room for a list of {len(lines)}. {MAKE_ROOM}"
            )
        by_size = sorted(enumerate(lines), key=lambda pair: self.count(pair[1]))
        for done, (at, line) in enumerate(by_size):
            kept[at] = self.cut(line, left // (len(lines) - done))
            left -= self.count(kept[at])
        return "\n".join(kept[at] for at in range(len(lines)))

    def take(self, texts: deque[str], size: int, *, several: bool = True) -> str:
        """Remove and join the first texts that fit in `size`. Only one too large alone is split."""
        if self.count(texts[0]) > size:
            texts.extendleft(reversed(self.helper._split(texts.popleft(), size)))
        taken = [texts.popleft()]
        left = size - self.count(taken[0])
        while several and texts and (left := left - self.count(JOIN + texts[0])) >= 0:
            taken.append(texts.popleft())
        while len(taken) > 1 and self.count(JOIN.join(taken)) > size:  # counts may not add up
            texts.appendleft(taken.pop())
        return JOIN.join(taken)

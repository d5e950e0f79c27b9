"""Writing an answer from passages, in as many model calls as the model's window makes necessary.

Every prompt is sized before it is sent. Counts may be estimates, so one that the model refuses as
too large is sent again in smaller pieces. Sizes never depend on which concurrent call ends first,
so a resumed run makes the same requests, and finds their replies in its journal.
"""

from collections import deque
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace
from functools import reduce
from typing import TypeVar

from pydantic import BaseModel

from treadle.models.llm import stream_reply, structured
from treadle.models.messages import ChatMessage, ChatRequest
from treadle.models.prompts.parsers import PydanticOutputParser
from treadle.models.prompts.templates import BasePromptTemplate
from treadle.models.window import Window
from treadle.retrieval.engines.responses import Afresh, extended
from treadle.retrieval.engines.templates import Prompted, filled
from treadle.support.concurrency import in_thread
from treadle.support.errors import ContextOverflowError
from treadle.support.jobs import run_jobs

M = TypeVar("M", bound=BaseModel)

CONCURRENT_CALLS = 8
_SMALLEST = 16  # tokens of text: if the model refuses so few, the text is not the cause


@dataclass(frozen=True)
class Writer:
    """The calls for one answer. `limit` caps the text in a prompt, once a model has refused one."""

    owner: Prompted
    verbose: bool
    window: Window
    query: str
    system: Sequence[ChatMessage]
    history: Sequence[ChatMessage]
    limit: int = 2**63

    def fitted(self) -> "Writer":
        """A writer with the newest history that fits half the room; passages get the rest."""
        if not self.history:
            return self
        alone = replace(self, history=())
        left = min(alone.room(name, existing_answer="") for name in self.owner.get_prompts()) // 2
        start = len(self.history)
        for at in reversed(range(len(self.history))):
            if (left := left - self.window.cost([self.history[at]])) < 0:
                break
            start = at if self.history[at].role == "user" else start
        return replace(self, history=self.history[start:])

    def smaller(self, sent: str, refusal: ContextOverflowError) -> "Writer":
        size = self.window.count(sent)
        if size < _SMALLEST and not self.history:
            raise refusal
        return replace(self, limit=max(min(size, self.limit) // 2, _SMALLEST // 2)).less_history()

    def less_history(self) -> "Writer":
        turns = [at for at, message in enumerate(self.history) if message.role == "user"]
        kept = turns[(len(turns) + 1) // 2 :]
        return replace(self, history=self.history[kept[0] :] if kept else ())

    def room(self, name: str, **values: str) -> int:
        prompt, _ = filled(self.owner, name, query_str=self.query, **values)
        return min(self.window.room(prompt, [*self.system, *self.history]), self.limit)

    async def ask(self, name: str, text: str, **values: str) -> AsyncGenerator[str, None]:
        prompt, blank = filled(self.owner, name, query_str=self.query, **values)
        if self.verbose:
            print(f"Filling {name} with {text!r:.200}")
        own = prompt.format_messages(**{blank: text})
        lead = next((at for at, message in enumerate(own) if message.role != "system"), len(own))
        messages = (*self.system, *own[:lead], *self.history, *own[lead:])
        request = ChatRequest(messages, max_tokens=self.window.max_tokens)
        async with aclosing(stream_reply(self.window.llm, request)) as replies:
            length = 0
            async for reply in replies:
                if len(reply.message.content) != length + len(reply.delta):
                    yield Afresh(reply.delta)
                elif reply.delta:
                    yield reply.delta
                length = len(reply.message.content)

    async def refine(self, texts: Sequence[str], *, several: bool) -> AsyncGenerator[str, None]:
        """Answer from the first passages, then improve the answer with each next lot."""
        writer, window, pending, answer = self, self.window, deque(texts), ""
        while pending:
            name, earlier = "text_qa_template", ""
            if answer:
                name = "refine_template"
                copies = (
                    self.owner.get_prompts()[name].get_template().count("{existing_answer}") or 1
                )
                earlier = window.cut(answer, writer.room(name, existing_answer="") // 2 // copies)
            size = window.capped(writer.room(name, existing_answer=earlier))
            text = window.take(pending, size, several=several)
            written = ""
            try:
                async with aclosing(writer.ask(name, text, existing_answer=earlier)) as deltas:
                    async for delta in deltas:
                        written = extended(written, delta)
                        if not pending:
                            yield delta
            except ContextOverflowError as refusal:
                if written:
                    raise
                writer = writer.smaller(earlier + text, refusal)
                pending.appendleft(text)
            answer = written.strip() or answer

    def at_once(self, texts: Sequence[str]) -> AsyncGenerator[str, None]:
        """Answer from as much of each passage as fits in one prompt."""
        size = self.window.capped(self.room("text_qa_template", existing_answer=""))
        return self.refine([self.window.shared(texts, size)], several=True)

    async def each(self, texts: Sequence[str], *, several: bool) -> AsyncGenerator[str, None]:
        """Answer from each passage, or each lot of them, and list the answers."""
        if several:
            texts = self.grouped(texts, self.window.capped(self.room("text_qa_template")))
        jobs = (whole(self.refine([text], several=True)) for text in texts)
        answers = await run_jobs(jobs, workers=CONCURRENT_CALLS)
        yield f"\n{'-' * 21}\n".join(f"Response {n}: {text}" for n, text in enumerate(answers, 1))

    async def tree(self, texts: Sequence[str]) -> AsyncGenerator[str, None]:
        """Answer from each group of passages, then from groups of those answers, down to one."""
        size = self.room("summary_template")
        groups = await in_thread(self.grouped, texts, self.window.capped(size))
        while len(groups) > 1:
            jobs = (whole(self.summary(group)) for group in groups)
            answers = await run_jobs(jobs, workers=CONCURRENT_CALLS)
            groups = await in_thread(self.merged, answers, size)
        async with aclosing(self.summary(groups[0])) as deltas:
            async for delta in deltas:
                yield delta

    async def summary(self, group: str) -> AsyncGenerator[str, None]:
        has_begun = False
        try:
            async with aclosing(self.ask("summary_template", group)) as deltas:
                async for delta in deltas:
                    has_begun = True
                    yield delta
        except ContextOverflowError as refusal:
            if has_begun:
                raise
            async with aclosing(self.smaller(group, refusal).tree([group])) as deltas:
                async for delta in deltas:
                    yield delta

    def grouped(self, texts: Sequence[str], size: int) -> list[str]:
        pending, groups = deque(texts), []
        while pending:
            groups.append(self.window.take(pending, size))
        return groups

    def merged(self, answers: Sequence[str], size: int) -> list[str]:
        """Fewer groups than answers, however long those are: pairs are cut to fit if need be."""
        groups = self.grouped(answers, size)
        if len(groups) <= (len(answers) + 1) // 2:
            return groups
        halves = [self.window.cut(answer, size // 2 - 1) for answer in answers]
        pairs = ("\n\n".join(halves[at : at + 2]) for at in range(0, len(halves), 2))
        return [self.window.cut(pair, size) for pair in pairs]


async def form_about(
    window: Window, form: type[M], prompt: BasePromptTemplate, blank: str, items: Mapping[str, str]
) -> M:
    """Have a model fill in `form` about labelled texts, which are cut to fit the blank."""
    lines = [f"- {label}: {' '.join(text.split())}" for label, text in items.items()]
    room = window.room(prompt) - window.count(PydanticOutputParser(form).format(""))
    messages = prompt.format_messages(**{blank: window.shared(lines, room)})
    return (await structured(window.llm, form, messages, max_tokens=window.max_tokens)).output


async def whole(deltas: AsyncGenerator[str, None]) -> str:
    """All the text of a stream."""
    return reduce(extended, [delta async for delta in deltas], "")

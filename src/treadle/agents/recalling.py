"""What an agent is shown beside its newest turns: old passages, a summary, and the caller's
facts."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from treadle.agents.conversation import history_of
from treadle.agents.memory import facts
from treadle.agents.memory.history import Exchange, surely_fits
from treadle.agents.memory.memory import recall_from_memory
from treadle.agents.memory.recall import Archive, old_rounds, recalled_text
from treadle.agents.tools.function import FunctionTool
from treadle.journal.protocol import Journal
from treadle.models.budget import Budget
from treadle.models.llm import LLM
from treadle.support.concurrency import in_thread
from treadle.support.errors import InputError
from treadle.workflow.context import Context, ledger_of, own_store
from treadle.workflow.core.store_values import TURN
from treadle.workflow.effects.calls import recorded
from treadle.workflow.store.own import Tallies

_SHARE = 8  # a summary takes at most an eighth of the room, and so do facts
_MOST_RECALLED = 6000  # tokens of room, of which passages take a third
_SUMMARIZE = (
    "Below are a summary of a conversation, and what was said after it. Write one new summary of "
    "both, in under {words} words. Keep names, numbers, decisions and what is still open.\n\n"
    "Summary:\n{summary}\n\nSaid after it:\n{said}\n\nNew summary:"
)


@dataclass(frozen=True)
class Recall:
    """What an agent keeps of a conversation that outgrows its model's window, or `token_limit`.

    It is shown the `passages` of the old turns that best match the message. They are found by their
    words and, with `by_meaning`, by `Settings.embed_model` too. With `summarize`, its model also
    keeps a summary of them. With `facts`, it has tools to remember and forget facts about
    `ctx.caller`, and is shown those in all of that caller's runs.
    """

    passages: int = 3
    by_meaning: bool = True
    summarize: bool = False
    facts: bool = False
    token_limit: int | None = None

    def __post_init__(self) -> None:
        for name, count, least in (
            ("passages", self.passages, 0),
            ("token_limit", self.token_limit or 1, 1),
        ):
            if type(count) is not int or count < least:
                raise InputError(f"Recall's {name} is a whole number, not {count!r}.")


def is_in_session(ctx: Context[Any]) -> bool:
    """Whether the run is a turn of a session."""
    return TURN in ledger_of(ctx).state.store.values


async def recalled(
    ctx: Context[Any], how: Recall, llm: LLM, question_at: int, room: int, budget: Budget
) -> str:
    """Find what leads the question."""
    history, texts = history_of(ctx), []
    query = history[question_at].messages[0].content
    if how.facts and ctx.caller and (journal := ledger_of(ctx).journal):
        read = partial(in_thread, facts.facts_of, journal, ctx.caller.name)
        known: dict[str, str] = await recorded("tool", "facts", None, read)
        lines = "\n".join(f"[{id_}] {fact}" for id_, fact in reversed(known.items()))
        texts += [f"Known about the user:\n{budget.trim(lines, room // _SHARE)}\n\n"] * bool(known)
    if how.summarize and (summary := await _summary(ctx, llm, question_at, room, budget)):
        texts.append(f"The conversation so far, in short:\n{summary}\n\n")
    if how.passages and not is_in_session(ctx):
        find = partial(recall_from_memory, ctx, history, question_at, how.passages, room, budget)
        texts.append(await recorded("tool", "recall", query, partial(in_thread, find)))
    elif how.passages and query.strip() and not surely_fits(history, room):
        old = _old.get(history[0]) or _old.setdefault(history[0], _OldTurns())
        # Not recorded: no barrier lies between here and the end of the step, which stores it.
        texts.append(await in_thread(old.search, ctx, how, history, question_at, room, budget))
    return "".join(texts)


class _OldTurns:
    """The index of a session's old turns in this process, which each turn adds to."""

    def __init__(self) -> None:
        self._archive, self._rounds, self._end = Archive(), list[str](), 0
        self._mark: tuple[int, str] | None = None

    def search(
        self,
        ctx: Context[Any],
        how: Recall,
        history: Sequence[Exchange],
        at: int,
        room: int,
        budget: Budget,
    ) -> str:
        if self._end > at or self._mark != self._mark_of(history):  # a fork went another way
            self._rounds, self._end = [], 0
        new, self._end = old_rounds(history, at, room, budget, self._end)
        self._rounds, self._mark = self._rounds + new, self._mark_of(history)
        if not self._rounds:
            return ""
        tallies, query = Tallies(ledger_of(ctx)), history[at].messages[0].content
        stored = tallies.read("vectors")
        passages, vectors = self._archive.search(
            self._rounds, stored, query, how.passages, how.by_meaning
        )
        if how.by_meaning and (fresh := vectors.keys() - stored.keys()):
            with tallies.lock:  # so that no other process embeds them again
                tallies.write({("vectors", key): vectors[key] for key in fresh})
        return recalled_text(passages, min(room, _MOST_RECALLED), budget)

    def _mark_of(self, history: Sequence[Exchange]) -> tuple[int, str]:
        last = history[max(self._end - 1, 0)]
        return last.end, last.messages[0].content


_old: WeakKeyDictionary[Exchange, _OldTurns] = WeakKeyDictionary()
"""By a session's first exchange, which its turns share while this process keeps its store."""


async def _summary(ctx: Context[Any], llm: LLM, at: int, room: int, budget: Budget) -> str:
    """Bring the summary up to the turns that fit. It runs ahead, so that few turns must do so."""
    own, history = own_store(ctx), history_of(ctx)
    end, text = await own.get("summary", None) or (0, "")
    if not old_rounds(history, at, room, budget, end)[0]:
        return str(text)
    rounds, end = old_rounds(history, at, room // 2, budget, end)
    most = budget.prompt_limit // 2
    while rounds:
        said = budget.trim(rounds.pop(0), most)
        while rounds and budget.count(said) + budget.count(rounds[0]) <= most:
            said += f"\n{rounds.pop(0)}"
        prompt = _SUMMARIZE.format(
            words=min(room // _SHARE // 2, 400), summary=text or "None yet.", said=said
        )
        text = budget.trim(str(await llm.acomplete(prompt)).strip(), room // _SHARE)
    own.put("summary", [end, text])
    return str(text)


def _whose(ctx: Context[Any]) -> tuple[Journal, str]:
    journal = ledger_of(ctx).journal
    if not (journal and ctx.caller):
        raise InputError("Facts are kept only for a run that has a caller and a journal.")
    return journal, ctx.caller.name


def remember(ctx: Context[Any], fact: str) -> str:
    """Keep one lasting fact about the user, such as a preference, for later conversations."""
    return f"Kept as {facts.keep(*_whose(ctx), fact)}."


def forget(ctx: Context[Any], id: str) -> str:
    """Forget a fact about the user that is wrong, or that they want forgotten, by its id."""
    return "Forgotten." if facts.forget(*_whose(ctx), id.strip("[]")) else "There is no such fact."


def fact_tools() -> list[FunctionTool]:
    """The tools of an agent that keeps facts."""
    return [FunctionTool.from_defaults(remember), FunctionTool.from_defaults(forget)]

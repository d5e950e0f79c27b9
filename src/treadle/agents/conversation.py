"""A run's conversation, and how it passes to the next run: through a memory, or the journal."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from treadle.agents.memory.history import Exchange, flatten, next_exchange
from treadle.agents.memory.memory import Memory
from treadle.journal.codec import fingerprint
from treadle.journal.protocol import MissingJournalError
from treadle.models.messages import ChatMessage
from treadle.support.errors import ContextStateError, InputError
from treadle.workflow.context import Context, context_after, own_store
from treadle.workflow.core.values import copy
from treadle.workflow.definition.base import config_of, graph_of
from treadle.workflow.definition.events import StartEvent
from treadle.workflow.effects.frame import current
from treadle.workflow.runtime.start import start_event_of
from treadle.workflow.workflow import Workflow


def history_of(ctx: Context[Any]) -> Sequence[Exchange]:
    """Return the conversation so far. It is the store's own list, and must not be changed."""
    history: Sequence[Exchange] = own_store(ctx).peek("history", ())
    return history


def extend(ctx: Context[Any], messages: list[ChatMessage]) -> None:
    """Add one exchange to the conversation."""
    own_store(ctx).push("history", next_exchange(history_of(ctx), messages))


def remember(memory: Memory, held: int, ctx: Context[Any]) -> None:
    """Give the memory what it lacks of a completed run; it had `held` messages at the start.

    A memory that other runs added to since this one began gets the messages of this one alone.
    """
    history = history_of(ctx)
    whole, own = flatten(history), flatten(history[own_store(ctx).peek("first", 0) :])
    has, before = memory.messages, len(whole) - len(own)
    if len(has) <= before and has == whole[: len(has)]:
        own = whole[len(has) :]
    elif any(has[at : at + len(own)] == own for at in range(before, held)):
        return  # the run had completed before it was resumed
    memory.put_messages(copy(own))


def next_in_session(
    flow: Workflow, session_id: str, start: StartEvent | None, fields: dict[str, Any]
) -> tuple[str, Context[Any]]:
    """Return the id of a session's next run, and a context with what its last answer left.

    A session is the runs `SESSION@1`, `SESSION@2` and so on. The input of an unfinished one
    continues it.
    """
    journal = config_of(flow).journal
    if not (isinstance(session_id, str) and session_id):
        raise InputError(f'session_id is a name, such as "ada", not {session_id!r}.')
    if journal is None or current.get() is not None:
        raise InputError(
            "A session is kept in the agent's own journal. Make the agent with "
            'journal="runs.db" and run it outside any step, or pass a Memory instead.'
        )
    runs = {}
    with suppress(MissingJournalError):
        for info in journal.list(prefix=f"{session_id}@"):
            if (number := info.run_id[len(session_id) + 1 :]).isdecimal():
                runs[int(number)] = info
    newest, ctx = max(runs, default=0), Context[Any](flow)
    if newest and (last := runs[newest]).status not in ("completed", "cancelled"):
        if last.input == fingerprint(start_event_of(graph_of(flow), start, fields)):
            return last.run_id, ctx
        if last.status != "failed":
            raise ContextStateError(
                f"Session {session_id!r} has a run that is still {last.status}, {last.run_id!r}. "
                "Resume it and let it end, or cancel it, before the next message."
            )
    if answered := [number for number, info in runs.items() if info.status == "completed"]:
        ctx = context_after(flow, journal.read(runs[max(answered)].run_id))
    return f"{session_id}@{newest + 1}", ctx

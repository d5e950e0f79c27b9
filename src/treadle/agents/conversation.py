"""A run's conversation, and how it passes to the next run: through a memory, or the journal."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from treadle.agents.memory.history import Exchange, flatten, next_exchange
from treadle.agents.memory.memory import Memory
from treadle.journal.codec import fingerprint
from treadle.journal.protocol import FINAL, UnknownRunError
from treadle.models.messages import ChatMessage
from treadle.support.errors import ContextStateError, InputError
from treadle.workflow.context import Context, own_store
from treadle.workflow.core.store_values import CALLER
from treadle.workflow.core.values import copy
from treadle.workflow.definition.base import config_of, graph_of
from treadle.workflow.definition.caller import acting, from_data
from treadle.workflow.definition.events import StartEvent
from treadle.workflow.effects.frame import current
from treadle.workflow.runtime.sessions import check_length, open_session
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
    flow: Workflow,
    session_id: str,
    run_id: str | None,
    start: StartEvent | None,
    fields: dict[str, Any],
) -> str | None:
    """Open a session for a turn, and return the turn's run id: `SESSION@1`, `SESSION@2` and so on.

    The input of an unfinished turn continues it. In a step, the id is the child run's own.
    """
    frame, caller = current.get(), acting()
    journal = (frame.ledger.journal if frame else None) or config_of(flow).journal
    if journal is None:
        raise InputError(
            'A session is kept in a journal. Make the agent with journal="runs.db", or pass a '
            "Memory instead."
        )
    if frame and not caller:
        caller = from_data(frame.ledger.state.store.values.get(CALLER))
    session = open_session(
        journal, session_id, flow.workflow_name, None, caller.name if caller else None
    )
    if caller and not caller.is_operator and session.caller != caller.name:
        raise InputError(f"Session {session_id!r} is not {caller.name}'s. Choose another id.")
    check_length(journal, session)
    if frame or run_id:
        return run_id
    number = 0
    for last in journal.list(session=session_id, limit=1):
        if last.status not in FINAL:
            if last.input == fingerprint(start_event_of(graph_of(flow), start, fields)):
                return last.run_id
            if last.status != "failed":
                raise ContextStateError(
                    f"Session {session_id!r} has a run that is still {last.status}, "
                    f"{last.run_id!r}. Resume it and let it end, or cancel it, before the next "
                    "message."
                )
        said = last.run_id.removeprefix(f"{session_id}@")
        number = int(said) if said.isdecimal() else (journal.last_turn(session.key) or (0,))[0]
    with suppress(UnknownRunError):
        while True:
            number += 1
            journal.info(f"{session_id}@{number}")
    return f"{session_id}@{number}"

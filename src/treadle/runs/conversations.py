"""A stored session as its messages, read without its code."""

from typing import Any

from treadle.journal.protocol import Journal, SessionInfo
from treadle.runs import control, history
from treadle.workflow.core import plain, turns
from treadle.workflow.core.records import SessionJoined
from treadle.workflow.core.store_values import OWN
from treadle.workflow.runtime.sessions import find_session, open_turns


def find_all(journal: Journal) -> None:
    """Before sessions are listed: in journal 1, one was only an agent's runs `ID@1`, `ID@2`..."""
    newest: dict[str, str] = {}
    for run in (run for page in control.pages(journal, top=True) for run in page):
        id_, _, turn = run.run_id.rpartition("@")
        if id_ and turn.isdecimal() and not (run.session or run.served):
            newest.setdefault(id_, run.run_id)
    for id_, run_id in reversed(newest.items()):
        begun = history.state_of(journal, run_id, journal.tail(run_id, 0, 1))
        if history.is_an_agents(begun):
            find_session(journal, id_)


def facts(session: SessionInfo) -> dict[str, Any]:
    """What a list of sessions says of one, as JSON data."""
    workflow = session.served or session.workflow
    return {
        "session_id": session.id,
        "workflow": workflow,
        "caller": session.caller,
        "created": session.created,
    }


def described(journal: Journal, session: SessionInfo) -> dict[str, Any]:
    """Its facts, the `messages` of its completed turns, and the ids of its `open_runs`."""
    still_open = [run.run_id for run in open_turns(journal, session)]
    position, last = turns.latest(journal, session)
    unpack = plain.PlainUnpacker()
    before = unpack.inherited(journal, SessionJoined(session.key, position))
    store = turns.after(before, [turns.writes_of(journal, last)], unpack)
    held = [message for each in store.get(f"{OWN}history", ()) for message in each["messages"]]
    if not held and isinstance(store.get("messages"), list):  # a workflow that keeps its own
        held = [each for each in store["messages"] if isinstance(each, dict) and "role" in each]
    return {**facts(session), "messages": list(map(_message, held)), "open_runs": still_open}


def erase(journal: Journal, session: SessionInfo) -> list[str]:
    """Cancel and erase all of a session's runs, and so the session. Gives their ids."""
    # The newest first, so that none that waits its turn is let begin.
    return control.erase(journal, [run.run_id for run in journal.list(session=session.id)])


def _message(stored: dict[str, Any]) -> dict[str, Any]:
    texts = [block["text"] for block in stored.get("blocks", ()) if "text" in block]
    message = {"role": stored["role"], "content": stored.get("content", "\n".join(texts))}
    more = {name: stored[name] for name in ("tool_calls", "tool_id") if stored.get(name)}
    return message | dict(plain.jsonable(more))

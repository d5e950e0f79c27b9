"""AG-UI, in which a thread is a session, and an approval an interrupt."""

from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing
from datetime import UTC, datetime
from typing import Any

from ag_ui import core as ui
from fastapi import APIRouter, HTTPException, Response
from sse_starlette import EventSourceResponse

from treadle.journal.codec import fingerprint
from treadle.journal.protocol import ENDED, RunInfo
from treadle.runs import history
from treadle.runs.follow import Streamed
from treadle.server import shapes
from treadle.server.calls import Call, json_text
from treadle.server.contract import checked
from treadle.server.guard import invalid
from treadle.server.protocols import turns
from treadle.support.concurrency import in_thread
from treadle.workflow.core import plain

_ORDINARY = {"AgentInput", "AgentOutput", "AgentStream", "StopEvent", "WorkflowFailedEvent"}

router = APIRouter(include_in_schema=False)


@router.post("/workflows/{name}/ag-ui")
async def run_agent(name: str, call: Call) -> Response:
    asked = await call.body(ui.RunAgentInput)
    run, is_again = await (_resume(call, asked) if asked.resume else _begin(call, name, asked))

    async def messages() -> AsyncIterator[str]:
        view = _View(asked, run, is_again)
        for each in view.opening():
            yield _encoded(each)
        async with aclosing(turns.unfold(call, run)) as events:
            async for event in events:
                if isinstance(event, turns.Rest) and (state := await in_thread(_state, call, run)):
                    yield _encoded(ui.StateSnapshotEvent(snapshot=state))
                for each in view.of(event):
                    yield _encoded(each)

    return EventSourceResponse(messages(), sep="\n")


def _encoded(event: ui.BaseEvent) -> str:
    return json_text(event.model_dump(mode="json", by_alias=True))


def _state(call: Call, run: RunInfo) -> Any:
    """The store's key "state", which is what an agent shares. A client can't set it."""
    if call.service.is_discreet(run):
        return None
    values = history.state_of(call.service.journal, run.run_id).store.values
    return plain.jsonable(values.get("state"))


async def _begin(call: Call, name: str, asked: ui.RunAgentInput) -> tuple[RunInfo, bool]:
    """Start the turn for the user's last message, or find it. The session has those before."""
    ids = checked(shapes.Start, {"run_id": asked.run_id, "session_id": asked.thread_id}, "body")
    await call.who("list")
    service, contract = call.service, call.service.contract(name)
    said = [each for each in asked.messages if each.role in ("user", "assistant") and each.content]
    while said and said[-1].role != "user":
        said.pop()
    if not said:
        raise invalid("There is no message of the user's to answer.", "body", "messages")
    *earlier, last = (
        turns.message_of(m.role, m.model_dump(include={"content"})["content"]) for m in said
    )
    last.additional_kwargs = {"ag_ui_id": said[-1].id}  # which tells a repeat from a new "yes"
    turn = await in_thread(service.journal.list, session=asked.thread_id, limit=1)
    for given in (contract.chat_input(last, each) for each in ([], earlier)) if turn else ():
        is_same = turn[0].input == fingerprint(contract.start_event(given))
        is_known = (
            last in given.values() or turn[0].run_id == asked.run_id or turn[0].status not in ENDED
        )
        if is_same and is_known and turn[0].status not in ("failed", "cancelled"):
            return (await call.reach(turn[0].run_id.replace("%", "%25"), "read"))[0], True
    given = contract.chat_input(last, [] if turn else earlier)
    return await call.start(name, ids.model_copy(update={"input": given})), False


async def _resume(call: Call, asked: ui.RunAgentInput) -> tuple[RunInfo, bool]:
    session = await call.reach_session(asked.thread_id, "send")
    last = await in_thread(call.service.journal.last_turn, session.key)
    if last is None:
        raise HTTPException(409, "This thread has asked nothing.")
    for entry in asked.resume or ():
        given = entry.payload if entry.status == "resolved" else "no"
        if isinstance(given, dict) and "editedArgs" in given:
            given["tool_kwargs"] = given.pop("editedArgs")
        run = await turns.answer(call, last[1], entry.interrupt_id, given)
    return run, True


class _View:
    """Writes a turn as AG-UI's events. One that `is_again` is shown anew, in place of what the
    client has of it, so that nothing is missed or doubled."""

    def __init__(self, asked: ui.RunAgentInput, run: RunInfo, is_again: bool) -> None:
        self._asked, self._run, self._is_again = asked, run, is_again
        self._ids: dict[str, Any] = {"thread_id": asked.thread_id, "run_id": asked.run_id}
        self._open: str | None = None
        self._begun: list[int] = []
        self._calls: list[dict[str, Any]] = []

    def opening(self) -> Iterator[ui.BaseEvent]:
        yield ui.RunStartedEvent(**self._ids)
        messages = self._asked.messages
        users = [at for at, each in enumerate(messages) if each.role == "user"]
        if self._is_again and users and users[-1] + 1 < len(messages):
            yield ui.MessagesSnapshotEvent(messages=messages[: users[-1] + 1])

    def of(self, event: turns.Text | Streamed | turns.Rest) -> Iterator[ui.BaseEvent]:
        if isinstance(event, turns.Text):
            if not (event.offset and self._open):
                yield from self._close()
                self._begun.append(event.message)
                self._open = (
                    f"{self._run.run_id}:{event.message}.{self._begun.count(event.message)}"
                )
                yield ui.TextMessageStartEvent(message_id=self._open, role="assistant")
            yield ui.TextMessageContentEvent(message_id=self._open, delta=event.delta)
        elif isinstance(event, turns.Rest):
            yield from self._close()
            yield self._ending(event)
        elif event.child:
            if event.type != "AgentInput":
                whose = event.data.get("current_agent_name") or event.child.workflow
                yield ui.CustomEvent(name=f"{whose}.{event.type}", value=event.data)
        elif event.type in ("ToolCall", "ToolCallResult"):
            yield from self._close()
            yield from self._tool(event)
        elif event.type not in _ORDINARY and "question_id" not in event.data:
            yield ui.CustomEvent(name=event.type, value=event.data)

    def _close(self) -> Iterator[ui.BaseEvent]:
        if self._open:
            yield ui.TextMessageEndEvent(message_id=self._open)
        self._open = None

    def _tool(self, event: Streamed) -> Iterator[ui.BaseEvent]:
        data, message = event.data, f"{self._run.run_id}:{event.number}"
        if event.type == "ToolCall":  # some models number each reply's calls from the start
            self._calls.append(data | {"id": (id_ := f"{message}:{data['tool_id']}")})
            yield ui.ToolCallStartEvent(
                tool_call_id=id_,
                tool_call_name=data["tool_name"],
                parent_message_id=f"{message}.call",
            )
            yield ui.ToolCallArgsEvent(tool_call_id=id_, delta=json_text(data["tool_kwargs"]))
            yield ui.ToolCallEndEvent(tool_call_id=id_)
        for call in [each for each in self._calls if each["tool_id"] == data["tool_id"]][-1:]:
            if event.type == "ToolCallResult":
                self._calls.remove(call)
                content = data["tool_output"]["content"]
                yield ui.ToolCallResultEvent(
                    message_id=message, tool_call_id=call["id"], content=content, role="tool"
                )

    def _ending(self, rest: turns.Rest) -> ui.BaseEvent:
        if rest.trouble:
            return ui.RunErrorEvent(message=rest.trouble, code=rest.run["status"])
        if not rest.questions:
            return ui.RunFinishedEvent(**self._ids, result=rest.run["result"])
        interrupts = list(map(self._interrupt, rest.questions))
        return ui.RunFinishedEvent(
            **self._ids, outcome=ui.RunFinishedInterruptOutcome(interrupts=interrupts)
        )

    def _interrupt(self, question: dict[str, Any]) -> ui.Interrupt:
        about, deadline = (question["event"] or {}).get("data", {}), question["deadline"]
        fitting = (
            call
            for call in self._calls
            if call["tool_name"] == about.get("tool_name")
            and call["tool_kwargs"].keys() <= about.get("tool_kwargs", {}).keys()
        )
        call = max(
            fitting,
            key=lambda c: sum(about["tool_kwargs"][k] == v for k, v in c["tool_kwargs"].items()),
            default=None,
        )
        return ui.Interrupt(
            id=question["id"],
            reason="tool_call" if call else "input_required",
            message=question["text"],
            tool_call_id=call["id"] if call else None,
            response_schema=turns.schema_of(question),
            expires_at=datetime.fromtimestamp(deadline, UTC).isoformat() if deadline else None,
        )

"""`WorkflowClient`: runs on a server, with the interface of local ones.

In a step, the start, each event sent and the ending are recorded calls, and the remote run's id is
the start's key. So a step that runs again finds its run.
"""

import asyncio
import json
import logging
import os
import time
import warnings
from collections.abc import AsyncIterator, Collection, Generator, Iterable, Mapping
from contextlib import suppress
from datetime import datetime
from functools import cache
from typing import Any
from urllib.parse import quote

import httpx2
from pydantic import BaseModel, create_model
from pydantic_core import PydanticSerializationError, to_jsonable_python

from treadle.agents import events as agent_events
from treadle.agents.tools.approval import ApprovalRequiredEvent
from treadle.journal.codec import fingerprint
from treadle.journal.protocol import ENDED
from treadle.models.messages import ChatMessage, untrusted_messages
from treadle.models.providers.clients import LoopClients
from treadle.runs.search import checked_tags
from treadle.support.errors import InputError, RemoteError, WorkflowCancelledByUser
from treadle.support.pydantic_internals import validator_of
from treadle.workflow.core.work import OPEN, RAISED, RETURNED
from treadle.workflow.definition import events
from treadle.workflow.definition.events import Event, InputRequiredEvent, StartEvent, StopEvent
from treadle.workflow.effects.calls import RecordedCall, record_call, recording_frame
from treadle.workflow.effects.frame import current
from treadle.workflow.effects.questions import is_question_id
from treadle.workflow.runtime.sessions import check_session_id
from treadle.workflow.runtime.start import check_run_id

_OWN_TYPES: list[type[BaseModel]] = [
    *(ApprovalRequiredEvent, InputRequiredEvent, StopEvent, events.HumanResponseEvent),
    *(events.WorkflowFailedEvent, events.WorkflowTimedOutEvent, events.WorkflowCancelledEvent),
    *(agent_events.AgentInput, agent_events.AgentStream, agent_events.AgentOutput),
    *(agent_events.ToolCall, agent_events.ToolCallResult),
]
_BUSY = (429, 502, 503, 504)
_WAIT_SECONDS = 30
_starting: set[asyncio.Task[None]] = set()
"""A start goes on even if its handler is dropped."""

_log = logging.getLogger("treadle")


class WorkflowClient:
    """Calls the workflows of the server at `url`: `await client.run("orders", sku=4)`.

    `token` is sent as a bearer token. `types` are the event and result classes to rebuild, by name;
    a result of another class is a dict. While the server is away or busy, a request is tried again
    for `patience` seconds.
    """

    def __init__(
        self,
        url: str,
        *,
        token: str | None = None,
        types: Iterable[type[BaseModel]] = (),
        patience: float = 60.0,
    ) -> None:
        if not url.startswith(("http://", "https://")) or "@" in url.split("/")[2]:
            raise InputError("url is like http://localhost:8000, with no password. Use token=.")
        if token and not (token.isascii() and token.strip().isprintable()):
            raise InputError("A token is one line of ASCII text, and this one is not.")
        if not (isinstance(patience, int | float) and patience >= 0):
            raise InputError(f"patience is a number of seconds, not {patience!r}.")
        self.url = url.rstrip("/")
        """The server's address."""
        self._patience = patience
        self._types = {kind.__name__: kind for kind in (*_OWN_TYPES, *types)}
        headers = {"authorization": f"Bearer {token.strip()}"} if token else {}
        self._clients = LoopClients(
            lambda: httpx2.AsyncClient(
                base_url=self.url,
                headers=headers,
                timeout=httpx2.Timeout(2 * _WAIT_SECONDS, connect=10),
                limits=httpx2.Limits(max_connections=None),  # each awaited run holds one
            )
        )

    def __repr__(self) -> str:
        return f"WorkflowClient({self.url!r})"

    def run(
        self,
        workflow: str,
        /,
        start_event: StartEvent | None = None,
        *,
        run_id: str | None = None,
        **fields: Any,
    ) -> "RemoteHandler":
        """Start a run of the workflow served under that name, with `fields` as its input.

        Await the handler for the result. The same `run_id` and input again give the same run. In a
        step the start is recorded, so a resumed step finds its run and starts no second one. An
        agent takes `session_id` among its fields, as it does in a script.
        """
        return self._start(workflow, start_event, run_id, fields, {})

    def start(
        self,
        workflow: str,
        input: Mapping[str, Any] | None = None,
        *,
        run_id: str | None = None,
        start_at: datetime | None = None,
        priority: int = 0,
        tags: Collection[str] = (),
    ) -> "RemoteHandler":
        """`run`, with the options of `Runs.start`. Await `accepted()` to know that it is stored."""
        if not isinstance(start_at, datetime | None):
            raise InputError(f"start_at is a datetime, not {start_at!r:.80}.")
        when = start_at and start_at.astimezone().isoformat()
        how = {"start_at": when, "priority": priority, "tags": checked_tags(tags)}
        return self._start(workflow, None, run_id, dict(input or {}), how)

    def session(self, session_id: str) -> "RemoteSession":
        """A conversation on the server, which its first message begins."""
        return RemoteSession(self, check_session_id(session_id))

    async def sessions(self) -> list[str]:
        """The ids of the sessions that this caller may read, newest first."""
        ids, cursor = [], ""
        while True:
            page = await self._ask("GET", f"sessions?limit=500{cursor}")
            ids += [each["session_id"] for each in page["sessions"]]
            if page["next"] is None:
                return ids
            cursor = f"&cursor={page['next']}"

    def _start(
        self,
        workflow: str,
        start_event: StartEvent | None,
        run_id: str | None,
        fields: dict[str, Any],
        how: dict[str, Any],
    ) -> "RemoteHandler":
        loop, frame, pending = asyncio.get_running_loop(), recording_frame(current.get()), None
        if start_event is not None and fields:
            warnings.warn(
                "run() ignores its other keywords when given a start_event.", stacklevel=3
            )
        given = _json_of(fields if start_event is None else start_event)
        run_id = None if run_id is None else check_run_id(run_id)
        if frame is not None:
            pending = RecordedCall.now(
                frame,
                "call",
                f"remote {workflow}",
                fingerprint([given, run_id, *filter(None, [how.get("session_id")])]),
            )
        handler = RemoteHandler(self, run_id or (pending.key if pending else os.urandom(12).hex()))
        if pending:
            pending.attempt.on_cancel = pending.attempt.on_cancel or []
            pending.attempt.on_cancel.append(handler._cancel_with_caller)
        handler._start = loop.create_task(handler._begin(workflow, given, how, pending))
        _starting.add(handler._start)
        handler._start.add_done_callback(_starting.discard)
        return handler

    def handler(self, run_id: str) -> "RemoteHandler":
        """The handler of a run that the server already has. A wrong id raises once it is used."""
        return RemoteHandler(self, check_run_id(run_id))

    async def _ask(self, method: str, path: str, body: Any = None, *, once: bool = False) -> Any:
        """The reply's JSON. With `once`, a request that may have arrived is not sent again."""
        retry = _Retry(self)
        while True:
            try:
                response = await (await self._clients.get()).request(method, path, json=body)
            except httpx2.TransportError as error:
                is_unsent = isinstance(error, httpx2.ConnectError | httpx2.ConnectTimeout)
                await retry.after(error, may=is_unsent or not once)
                continue
            if response.is_success:
                try:
                    return None if response.status_code == 204 else response.json()
                except ValueError:
                    raise RemoteError(
                        f"The reply from {self.url} is not JSON. Check that it is the address of a "
                        "treadle server, with no login page in front of it."
                    ) from None
            await retry.after(response, may=not once or "retry-after" in response.headers)

    def _rebuilt(self, kind: type[BaseModel], data: dict[str, Any]) -> Any:
        if kind is events.WorkflowFailedEvent:
            data = {**data, "exception": RemoteError(data["exception"]["message"])}
        if kind is agent_events.AgentOutput:
            data = {key: value for key, value in data.items() if key != "text"}
        with (
            untrusted_messages()
        ):  # fields come by name, and an event's `__init__` would want aliases
            validate = validator_of(kind).validate_python
            return validate(data, by_name=True, self_instance=kind.__new__(kind))

    def _event(self, name: str, data: dict[str, Any]) -> Event:
        is_question = is_question_id(data.get("question_id"))
        kind = self._types.get(name) or _stand_in(name, is_question)
        is_stamp = is_question and "question_id" not in kind.model_fields
        question_id = data.pop("question_id") if is_stamp else None
        return events.stamped(self._rebuilt(kind, data), question_id)


class RemoteSession:
    """A conversation on a server. `WorkflowClient.session` gives one."""

    def __init__(self, client: WorkflowClient, session_id: str) -> None:
        self.session_id = session_id
        """The id that the server knows it by."""
        self._client, self._path = client, f"sessions/{quote(session_id, safe='')}"

    def __repr__(self) -> str:
        return f"RemoteSession({self._client.url!r}, {self.session_id!r})"

    def run(self, workflow: str, /, *, run_id: str | None = None, **fields: Any) -> "RemoteHandler":
        """Take the next turn, as `WorkflowClient.run` starts a run. It waits for those before
        it."""
        return self._client._start(workflow, None, run_id, fields, {"session_id": self.session_id})

    async def messages(self) -> list[ChatMessage]:
        """The messages of its completed turns."""
        held = (await self._client._ask("GET", self._path))["messages"]
        with untrusted_messages():
            return [ChatMessage(**message) for message in held]

    async def erase(self) -> None:
        """Erase it and its runs from the server's journal."""
        await self._client._ask("DELETE", self._path)


class RemoteHandler:
    """A run on a server. Await it for the result, stream it, send it events or cancel it.

    `WorkflowClient.run` and `WorkflowClient.handler` make one. A failed run raises `RemoteError`,
    as does a request that the server refuses; a cancelled run raises `WorkflowCancelledByUser`.
    """

    def __init__(self, client: WorkflowClient, run_id: str) -> None:
        self.run_id = run_id
        """The id to find the run by, with `WorkflowClient.handler`."""
        self._client, self._path = client, f"runs/{quote(run_id, safe='')}"
        self._start: asyncio.Task[None] | None = None
        self._watch: asyncio.Task[dict[str, Any]] | None = None
        self._is_done = False

    def __repr__(self) -> str:
        return f"RemoteHandler({self._client.url!r}, run_id={self.run_id!r})"

    async def _begin(
        self, workflow: str, given: Any, how: dict[str, Any], pending: RecordedCall | None
    ) -> None:
        if pending and pending.is_held:
            raise asyncio.CancelledError
        if pending and pending.entry.outcome != OPEN:
            await pending.wait_for_order()
            pending.outcome()
            # A step's retry reopens a failed run, as it does a failed child.
            if pending.is_reused and (await self._client._ask("GET", self._path))["error"]:
                await self._act("resume")
            return
        try:
            if pending:  # the key depends on records that must not be lost to a power cut
                with pending.ledger.lock:
                    pending.ledger.advance()
                await pending.run.synced()
            body = {"input": given, "run_id": self.run_id, **how}
            await self._client._ask("POST", f"workflows/{quote(workflow, safe='')}/runs", body)
        except RemoteError as error:
            if pending:
                await pending.settle(RAISED, error)
            raise
        if pending:
            await pending.settle(RETURNED, self.run_id)

    async def _act(self, action: str) -> None:
        """Do what needs no doing for a run that has ended."""
        try:
            await self._client._ask("POST", f"{self._path}/{action}")
        except RemoteError as error:
            if error.status != 409:
                raise

    async def accepted(self) -> None:
        """Wait until the server has stored the run, which then goes on without this process."""
        if self._start:
            await asyncio.shield(self._start)

    def is_done(self) -> bool:
        """Whether the run is known to have ended. The first call begins to watch it."""
        if self._watch is None and not self._is_done:
            self._watch = asyncio.get_running_loop().create_task(self._ending())
        if self._watch and self._watch.done() and not self._is_done:
            lost = self._watch
            self._watch = None
            lost.result()
        return self._is_done

    async def _ending(self) -> dict[str, Any]:
        await self.accepted()
        while True:
            run: dict[str, Any] = await self._client._ask(
                "GET", f"{self._path}?wait={_WAIT_SECONDS}"
            )
            if run["status"] in ENDED:
                self._is_done = True
                return run

    async def _outcome(self) -> dict[str, Any]:
        """A failure is raised inside the recorded call, so that a retry doesn't keep it."""
        run = await self._ending()
        if run["status"] == "failed":
            raise RemoteError(f"Run {self.run_id!r} failed: {run['error']}")
        return run

    async def _recorded(self, what: str, request: Any, call: Any) -> Any:
        await self.accepted()
        return await record_call(
            current.get(), "call", what, [self.run_id, request], lambda _: call(), uses_key=False
        )

    def __await__(self) -> Generator[Any, None, Any]:
        run = yield from self._recorded("remote result", None, self._outcome).__await__()
        self._is_done = True
        if run["status"] == "cancelled":
            raise WorkflowCancelledByUser(f"Run {self.run_id!r} was cancelled.")
        kind = self._client._types.get(run["result_type"])
        return run["result"] if kind is None else self._client._rebuilt(kind, run["result"])

    async def stream_events(
        self, *, after: int = 0, children: bool = False
    ) -> AsyncIterator[Event]:
        """The run's events after its first `after` journalled ones, up to its ending.

        A lost connection is made again, and no text is missed. With `children`, the events of its
        sub-agents and child runs come too, but for their endings.
        """
        await self.accepted()
        client, retry = self._client, _Retry(self._client)
        asked = set()  # each connection repeats the open questions of the run's children
        replies = _Replies()
        while True:
            problem: httpx2.Response | Exception = EOFError()
            try:
                async with (await client._clients.get()).sse(
                    f"{self._path}/events?children={str(children).lower()}",
                    headers={"last-event-id": str(after)},
                    max_event_size=None,
                ) as source:
                    if source.response.status_code == 204:
                        break
                    if source.response.is_success:
                        retry = _Retry(client)
                        replies.heard.clear()
                        async for message in source:
                            after, sent = int(message.id or after), json.loads(message.data)
                            if not replies.is_new(sent):
                                continue
                            event = client._event(sent["type"], sent["data"])
                            if (question := events.asked_as(event)) not in asked:
                                asked |= {question} - {None}
                                yield event
                    else:
                        await (problem := source.response).aread()
            except httpx2.TransportError as error:
                problem = error
            await retry.after(problem)
        self._is_done = True

    async def send_event(self, event: Event) -> None:
        """Send the run an event, such as an answer. It is on the server's disk on return."""
        body = {"type": type(event).__name__, "data": _json_of(event)}
        path = f"{self._path}/events"
        await self._recorded(
            "remote send", body, lambda: self._client._ask("POST", path, body, once=True)
        )

    async def cancel_run(self) -> None:
        """End the run and its children for good."""
        await self.accepted()
        await self._act("cancel")
        self._is_done = True

    async def _cancel_with_caller(self) -> None:
        assert self._start
        [trouble] = await asyncio.gather(self._start, return_exceptions=True)
        if self._is_done or isinstance(trouble, RemoteError):  # a refused id may be another's run
            return
        try:
            await self._act("cancel")
        except RemoteError as error:
            _log.warning("Run %r was not cancelled with its caller. %s", self.run_id, error)


class _Replies:
    """Puts replies together from their pieces, and tells what a new connection only repeats."""

    def __init__(self) -> None:
        self._shown: dict[str, str] = {}
        self._seen: dict[str, int] = {}
        self.heard: dict[str, int] = {}
        """Like `_seen`, the number of each child's last event, but on this connection."""

    def is_new(self, sent: dict[str, Any]) -> bool:
        """Whether to show an event. A piece of a reply is given the `response` so far."""
        data, child = sent["data"], sent.get("child", {})
        run, number = child.get("run_id", ""), child.get("id")
        is_old = self.heard.get(run, 0) < self._seen.get(run, 0)
        if number:
            self.heard[run] = number
        if is_old:
            return False
        if sent["type"] != "AgentStream":
            self._seen[run] = number or self._seen.get(run, 0)
            if sent["type"] == "AgentOutput":
                self._shown.pop(run, None)
            return True
        shown, offset = self._shown.get(run, ""), data.pop("offset")
        if not data["delta"]:  # reasoning, or a call that is being written
            data["response"] = shown
            return True
        had = shown[offset : offset + len(data["delta"])]
        if data["delta"].startswith(had):
            data["delta"] = data["delta"][len(had) :]
        else:  # the model was asked again after a crash, and says something else
            shown = shown[:offset]
        self._shown[run] = data["response"] = shown + data["delta"]
        return bool(data["delta"])


class _Retry:
    """Pauses between the attempts at one request, until the client's patience ends."""

    def __init__(self, client: WorkflowClient) -> None:
        self._client, self._pause = client, 0.01
        self._until: float | None = None

    async def after(self, problem: httpx2.Response | Exception, *, may: bool = True) -> None:
        pause = self._pause = min(2 * self._pause, 2.0)
        if isinstance(problem, httpx2.Response):
            error = RemoteError(_refusal(problem), problem.status_code)
            may &= problem.status_code in _BUSY
            with suppress(ValueError):
                pause = float(problem.headers.get("retry-after", pause))
        else:
            error = RemoteError(
                f"The server at {self._client.url} can't be reached ({type(problem).__name__}). "
                "Check the address, and that it runs."
            )
        self._until = self._until or time.monotonic() + self._client._patience
        if not may or time.monotonic() + pause > self._until:
            raise error
        await asyncio.sleep(pause)


def _refusal(response: httpx2.Response) -> str:
    try:
        detail = response.json()["detail"]
        if not isinstance(detail, str):
            detail = "; ".join(f"{'.'.join(map(str, e['loc'][1:]))}: {e['msg']}" for e in detail)
    except (ValueError, LookupError, TypeError):
        detail = response.reason_phrase
    return f"The server answered {response.status_code}: {detail}"


def _json_of(value: Any) -> Any:
    """An event gives only what was set: a default, such as the time, is the server's to fill in."""
    unset = None
    if isinstance(value, Event):  # a container may have been filled since
        held = {k for k, v in vars(value).items() if isinstance(v, list | dict | set | BaseModel)}
        unset = vars(value).keys() - value.model_fields_set - held
    try:
        return to_jsonable_python(value, exclude=unset, inf_nan_mode="strings")
    except (PydanticSerializationError, UnicodeError) as error:
        raise InputError(f"This can't be sent as JSON: {error}.") from None


@cache
def _stand_in(name: str, is_question: bool) -> type[Event]:
    """A class for events whose own was not given. Their fields are its extras."""
    return create_model(name, __base__=InputRequiredEvent if is_question else Event)

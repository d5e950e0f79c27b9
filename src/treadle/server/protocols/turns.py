"""One turn of a chat, as every protocol needs it: its text, its tool calls, and how it ends."""

import json
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from dataclasses import dataclass
from typing import Any

from fastapi import HTTPException
from fastapi.exceptions import RequestValidationError

from treadle.journal.protocol import RunEndedError, RunInfo
from treadle.models.messages import ChatMessage, untrusted_messages
from treadle.runs.answers import ConflictError
from treadle.runs.follow import Streamed
from treadle.server import shapes
from treadle.server.calls import Calling
from treadle.server.contract import checked
from treadle.server.guard import invalid
from treadle.support.errors import InputError, TreadleError

Json = dict[str, Any]


@dataclass(frozen=True)
class Text:
    """A piece of a message. One with the `offset` 0 begins it, or begins it again after a crash."""

    message: int
    delta: str
    offset: int


@dataclass(frozen=True)
class Rest:
    """How a turn stands once it has ended, needs a person, or has lost its server."""

    run: Json
    after: int
    """How many stored events came before."""

    @property
    def questions(self) -> list[Json]:
        return [q for q in self.run["questions"] if q["is_for_a_person"] and not q["is_answered"]]

    @property
    def trouble(self) -> str | None:
        """Why there is neither an answer nor a question."""
        if self.run["status"] == "completed" or self.questions:
            return None
        if self.run["status"] == "cancelled":
            return "The run was cancelled."
        stopped = f"The server is stopping. Run {self.run['run_id']!r} goes on when it is back."
        return str(self.run["error"] or self.run["problem"] or stopped)


async def unfold(
    call: Calling, run: RunInfo, after: int = 0
) -> AsyncGenerator[Text | Streamed | Rest, None]:
    """The run's text and other events, and last how it stands. Its result is the last text."""
    service, said, message = call.service, list[str](), after
    contract = service.contract(run.served or "")
    async with aclosing(service.follow(run, run, after, or_stuck=True)) as events:
        async for event in events:
            after = event.number if event.is_stored and not event.child else after
            if event.type != "AgentStream" or event.child:
                yield event
            elif event.data["delta"] and (
                event.data["current_agent_name"] not in contract.thinking_agents
            ):
                if not event.data["offset"]:
                    said, message = [], after
                said.append(event.data["delta"])
                yield Text(message, event.data["delta"], event.data["offset"])
    rest = Rest(await service.describe(run.run_id, run), after)
    if rest.run["status"] == "completed":
        streamed, whole = "".join(said), text_of(rest.run["result"])
        if not (streamed and whole.startswith(streamed)):
            streamed, message = "", after
        if whole != streamed:
            yield Text(message, whole[len(streamed) :], len(streamed))
    yield rest


def text_of(result: Any) -> str:
    """A run's result as a chat shows it."""
    for said in (
        (result.get("text"), result.get("answer")) if isinstance(result, dict) else [result]
    ):
        if isinstance(said, str):
            return said
    return json.dumps(result, ensure_ascii=False)


def message_of(role: str, content: Any, **more: Any) -> ChatMessage:
    """A message whose `content` is text, or a list of texts and pictures in either protocol's
    form."""
    blocks = []
    for part in content if isinstance(content, list) else [{"type": "text", "text": content or ""}]:
        part = part if isinstance(part, dict) else {}
        source = part.get("image_url") or part.get("source")
        if part.get("type") == "text":
            blocks.append({"block_type": "text", "text": part.get("text")})
        elif part.get("type") in ("image", "image_url") and isinstance(source, dict):
            held = {"image": source.get("value")} if source.get("type") == "data" else {}
            blocks.append(
                {
                    "block_type": "image",
                    **(held or {"url": source.get("url") or source.get("value")}),
                }
            )
        else:
            raise invalid("A message holds only text and images.", "body", "messages")
    fields = {"role": "system" if role == "developer" else role, "blocks": blocks, **more}
    with untrusted_messages():
        return checked(ChatMessage, fields, "body", "messages")


async def answer(call: Calling, run_id: str, question_id: str, given: Any) -> RunInfo:
    """Answer a question with text, a verdict or an event's fields. A repeat changes nothing."""
    run, top, who = await call.reach(run_id.replace("%", "%25"), "send")
    questions = (await call.service.describe(run.run_id, top))["questions"]
    for question in (q for q in questions if q["id"] == question_id and not q["is_answered"]):
        kind, form = next(iter(question["answers"].items()), ("HumanResponseEvent", {}))
        if isinstance(given, bool):
            given = "yes" if given else "no"
        fields = given if isinstance(given, dict) else {next(iter(form), "response"): given}
        sent = shapes.Send(type=kind, data=fields, question_id=question_id)
        with suppress(ConflictError, RunEndedError):  # the stream then shows which answer counted
            await call.service.send(run, top, sent, who.name)
    return top


def schema_of(question: Json) -> Json:
    """The JSON schema of the fields that answer a question."""
    if question["event"] and question["event"]["type"] == "ApprovalRequiredEvent":
        verdict = {"approved": {"type": "boolean"}}
        return {"type": "object", "properties": verdict, "required": ["approved"]}
    own: Json = next(iter(question["schemas"].values()), {})
    fields = {k: v for k, v in own.get("properties", {}).items() if k != "question_id"}
    if not fields:
        return {
            "type": "object",
            "properties": {"response": {"type": "string"}},
            "required": ["response"],
        }
    return {**own, "properties": fields}


def bookmark(rest: Rest) -> str:
    """Text that a client sends back to answer the turn's first question. It grants nothing."""
    place = [rest.run["run_id"], rest.questions[0]["id"], rest.after]
    return urlsafe_b64encode(json.dumps(place).encode()).decode()


def bookmarked(text: str) -> tuple[str, str, int]:
    """The run, the question and the place in the stream that `bookmark` wrote."""
    try:
        run_id, question_id, after = json.loads(urlsafe_b64decode(text))
        return str(run_id), str(question_id), max(int(after), 0)
    except (ValueError, TypeError, OverflowError):
        raise invalid("This names no question that the server asked.", "body") from None


def refusal(error: Exception) -> tuple[int, str]:
    """The status and the words of a refusal, for a protocol that has its own form for those."""
    if isinstance(error, HTTPException):
        return error.status_code, str(error.detail)
    if isinstance(error, RequestValidationError):
        problems = (f"{'.'.join(map(str, e['loc'][1:]))}: {e['msg']}" for e in error.errors())
        return 400, "; ".join(problem.removeprefix(": ") for problem in problems)
    if isinstance(error, ConflictError | RunEndedError):
        return 409, str(error)
    if isinstance(error, InputError):
        return 400, str(error)
    raise error


REFUSALS = (HTTPException, RequestValidationError, TreadleError)

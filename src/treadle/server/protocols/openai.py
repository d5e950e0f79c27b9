"""OpenAI's chat completions, in which `model` is a served name.

A client sends the whole conversation each time, so a question is a reply that ends in a bookmark,
which Markdown hides. The user's next message answers it.
"""

import re
import time
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Any, Literal
from urllib.parse import quote

from fastapi import APIRouter, Response
from pydantic import BaseModel, Field
from sse_starlette import EventSourceResponse

from treadle.journal.codec import fingerprint
from treadle.journal.protocol import RunInfo
from treadle.runs import history
from treadle.server import shapes
from treadle.server.calls import Call, Json, json_text
from treadle.server.contract import checked
from treadle.server.guard import invalid
from treadle.server.protocols import turns
from treadle.support.concurrency import in_thread

_BOOKMARK = re.compile(r"\n*\[question\]: # \(([\w=-]+)\)\s*$")
_RETRIED_WITHIN = 600  # seconds
_KINDS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}

router = APIRouter(include_in_schema=False)


class _Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[dict[str, Any]] | None = None


class _Request(BaseModel):
    """What is used of a request. The served agent has its own model, settings and tools."""

    model: str
    messages: list[_Message] = Field(min_length=1)
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None
    n: Literal[1] | None = None
    session_id: str | None = None
    run_id: str | None = None


@router.get("/v1/models")
async def models(call: Call) -> Json:
    from openai.types import Model

    await call.who("list")
    listed = (
        Model(id=name, created=0, object="model", owned_by="treadle")
        for name in call.service.contracts
    )
    return Json({"object": "list", "data": [model.to_dict() for model in listed]})


@router.post("/v1/chat/completions")
async def complete(call: Call) -> Response:
    try:
        asked = await call.body(_Request)
        run, after = await _begin(call, asked)
    except turns.REFUSALS as error:
        status, words = turns.refusal(error)
        return Json(_error(words, status), status, getattr(error, "headers", None))
    about: dict[str, Any] = {
        "id": f"chatcmpl-{run.run_id}",
        "created": int(run.created),
        "model": asked.model,
    }
    headers = {"X-Run-Id": quote(run.run_id, safe="")}
    if asked.stream:
        wants_usage = bool((asked.stream_options or {}).get("include_usage"))
        return EventSourceResponse(
            _chunks(call, run, after, about, wants_usage), headers=headers, sep="\n"
        )
    rest = turns.Rest(
        await call.unless_gone(call.service.settled(run.run_id, run, None, or_stuck=True)), after
    )
    if rest.trouble:  # asking again would only find the same run, unless the server is stopping
        is_final = rest.run["status"] != "running"
        headers["X-Should-Retry"] = "false" if is_final else "true"
        return Json(_error(rest.trouble, 500), 500 if is_final else 503, headers)
    if rest.questions:
        state = await in_thread(history.progress_of, call.service.journal, run.run_id)
        rest = turns.Rest(rest.run, state.streamed)
    return Json(_completion(rest, about), headers=headers)


async def _begin(call: Call, asked: _Request) -> tuple[RunInfo, int]:
    """Start the turn or answer its question. Gives its run, and the place to go on from."""
    *earlier, last = (turns.message_of(each.role, each.content) for each in asked.messages)
    if last.role != "user":
        raise invalid("The last message must be the user's.", "body", "messages")
    if (
        earlier
        and earlier[-1].role == "assistant"
        and (mark := _BOOKMARK.search(earlier[-1].content))
    ):
        asking, question_id, after = turns.bookmarked(mark[1])
        return await turns.answer(call, asking, question_id, last.content), after
    headers, who = call.request.headers, await call.who("list")
    session = asked.session_id or headers.get("x-session-id")
    earlier = [each for each in earlier if each.role != "tool" and each.content]
    for message in earlier:
        if _BOOKMARK.search(message.content):
            message.content = _BOOKMARK.sub("", message.content)
    contract = call.service.contract(asked.model)
    given = contract.chat_input(last, [] if session else earlier)
    run_id = asked.run_id or headers.get("idempotency-key")
    if run_id is None and headers.get("x-stainless-retry-count", "0") != "0":
        # OpenAI's SDKs try again by themselves, and say only that they do.
        same = fingerprint(contract.start_event(given)), session
        recent = await in_thread(
            call.service.journal.list, served=[contract.name], caller=who.name, limit=200
        )
        run_id = next(
            (
                r.run_id
                for r in recent
                if (r.input, r.session) == same and r.created > time.time() - _RETRIED_WITHIN
            ),
            None,
        )
    ids = checked(shapes.Start, {"run_id": run_id, "session_id": session}, "body")
    return await call.start(contract.name, ids.model_copy(update={"input": given})), 0


def _completion(rest: turns.Rest, about: dict[str, Any]) -> dict[str, Any]:
    from openai.types.chat import ChatCompletion

    text = _question(rest) if rest.questions else turns.text_of(rest.run["result"])
    choice = {
        "index": 0,
        "finish_reason": _ending(rest),
        "message": {"role": "assistant", "content": text},
    }
    whole = {**about, "object": "chat.completion", "choices": [choice], "usage": _usage(rest)}
    return ChatCompletion.model_validate(whole).to_dict()


async def _chunks(
    call: Call, run: RunInfo, after: int, about: dict[str, Any], wants_usage: bool
) -> AsyncIterator[str]:
    from openai.types.chat import ChatCompletionChunk

    def chunk(delta: dict[str, str] | None, ending: str | None = None, **more: Any) -> str:
        choices = [] if delta is None else [{"index": 0, "delta": delta, "finish_reason": ending}]
        whole = {**about, "object": "chat.completion.chunk", "choices": choices, **more}
        return json_text(ChatCompletionChunk.model_validate(whole).to_dict())

    yield chunk({"role": "assistant", "content": ""})
    gap = ""
    async with aclosing(turns.unfold(call, run, after)) as events:
        async for event in events:
            if isinstance(event, turns.Text):  # what was sent can't be taken back
                yield chunk({"content": ("" if event.offset else gap) + event.delta})
                gap = "\n\n"
            elif isinstance(event, turns.Rest) and event.trouble:
                yield json_text(_error(event.trouble, 500))
            elif isinstance(event, turns.Rest):
                if event.questions:
                    yield chunk({"content": gap + _question(event)})
                yield chunk({}, _ending(event))
                if wants_usage:
                    yield chunk(None, usage=_usage(event))
                yield "[DONE]"


def _question(rest: turns.Rest) -> str:
    return f"{rest.questions[0]['text'].strip()}\n\n[question]: # ({turns.bookmark(rest)})"


def _ending(rest: turns.Rest) -> str:
    result = rest.run["result"]
    return "length" if isinstance(result, dict) and result.get("truncated") is True else "stop"


def _usage(rest: turns.Rest) -> dict[str, int]:
    is_agents = rest.run["result_type"] == "AgentOutput"
    spent = rest.run["result"]["usage_by_agent"].values() if is_agents else ()
    usage = {
        name: sum(each[name] for each in spent) for name in ("prompt_tokens", "completion_tokens")
    }
    return usage | {"total_tokens": sum(usage.values())}


def _error(words: str, status: int) -> dict[str, Any]:
    kind = "server_error" if status >= 500 else _KINDS.get(status, "invalid_request_error")
    return {"error": {"message": words, "type": kind, "param": None, "code": None}}

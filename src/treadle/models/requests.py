"""A request to a model as a journal keeps it: as its difference from what the journal already has.

A request is a list of *parts*, each a JSON text: its settings, each tool, and each message. A
stored request is a list of these:

    "text"                        a part, in full
    ["same", start, count]        parts of the request before it in this run
    ["edit", at, head, tail, new] that request's part, of which only the middle has changed
    ["held", key, start, count]   messages of a list in the run's store, as it is at that record

So a conversation's messages are stored once, however many requests and runs of a session send them.
"""

import json
from bisect import bisect
from collections.abc import Mapping, Sequence
from itertools import compress, repeat
from operator import not_
from typing import Any

from treadle.models.messages import ChatMessage, ChatRequest
from treadle.workflow.core import plain
from treadle.workflow.core.ledger import Ledger
from treadle.workflow.core.store_values import OWN

_HISTORY, _RECALLED = f"{OWN}history", f"{OWN}recalled"
_HELD = ""
"""Stands in the list of a request's parts for one that the store holds."""
_WORTH_AN_EDIT = 100  # characters that it must save


def _text(part: object) -> str:
    return json.dumps(part, ensure_ascii=False, separators=(",", ":"), skipkeys=True, default=repr)


def _escaped(text: object) -> str:
    """As it stands inside a part, where a raw NUL stands for it. No JSON text has one."""
    return _text(text)[1:-1] if len(str(text)) > _WORTH_AN_EDIT else "\0"


def _messages_in(key: str, value: Any, *, is_plain: bool) -> Sequence[Any]:
    if key == _HISTORY:
        return [m for each in value for m in (each["messages"] if is_plain else each.messages)]
    return (
        value if is_plain or (type(value) is list and ChatMessage in map(type, value[-1:])) else ()
    )


def _message(role: str, blocks: Sequence[Mapping[str, Any]], calls: Any, tool_id: Any) -> Any:
    content = "\n".join(block.get("text", "[image]") for block in blocks)
    made = [
        {name: call[name] for name in ("tool_name", "tool_kwargs", "tool_id")} for call in calls
    ]
    more = {"tool_calls": made, "tool_id": tool_id}
    return {"role": role, "content": content, **{k: v for k, v in more.items() if v}}


def _held(sent: Sequence[ChatMessage], store: Mapping[str, Any]) -> list[tuple[str, int] | None]:
    """The key and place at which the store holds each message, or a copy of it.

    It is asked of a whole conversation at every turn, so what is done to all messages is in C.
    """
    recent: list[Any] = []
    places: list[tuple[str, int]] = []
    for key, value in store.items():
        messages = _messages_in(key, value, is_plain=False)
        start = max(len(messages) - len(sent) - 10, 0)
        recent += messages[start:]
        places += zip(repeat(key), range(start, len(messages)))
    unsent = dict(zip(map(id, recent), places, strict=True))
    found = [*map(unsent.pop, map(id, sent), repeat(None))]
    alike: dict[str, list[tuple[ChatMessage, tuple[str, int]]]] = {}
    for each, place in compress(zip(recent, places, strict=True), map(unsent.get, map(id, recent))):
        if type(each) is ChatMessage:
            alike.setdefault(each.content, []).append((each, place))
    for number, message in compress(enumerate(sent), map(not_, found)):
        copies = alike.get(message.content, [])
        if copy := next((each for each in copies if each[0] == message), None):
            copies.remove(copy)
            found[number] = copy[1]
    return found


def difference(request: ChatRequest, llm: Any, ledger: Ledger) -> list[Any]:
    """The request as it is to be stored. The run's lock must be held."""
    store, before = ledger.state.store.values, ledger.last_request
    held = _held(request.messages, store)
    places, recalled = {part: at for at, part in enumerate(before)}, _escaped(store.get(_RECALLED))
    stored: list[Any] = []
    parts: list[str] = []

    def add_range(*where: str, at: int) -> None:
        last = stored[-1] if stored else ""
        if type(last) is list and last[:-2] == [*where] and last[-2] + last[-1] == at:
            last[-1] += 1
        else:
            stored.append([*where, at, 1])

    def add(part: object) -> None:
        text = _text(part).replace(recalled, "\0")
        if text in places:
            add_range("same", at=places[text])
        else:
            stored.append(_edit(before, min(len(parts), len(before) - 1), text))
        parts.append(text)

    settings = {name: getattr(request, name) for name in ("schema", "max_tokens", "temperature")}
    settings |= {"tool_choice": request.tools and request.tool_choice}
    settings = {name: value for name, value in settings.items() if value not in (None, (), [])}
    add({"model": llm.metadata.model_name, **settings})
    for tool in request.tools:
        add({"tool": tool.name, "description": tool.description, "parameters": tool.parameters})
    if isinstance(own := getattr(llm, "system_prompt", None), str) and own:
        add({"role": "system", "content": own})
    for message, found in zip(request.messages, held, strict=True):
        if found:
            add_range("held", found[0], at=found[1])
            parts.append(_HELD)
        else:
            blocks, calls = [*map(vars, message.blocks)], map(vars, message.tool_calls)
            add(_message(message.role, blocks, calls, message.tool_id))
    ledger.last_request = parts
    return stored


def _shared(one: str, other: str) -> int:
    """How many characters both begin with."""
    sizes = range(1, min(len(one), len(other)) + 1)
    return bisect(sizes, False, key=lambda size: not other.startswith(one[:size]))


def _edit(before: Sequence[str], at: int, text: str) -> str | list[Any]:
    old = before[at] if before else ""
    head = _shared(old, text)
    tail = _shared(old[head:][::-1], text[head:][::-1])
    return (
        text
        if head + tail < _WORTH_AN_EDIT
        else ["edit", at, head, tail, text[head : -tail or None]]
    )


def parts_of(stored: Sequence[Any], before: Sequence[Any]) -> list[Any]:
    """A stored request's parts, given those of the one before. A held message is its key and
    place."""
    parts: list[Any] = []
    for piece in stored:
        match piece:
            case ["same", start, count]:
                parts += before[start : start + count]
            case ["edit", at, head, tail, new]:
                parts.append(before[at][:head] + new + before[at][len(before[at]) - tail :])
            case ["held", key, start, count]:
                parts += ((key, at) for at in range(start, start + count))
            case _:
                parts.append(piece)
    return parts


def whole(parts: Sequence[Any], store: Mapping[str, Any]) -> dict[str, Any]:
    """A request's `settings`, `tools` and `messages`, given the store in plain data."""
    keys = {part[0] for part in parts if isinstance(part, tuple)}
    lists = {key: _messages_in(key, store[key], is_plain=True) for key in keys}

    def read(part: Any) -> Any:
        if isinstance(part, str):
            return json.loads(part.replace("\0", _escaped(store.get(_RECALLED))))
        held = lists[part[0]][part[1]]
        return plain.jsonable(_message(*map(held.get, ("role", "blocks", "tool_calls", "tool_id"))))

    settings, *rest = map(read, parts)
    tools, messages = ([part for part in rest if name in part] for name in ("tool", "role"))
    return {"settings": settings, "tools": tools, "messages": messages}

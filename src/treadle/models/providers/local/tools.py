"""Tool calling for a local model: a prompt that offers the tools, and a grammar for the calls.

Many chat templates drop tools, so both the offer and the calls so far travel as plain text.
"""

import json
import re
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any

from treadle.models.messages import ChatMessage, ImageBlock, TextBlock, ToolSelection, ToolSpec
from treadle.support.errors import ReplyCutOffError
from treadle.support.json_values import as_json_text

OPEN, _CLOSE = "<tool_call>", "</tool_call>"
_MAX_CALLS = 4  # in one reply: a small model would go on for ever
# One layout, since free white space is a place to get stuck; a keyword it lacks is passed over.
_LAYOUT = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    "coerce_one_of": True,
    "lenient": True,
}
# "<|im_end|>" in a file is only text, and so are the marks of SmolVLM, Gemma and llama.cpp.
_CONTROL = re.compile(r"<(?=\||(?:start|end)_of_\w+>|fake_token_around_image>|__media)")
_OFFER = """You have access to the following tools:
<tools>{tools}</tools>

To call tools, reply in exactly this format, with no other text:
<tool_call>[{{"name": "tool_name", "arguments": {{"argument": "value"}}}}]</tool_call>"""


Piece = str | ImageBlock


def as_turns(
    messages: Sequence[ChatMessage], tools: Sequence[ToolSpec]
) -> list[tuple[str, list[Piece]]]:
    """The conversation in the roles that any template takes, with the tools offered at its head."""
    turns: list[tuple[str, list[Piece]]]
    turns = [("system", _pieces(message)) for message in messages if message.role == "system"]
    if tools:
        offered = [
            {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
            for tool in tools
        ]
        turns.append(("system", [_OFFER.format(tools=as_json_text(offered))]))
    names = {call.tool_id: call.tool_name for m in messages for call in m.tool_calls}
    for message in messages:
        if message.role == "tool":
            name = names.get(message.tool_id or "", "the tool")
            turns.append(("user", [f"Result of {name}: ", *_pieces(message)]))
        elif message.tool_calls and tools:  # with none on offer, an example invites another call
            calls = [{"name": c.tool_name, "arguments": c.tool_kwargs} for c in message.tool_calls]
            turns.append(("assistant", [f"{message.content}{OPEN}{as_json_text(calls)}{_CLOSE}"]))
        elif message.role != "system" and not message.tool_calls:
            turns.append((message.role.value, _pieces(message)))
    merged: list[tuple[str, list[Piece]]] = []
    for role, pieces in turns:
        safe = [_as_text(piece) if isinstance(piece, str) else piece for piece in pieces]
        if merged and merged[-1][0] == role:
            merged[-1][1].extend(["\n\n", *safe])
        else:
            merged.append((role, safe))
    return merged


def _as_text(text: str) -> str:
    """Defuse control marks, and replace the lone surrogates that llama.cpp can't read."""
    return _CONTROL.sub("<\N{ZERO WIDTH SPACE}", text.encode(errors="replace").decode())


def _pieces(message: ChatMessage) -> list[Piece]:
    if not message.images:
        return [message.content]
    return [block.text if isinstance(block, TextBlock) else block for block in message.blocks]


def grammar(tools: Sequence[ToolSpec], choice: str, schema: Mapping[str, Any] | None) -> str:
    """The replies allowed: calls of the tools, and unless one is required, text or the schema."""
    options = []
    if tools:
        more = _MAX_CALLS - 1 if choice in ("auto", "required") else 0
        rest = f' (", " call){{0,{more}}}' if more else ""
        options.append(f'"{OPEN}[" call{rest} "]{_CLOSE}"')
    if not tools or choice == "auto":
        options.append(_json_rule(schema) if schema else r"/[^<](.|\n)*/")
    rules = ["%llguidance {}", f"start: {' | '.join(options)}"]
    if tools:
        rules.append(f"call: {' | '.join(map(_call_rule, tools))}")
    return "\n".join(rules)


def read_calls(reply: str) -> list[ToolSelection]:
    """The calls in a reply that followed the grammar."""
    if not reply.endswith(_CLOSE):
        raise ReplyCutOffError(
            "The local model ran out of tokens inside a tool call. Raise max_tokens, or give the "
            "tool's text arguments a maximum length."
        )
    calls = json.loads(reply.removeprefix(OPEN).removesuffix(_CLOSE), strict=False)
    return [ToolSelection(tool_name=c["name"], tool_kwargs=c["arguments"]) for c in calls]


def not_just_made(
    calls: Sequence[ToolSelection], messages: Sequence[ChatMessage]
) -> list[ToolSelection]:
    """The calls, less any that has been made since the user last spoke."""
    recent = takewhile(lambda message: message.role != "user", reversed(messages))
    made = [(c.tool_name, c.tool_kwargs) for message in recent for c in message.tool_calls]
    return [call for call in calls if (call.tool_name, call.tool_kwargs) not in made]


def _call_rule(tool: ToolSpec) -> str:
    head = as_json_text(f'{{"name": {as_json_text(tool.name)}, "arguments": ')
    return f'{head} {_json_rule({"type": "object", **tool.parameters})} "}}"'


def _json_rule(schema: Mapping[str, Any]) -> str:
    return f"%json {as_json_text({**_closed(schema), 'x-guidance': _LAYOUT})}"


def _closed(node: Any) -> Any:
    """A schema whose objects take only the properties that they list, unless it says otherwise."""
    if isinstance(node, list):
        return [_closed(item) for item in node]
    if not isinstance(node, Mapping):
        return node
    lists = node.get("type") == "object" and "properties" in node
    default = {"additionalProperties": False} if lists else {}
    return default | {key: _closed(value) for key, value in node.items()}

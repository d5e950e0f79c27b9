"""The ReAct form: tools, calls and results as plain text, for a model that can only write."""

import ast
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from treadle.models.messages import ChatMessage, ChatRequest, MessageRole, ToolSelection
from treadle.models.tool_use import AS_RESULT
from treadle.support.json_values import as_json_text

HEADER = """\
You can use these tools. Each has a JSON schema for its input.

{tool_desc}

To use a tool, reply in this form and stop. Its result comes back as "Observation:".

Thought: <why you need the tool>
Action: <one of {tool_names}>
Action Input: <one JSON object>

When you can answer, reply in this form, in the user's language.

Thought: <why you can answer>
Answer: <your answer>"""

_REMINDER = (
    'That reply is not in the required form. Write "Action:" with a tool\'s name and '
    '"Action Input:" with a JSON object, or write "Answer:" with your answer.'
)
_WORDS = r"(Thought|Action Input|Action|Observation|(?:Final )?Answer)(?:\*\*)?:(?:\*\*)?"
_OPENS_A_LINE = re.compile(rf"^[ \t#*`]{{0,16}}{_WORDS}", re.MULTILINE)
_ANYWHERE = re.compile(rf"(?:\*\*)?\b{_WORDS}")
_MEANT_AS_A_CALL = re.compile(r"\baction[ _]input[ *]{0,4}:", re.IGNORECASE)
_NAME = re.compile(r"""[\s`'"*\[]*([A-Za-z0-9_-]{1,64})(?![\w-]|\.\w)""")
_TOKEN = re.compile(r"""[{}]|"(?:[^"\\]|\\.)*+"?|'(?:[^'\\]|\\.)*+'?""", re.DOTALL)
_CONSTANTS = {"true": True, "false": False, "null": None}


def as_text(request: ChatRequest, header: str = HEADER) -> ChatRequest:
    """The request with its tools, calls and results written into its messages."""
    system = [m.content for m in request.messages if m.role == MessageRole.SYSTEM]
    if tools := request.callable_tools:
        described = (
            f"{t.name}: {t.description}\nInput: {as_json_text(t.parameters)}" for t in tools
        )
        names = ", ".join(tool.name for tool in tools)
        system.append(header.format(tool_desc="\n\n".join(described), tool_names=names))
        if request.tool_choice != "auto":
            system.append("Use a tool now.")
    opening = [ChatMessage("\n\n".join(system), "system")] if system else []
    messages = [*opening, *_transcript(request.messages, label_answers=bool(tools))]
    return replace(request, messages=messages, tools=(), tool_choice="auto")


def _transcript(messages: Sequence[ChatMessage], *, label_answers: bool) -> Iterator[ChatMessage]:
    """Calls that another agent made at once are shown one by one, each before its result."""
    actions: dict[str | None, str] = {}
    for message in messages:
        text = message.content
        if message.tool_calls:
            first, *others = message.tool_calls
            actions = {call.tool_id: _action("", call) for call in others}
            actions[first.tool_id] = _action(text, first)
        elif message.role == MessageRole.TOOL:
            if message.tool_id in actions:
                yield ChatMessage(actions[message.tool_id], "assistant")
            seen = {"additional_kwargs": dict(AS_RESULT)} if message.images else {}
            yield ChatMessage(f"Observation: {text}", "user", blocks=message.images, **seen)
        elif message.role == MessageRole.USER:
            yield message
        elif message.role == MessageRole.ASSISTANT:
            is_bare = label_answers and not _OPENS_A_LINE.search(text)
            yield ChatMessage(f"Answer: {text}" if is_bare else text, "assistant")


def _action(thought: str, call: ToolSelection) -> str:
    written = as_json_text(call.tool_kwargs) if call.malformed is None else call.malformed
    thought = thought or "I need a tool."
    return f"Thought: {thought}\nAction: {call.tool_name}\nAction Input: {written}"


def read(text: str) -> ChatMessage | str:
    """The answer or call that a reply stands for; or, if it is neither, what to tell the model.

    Text with none of the form's words is an answer. What follows the first action is dropped,
    since the model made it up.
    """
    marks = list(_OPENS_A_LINE.finditer(text))
    if marks and {mark[1] for mark in marks} <= {"Thought", "Action"}:
        marks = list(_ANYWHERE.finditer(text))  # the parts may share a line
    elif not marks:
        is_answer = text.strip() and not _MEANT_AS_A_CALL.search(text)
        return ChatMessage(text.strip(), "assistant") if is_answer else _REMINDER
    for at, mark in enumerate(marks):
        following = marks[at + 1] if at + 1 < len(marks) else None
        if mark[1].endswith("Answer"):
            answer = text[mark.end() :].strip()
            if text[: mark.end()].count("```") % 2:  # the whole reply is in a fence
                answer = answer.removesuffix("```").rstrip()
            return ChatMessage(answer, "assistant") if answer else _REMINDER
        if mark[1] == "Observation":
            break
        if mark[1] == "Action":
            line = text[mark.end() : following.start() if following else None]
            if (name := _NAME.match(line)) is None:
                break
            if name[1] == "None":
                continue
            if following and following[1] == "Action Input":
                call = _call(name[1], text[following.end() :])
            else:
                call = ToolSelection(tool_name=name[1], malformed=line[name.end() :].strip())
            thought = text[marks[0].end() if at else 0 : mark.start()].strip()
            return ChatMessage(thought or None, "assistant", tool_calls=[call])
    return _REMINDER


def _call(name: str, rest: str) -> ToolSelection:
    """Read a call from the text after "Action Input:". Its arguments are whole, or malformed."""
    rest = re.sub(r"^\s*(`+(json|python)?)?\s*", "", rest)
    end = _end_of_object(rest)
    beside = rest[end:].partition("\n")[0].partition("Observation:")[0]
    if end and not beside.strip("` \t\r.") and not rest[end:].lstrip().startswith(("{", ",")):
        try:
            return ToolSelection(tool_name=name, tool_kwargs=_object(rest[:end]))
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            pass
    made_up = _OPENS_A_LINE.search(rest)
    written = rest[: made_up.start() if made_up else None].strip()
    return ToolSelection(tool_name=name, malformed=written)


def _end_of_object(text: str) -> int:
    """Where the object that opens `text` ends; 0 if there is none."""
    depth = 0
    for token in _TOKEN.finditer(text) if text.startswith("{") else ():
        depth += (token[0] == "{") - (token[0] == "}")
        if not depth:
            return token.end()
    return 0


def _object(text: str) -> Any:
    """JSON, a Python literal, or a mixture of the two."""
    try:
        return json.loads(text, strict=False)
    except json.JSONDecodeError:
        tree = _JsonConstants().visit(ast.parse(text, mode="eval"))
        return json.loads(json.dumps(ast.literal_eval(tree)))


class _JsonConstants(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_CONSTANTS[node.id]) if node.id in _CONSTANTS else node

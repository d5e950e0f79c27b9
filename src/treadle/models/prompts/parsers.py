"""Output parsers: they tell a model what form its reply takes, and read the reply."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, Generic, TypeVar

from pydantic import BaseModel, ValidationError

from treadle.models.messages import ChatMessage, MessageRole, TextBlock
from treadle.support.errors import InputError

M = TypeVar("M", bound=BaseModel)

_FENCED = re.compile(r"```(?:json)?[ \t]*\r?\n(.*?)(?:^[ \t]*```|\Z)", re.I | re.M | re.S)
_OPENING = re.compile(r'\{\s*"|\[\s*[{"]')
_STRING_OR_BRACKET = re.compile(r'"(?:[^"\\]|\\.)*+"?|[][{}]', re.S)


class BaseOutputParser(ABC):
    """Reads a model's reply. A subclass writes `parse`, and may write `format`."""

    @abstractmethod
    def parse(self, output: str) -> Any:
        """The value that a reply holds. Raise `ValueError`, with the reason, if it holds none."""

    def format(self, query: str) -> str:
        """The prompt, with instructions on the reply's form."""
        return query

    def format_messages(self, messages: Sequence[ChatMessage]) -> list[ChatMessage]:
        """A copy with `format` applied to the opening system message, or else to the last one."""
        formatted = list(messages)
        if formatted:
            at = 0 if formatted[0].role == MessageRole.SYSTEM else -1
            message = formatted[at]
            others = [block for block in message.blocks if not isinstance(block, TextBlock)]
            blocks = [*others, TextBlock(text=self.format(message.content))]
            formatted[at] = message.model_copy(update={"blocks": blocks})
        return formatted


class PydanticOutputParser(BaseOutputParser, Generic[M]):
    """Asks for JSON that fits `output_cls`, and finds it in a reply: bare, fenced or amid prose."""

    def __init__(self, output_cls: type[M]) -> None:
        self.output_cls = model_class(output_cls)

    def get_format_string(self, escape_json: bool = True) -> str:
        """The instructions that `format` adds; by default with braces doubled for `str.format`."""
        schema = json.dumps(self.output_cls.model_json_schema(), ensure_ascii=False)
        text = f"Reply with only a JSON value that follows this schema:\n{schema}"
        return text.replace("{", "{{").replace("}", "}}") if escape_json else text

    @property
    def format_string(self) -> str:
        """`get_format_string()`."""
        return self.get_format_string()

    def format(self, query: str) -> str:
        return f"{query}\n\n{self.get_format_string(escape_json=False)}".lstrip("\n")

    def parse(self, output: str) -> M:
        """The first JSON value in `output` that validates; if none does, the longest's error."""
        answer = (
            output.partition("</think>")[2] if output.lstrip().startswith("<think>") else output
        )
        worst: tuple[tuple[bool, int], ValidationError] | None = None
        for candidate in _candidates(answer):
            try:
                return self.output_cls.model_validate_json(candidate)
            except ValidationError as error:
                rank = (candidate is not answer, len(candidate))
                if worst is None or rank > worst[0]:
                    worst = rank, error
        assert worst
        raise worst[1]


def model_class(output_cls: type[M]) -> type[M]:
    """`output_cls`, if it is a pydantic model's class."""
    if not (isinstance(output_cls, type) and issubclass(output_cls, BaseModel)):
        raise InputError(
            f"output_cls must be a subclass of pydantic.BaseModel, not {output_cls!r}. "
            "Put a list or a plain value in a field of one, or in a RootModel."
        )
    return output_cls


def json_values(text: str) -> Iterator[str]:
    """The outermost JSON objects and lists in `text`, by their brackets. The last may be open."""
    end = 0
    while opening := _OPENING.search(text, end):
        depth, end = 0, len(text)
        for token in _STRING_OR_BRACKET.finditer(text, opening.start()):
            depth += (token[0] in "[{") - (token[0] in "]}")
            if not depth:
                end = token.end()
                break
        yield text[opening.start() : end]


def _candidates(text: str) -> Iterator[str]:
    yield text
    yield from (block[1] for block in _FENCED.finditer(text))
    yield from json_values(text)

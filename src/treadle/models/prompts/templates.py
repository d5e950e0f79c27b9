"""Prompts with `{variables}`, filled in as text or as messages."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from string import Formatter
from typing import Any, Self

from treadle.models.messages import ChatMessage, TextBlock
from treadle.models.prompts.parsers import BaseOutputParser
from treadle.support.errors import InputError, did_you_mean
from treadle.support.unwrapped import refuse_unwrapped

_VARIABLE = re.compile(r"\{([^\W\d][\w.-]*)\}")


class BasePromptTemplate(ABC):
    """What `PromptTemplate` and `ChatPromptTemplate` share.

    Braces that name no given variable stay as they are, so JSON in a template needs no escaping.
    A value is never searched for variables itself. `output_parser` adds its instructions to the
    prompt. `template_var_mappings={"context_str": "notes"}` lets the text say `{notes}` for what
    callers pass as `context_str`. `function_mappings` gives a variable a function that computes it,
    called with all the values as keywords. Other keywords fill variables now.
    """

    def __init__(
        self,
        *,
        output_parser: BaseOutputParser | None = None,
        template_var_mappings: Mapping[str, str] | None = None,
        function_mappings: Mapping[str, Callable[..., object]] | None = None,
        **variables: Any,
    ) -> None:
        self.output_parser = output_parser
        self._outer_names = {own: outer for outer, own in (template_var_mappings or {}).items()}
        self._functions = self._renamed(function_mappings or {})
        self.kwargs = self._renamed(variables)

    @property
    def template_vars(self) -> list[str]:
        """The names of the variables, in order."""
        return list(dict.fromkeys(_VARIABLE.findall(self.get_template())))

    @abstractmethod
    def get_template(self) -> str:
        """The text, with its variables unfilled."""

    @abstractmethod
    def format(self, /, **variables: Any) -> str:
        """The prompt as text."""

    @abstractmethod
    def format_messages(self, /, **variables: Any) -> list[ChatMessage]:
        """The prompt as messages."""

    def partial_format(self, /, **variables: Any) -> Self:
        """A copy with some variables filled in."""
        filled = copy(self)
        filled.kwargs = self.kwargs | self._renamed(variables)
        return filled

    def _renamed(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return {self._outer_names.get(name, name): value for name, value in values.items()}

    def _with_outer_names(self, text: str) -> str:
        return _fill(text, {own: f"{{{outer}}}" for own, outer in self._outer_names.items()})

    def _values(self, variables: dict[str, Any]) -> dict[str, Any]:
        values, names = self.kwargs | self._renamed(variables), self.template_vars
        missing = [name for name in names if name not in values and name not in self._functions]
        for name in values if missing else ():
            if name not in names and (hint := did_you_mean(name, missing, 0.75)):
                raise InputError(f"The prompt has no variable {name!r}.{hint}")
        return values | {name: compute(**values) for name, compute in self._functions.items()}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.get_template()!r})"


class PromptTemplate(BasePromptTemplate):
    """A text with variables: `PromptTemplate("Sum up {text}").format(text=...)`.

    Its keywords are `BasePromptTemplate`'s.
    """

    def __init__(self, template: str, **keywords: Any) -> None:
        if not isinstance(template, str):
            raise InputError(
                f"A template is a string, not {type(template).__name__}. "
                "For messages, use ChatPromptTemplate."
            )
        super().__init__(**keywords)
        self.template = template

    def get_template(self) -> str:
        return self._with_outer_names(self.template)

    def format(self, /, **variables: Any) -> str:
        text = _fill(self.get_template(), self._values(variables))
        return self.output_parser.format(text) if self.output_parser else text

    def format_messages(self, /, **variables: Any) -> list[ChatMessage]:
        return [ChatMessage(self.format(**variables))]


class ChatPromptTemplate(BasePromptTemplate):
    """A conversation with variables, given as `ChatMessage`s or `(role, text)` pairs.

    Its keywords are `BasePromptTemplate`'s.
    """

    def __init__(
        self, message_templates: Sequence[ChatMessage | tuple[str, str]], **keywords: Any
    ) -> None:
        super().__init__(**keywords)
        self.message_templates = [_message(each) for each in message_templates]

    @classmethod
    def from_messages(
        cls, message_templates: Sequence[ChatMessage | tuple[str, str]], **keywords: Any
    ) -> Self:
        """The same as calling the class."""
        return cls(message_templates, **keywords)

    def get_template(self) -> str:
        return self._with_outer_names(transcript(self.message_templates))

    def format(self, /, **variables: Any) -> str:
        return transcript(self.format_messages(**variables))

    def format_messages(self, /, **variables: Any) -> list[ChatMessage]:
        values = self._values(variables)
        messages = [message.model_copy(deep=True) for message in self.message_templates]
        for message in messages:
            for block in message.blocks:
                if isinstance(block, TextBlock):
                    block.text = _fill(self._with_outer_names(block.text), values)
        return self.output_parser.format_messages(messages) if self.output_parser else messages


def as_template(prompt: BasePromptTemplate | str) -> BasePromptTemplate:
    """A template, given one or its text."""
    if isinstance(prompt, BasePromptTemplate):
        return prompt
    refuse_unwrapped(prompt)
    return PromptTemplate(prompt)


def check_format(what: str, text: str, needed: str, optional: str) -> None:
    """Refuse a text for `str.format` that lacks the field `needed`, or has an unknown one."""
    try:
        fields = [name for _, name, _, _ in Formatter().parse(text) if name is not None]
    except ValueError as error:
        raise InputError(f"{what} is not a format string: {error}.") from None
    names = {re.split(r"[.\[]", name)[0] for name in fields}
    if needed not in names or not names <= {needed, optional}:
        raise InputError(
            f"{what} must hold {{{needed}}}, and may hold {{{optional}}}, but has {sorted(names)}. "
            "Write a literal brace twice."
        )


def transcript(messages: Sequence[ChatMessage]) -> str:
    """A conversation as one prompt, which ends where the assistant's reply begins."""
    return "\n".join([*map(str, messages), "assistant: "])


def _fill(template: str, values: Mapping[str, Any]) -> str:
    return _VARIABLE.sub(lambda found: str(values.get(found[1], found[0])), template)


def _message(given: object) -> ChatMessage:
    match given:
        case ChatMessage():
            return given
        case (str(role), str(text)):
            return ChatMessage(text, role)
    raise InputError(f"A message template is a ChatMessage or a (role, text) pair, not {given!r}.")

"""A chat template writes a conversation as the one text that a model was trained on."""

import json
import re
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from treadle.support.errors import InputError

_TRAINING_MARK = re.compile(r"(?<={%)(-?)\s*(end)?generation\s*(?=-?%})")  # a tag of transformers'
# SmolLM3 puts the date ahead of a system prompt, unless that has this word. The date would make
# replies, and the cache of prompts, differ from day to day.
_AS_IT_IS = "/system_override"


class ChatTemplate:
    """The template of the model in a folder. One that can think first is told not to."""

    def __init__(self, folder: Path) -> None:
        config = json.loads((folder / "tokenizer_config.json").read_bytes())
        own = folder / "chat_template.jinja"
        source = own.read_text("utf-8") if own.exists() else config["chat_template"]
        self._override = _AS_IT_IS in source
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        marks = {name: _text(config.get(name)) for name in ("bos_token", "eos_token")}
        self._template = environment.from_string(
            _TRAINING_MARK.sub(lambda tag: tag[1] + (" endif " if tag[2] else " if 1 "), source),
            {"raise_exception": _refuse, "strftime_now": _now, **marks},
        )
        self.end: str = marks["eos_token"]

    def prompt(self, messages: list[dict[str, Any]]) -> str:
        """The text that the assistant's reply goes on from."""
        first, *rest = messages
        if self._override and first["role"] == "system":
            first = {**first, "content": f"{first['content']} {_AS_IT_IS}"}
        try:
            prompt = self._template.render(
                messages=[first, *rest], add_generation_prompt=True, enable_thinking=False
            )
        except TemplateError as error:
            raise InputError(
                f"The model's chat template refuses these messages: {error}"
            ) from error
        return with_thinking_closed(prompt)


def with_thinking_closed(prompt: str) -> str:
    """Some templates open the model's reasoning whatever they are told, so this ends it at once."""
    return prompt + "\n</think>\n\n" if prompt.rstrip().endswith("<think>") else prompt


def _text(token: str | dict[str, str] | None) -> str:
    return token["content"] if isinstance(token, dict) else token or ""


def _now(form: str) -> str:
    return datetime.now().strftime(form)


def _refuse(reason: str) -> NoReturn:
    raise TemplateError(reason)

"""Where the values of `treadle.Settings` are kept, for the process and for a `with` block.

Values are kept by name, so that setting one loads nothing. The layer that owns a setting declares
it as a `Setting`, which says how its default is made.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from treadle.support.tokens import estimate_tokens

T = TypeVar("T")


class Choice:
    """What a setting was set to, which is None for its default, and what was made from that."""

    def __init__(self, given: Any = None) -> None:
        self.given = given
        self._made: dict[object, Any] = {}

    def made(self, make: Callable[[Any], T]) -> T:
        """The result of calling `make` on the given value: the same object in every thread."""
        if make not in self._made:
            self._made.setdefault(make, make(self.given))
        result: T = self._made[make]
        return result


_for_process: dict[str, Choice] = {}
_for_block: ContextVar[Mapping[str, Choice]] = ContextVar("treadle_settings")


def process_choice(name: str) -> Choice:
    """The choice that holds outside any `override`."""
    return _for_process.get(name) or _for_process.setdefault(name, Choice())


def current_choice(name: str) -> Choice:
    """The choice that holds in the current task."""
    return _for_block.get(_for_process).get(name) or process_choice(name)


def assign(choices: Mapping[str, Choice]) -> None:
    """Change settings for the whole process."""
    _for_process.update(choices)


@contextmanager
def override(choices: Mapping[str, Choice]) -> Iterator[None]:
    """Change settings inside a `with` block, for the current task and its children alone."""
    token = _for_block.set({**_for_block.get({}), **choices})
    try:
        yield
    finally:
        _for_block.reset(token)


@dataclass(frozen=True)
class Setting(Generic[T]):
    """One setting, which is called for its value. `make` turns what was set, or None, into that."""

    name: str
    make: Callable[[Any], T]

    def __call__(self) -> T:
        return current_choice(self.name).made(self.make)

    def override(self, value: T) -> AbstractContextManager[None]:
        """Use `value` inside a `with` block."""
        return override({self.name: Choice(value)})


Tokenizer = Callable[[str], Sequence[Any]]
default_tokenizer = Setting[Tokenizer]("tokenizer", lambda given: given or estimate_tokens)

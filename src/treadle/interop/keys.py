"""Keeps a wrapped object's keys out of errors, which a journal stores and a model may be shown."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from pydantic import BaseModel, SecretStr

from treadle.support.pydantic_internals import private_of

_SECRET_NAME = re.compile(
    r"^_*key$|(api|access|private|subscription)[-_]?key|token$|secret|password|authorization", re.I
)
_SHORTEST = 8  # a shorter one is a placeholder, such as "EMPTY"
_DEEPEST = 3  # an object, its client, and that one's headers


def without_keys(text: str, holder: object) -> str:
    """`text`, with `[key]` in place of each key or password of `holder` or the environment."""
    variables = {name: each for name, each in os.environ.items() if len(each) >= 2 * _SHORTEST}
    keys = {*_keys(holder, _DEEPEST), *_keys(variables, 1)}
    for key in sorted(keys, key=len, reverse=True):
        text = text.replace(key, "[key]")
    return text


@contextmanager
def hiding_keys(holder: object) -> Iterator[None]:
    """An error that shows one of `holder`'s keys is replaced by one that doesn't."""
    try:
        yield
    except Exception as error:
        stored = f"{error} {error.args} {vars(error)} {error.__cause__ or error.__context__}"
        if without_keys(stored, holder) == stored:
            raise
        raise RuntimeError(without_keys(f"{type(error).__name__}: {error}", holder)) from None


def _keys(holder: object, depth: int) -> Iterator[str]:
    if not isinstance(holder, Mapping):
        private = (isinstance(holder, BaseModel) and private_of(holder)) or {}
        shared = {name: each for name, each in vars(type(holder)).items() if isinstance(each, str)}
        holder = {**shared, **getattr(holder, "__dict__", {}), **private}
    for name, value in list(holder.items()):
        if isinstance(value, SecretStr):
            name, value = "secret", value.get_secret_value()
        if isinstance(value, str):
            key = value.rpartition(" ")[2] if value.startswith(("Bearer ", "Basic ")) else value
            if len(key) >= _SHORTEST and _SECRET_NAME.search(str(name)):
                yield key
        elif depth > 1:
            yield from _keys(value, depth - 1)

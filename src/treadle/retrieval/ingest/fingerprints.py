"""Hashes that tell whether a document, or the way that it is cut, has changed."""

import inspect
import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from hashlib import sha256
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MethodType
from typing import Any

import numpy as np

from treadle.models.embeddings import BaseEmbedding
from treadle.retrieval.constructors import Declared, declared
from treadle.retrieval.filters import as_json
from treadle.retrieval.nodes import TextNode
from treadle.support.errors import InputError
from treadle.support.settings import default_tokenizer
from treadle.support.unwrapped import is_ours

_PLAIN = (str, bytes, int, float, type(None), PurePath)
_DEEPEST = 6


def text_hash(text: str) -> str:
    """A short hash of `text`."""
    return sha256(text.encode(errors="surrogatepass")).hexdigest()[:32]


def model_name(model: BaseEmbedding) -> str:
    """The name by which an index knows its model."""
    return model.model_name or type(model).__name__


def embedding_mark(model: BaseEmbedding | None) -> str:
    """A hash of the settings that change a model's vectors, or nothing if it has the usual ones."""
    held = getattr(model, "wrapped", model)
    names = ("text_instruction", "max_length", "dimensions")
    given = {name: value for name in names if (value := getattr(held, name, None)) is not None}
    return text_hash(repr(given))[:8] if given else ""


def document_hash(document: TextNode) -> str:
    """A hash of all of a document that reaches its chunks."""
    try:
        fields = as_json(
            {
                name: value
                for name, value in document
                if name not in ("id_", "text") and (isinstance(value, np.ndarray) or value)
            }
        )
    except ValueError as error:
        raise InputError(
            f"The metadata of the document {document.id_!r} must fit JSON: {error}"
        ) from error
    return text_hash(json.dumps(fields, sort_keys=True) + document.text)


@cache
def reading_hash() -> str:
    """A hash of treadle's own code for reading and cutting files."""
    here = Path(__file__).parents[1]
    files = [
        *sorted(here.glob("readers/**/*.py")),
        *here.glob("ingest/splitter.py"),
        *here.glob("structure.py"),
    ]
    return sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:8]


class Recipe:
    """Hashes transformations by their classes, code and constructors' arguments.

    One of the user's is read once, when first seen: what it notes as it works is no change.
    """

    def __init__(self) -> None:
        self._seen: dict[int, tuple[object, object]] = {}

    def of(self, transformations: Sequence[Callable[..., object]]) -> str:
        """A hash that is the same in every process, for the current `Settings`."""
        return self.of_parts([*transformations, default_tokenizer()])

    def of_parts(self, parts: Sequence[object]) -> str:
        """A hash of these objects alone."""
        return text_hash(repr([self._described(part) for part in parts]))[:16]

    def _described(self, stage: object) -> object:
        if not inspect.isroutine(stage) and is_ours(type(stage)):
            return _describe(stage)
        if id(stage) not in self._seen:
            self._seen[id(stage)] = stage, _describe(stage)  # held, so that its id stays its own
        return self._seen[id(stage)][1]


def _describe(value: Any, depth: int = 0) -> object:
    inner = partial(_describe, depth=depth + 1)
    if isinstance(value, _PLAIN):
        return repr(value)
    if depth > _DEEPEST:
        return None
    match value:
        case BaseEmbedding():
            return model_name(value) + embedding_mark(value)
        case re.Pattern():
            return value.pattern, value.flags
        case Mapping():
            return sorted(repr((inner(key), inner(item))) for key, item in value.items())
        case set() | frozenset():
            return sorted(repr(inner(item)) for item in value)
        case list() | tuple():
            return [inner(item) for item in value]
        case partial():
            return inner([value.func, value.args, value.keywords])
        case MethodType():
            return value.__name__, inner(value.__self__)
        case CodeType():
            return value.co_code, value.co_names, inner(value.co_consts)
        case FunctionType() if not is_ours(value):
            held = inspect.getclosurevars(value).nonlocals.values()
            settings = [each for each in held if isinstance(each, _PLAIN)]
            return [inner(part) for part in (value.__code__, value.__defaults__, settings)]
        case _ if inspect.isroutine(value) or inspect.isclass(value):
            return value.__qualname__
    kind = type(value)  # of treadle's own code, only `reading_hash` counts
    methods = {} if is_ours(kind) else vars(kind)
    code = {name: each.__code__ for name, each in methods.items() if _is_written(name, each)}
    return kind.__qualname__, inner(code), inner(_arguments(value))


def _is_written(name: str, member: object) -> bool:
    return isinstance(member, FunctionType) and (name == "__call__" or not name.startswith("__"))


def _arguments(instance: object) -> dict[str, object]:
    """The attributes that are named after parameters of its class's constructors."""
    names = declared(type(instance)) if isinstance(instance, Declared) else set()
    for kind in type(instance).__mro__:
        with suppress(TypeError, ValueError):  # a class written in C may have no signature
            names.update(inspect.signature(kind).parameters)
    held = getattr(instance, "__dict__", {})
    return {name: value for name, value in held.items() if name.lstrip("_") in names}

"""`Settings`, the typed front of the defaults that the layers below declare.

A layer is imported only when one of its settings is read, so that setting a model loads nothing.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, Generic, NoReturn, TypedDict, TypeVar, Unpack, cast

from treadle.support import settings
from treadle.support.errors import InputError, did_you_mean
from treadle.support.settings import (
    Choice,
    Tokenizer,
    current_choice,
    default_tokenizer,
    process_choice,
)
from treadle.support.tracing.callbacks import CallbackManager, default_callback_manager
from treadle.support.unwrapped import refuse_unwrapped

if TYPE_CHECKING:
    from treadle.models.embeddings import BaseEmbedding
    from treadle.models.llm import LLM
    from treadle.models.prompt_helper import PromptHelper
    from treadle.retrieval.ingest.splitter import SentenceSplitter
    from treadle.retrieval.ingest.transformations import Transformation

T = TypeVar("T")
Given = TypeVar("Given")

_MODES = ("default", "llm", "function")
_SIZES = ("chunk_size", "chunk_overlap")


class _Values(TypedDict, total=False):
    llm: "LLM | str | None"
    embed_model: "BaseEmbedding | str | None"
    callback_manager: CallbackManager | None
    tokenizer: Tokenizer | None
    node_parser: "Transformation | None"
    text_splitter: "Transformation | None"
    chunk_size: int | None
    chunk_overlap: int | None
    transformations: "Sequence[Transformation] | None"
    prompt_helper: "PromptHelper | None"
    context_window: int | None
    num_output: int | None
    pydantic_program_mode: str | None


def _changes(values: Mapping[str, Any], current: Callable[[str], Choice]) -> dict[str, Choice]:
    """The choices that setting `values` makes on top of the `current` ones, which it leaves be."""
    changes = {name: Choice(_checked(name, value)) for name, value in values.items()}
    if "text_splitter" in changes:
        changes["node_parser"] = changes.pop("text_splitter")
    if sizes := {name: changes.pop(name).given for name in _SIZES if name in changes}:
        parser = _parser(changes.get("node_parser") or current("node_parser"))
        changes["node_parser"] = Choice(_resized(parser, sizes))
    if "prompt_helper" in changes:
        changes = {name: Choice() for name in ("context_window", "num_output")} | changes
    return changes


def _checked(name: str, value: Any) -> Any:
    """Refuse a wrong value where it is set. A model is left for its first use."""
    if name not in (known := _Values.__annotations__):
        raise AttributeError(f"Settings has no {name!r}.{did_you_mean(name, known)}")
    if value is None:
        return None
    refuse_unwrapped(value)
    match name:
        case "callback_manager" if not isinstance(value, CallbackManager):
            raise InputError(
                f"Settings.callback_manager is a CallbackManager, not a {type(value).__name__}. "
                "Write CallbackManager([handler])."
            )
        case "tokenizer" if not callable(value):
            wanted = "a function from text to a list of tokens"
        case "node_parser" | "text_splitter" if not _is_transformation(value):
            wanted = "a splitter, such as SentenceSplitter()"
        case "transformations" if not (
            isinstance(value, Sequence) and all(map(_is_transformation, value))
        ):
            wanted = "a list such as [SentenceSplitter()]"
        case "prompt_helper" if not isinstance(value, resolve_name("treadle:PromptHelper")):
            wanted = "a PromptHelper"
        case "chunk_size" | "context_window" if type(value) is not int or value < 1:
            wanted = "a whole number above 0"
        case "chunk_overlap" | "num_output" if type(value) is not int or value < 0:
            wanted = "a whole number of at least 0"
        case "pydantic_program_mode" if value not in _MODES:
            wanted = " or ".join(map(repr, _MODES))
        case _:
            return value
    raise InputError(f"Settings.{name} must be {wanted}, not {value!r:.80}.")


def _is_transformation(value: object) -> bool:
    return callable(value) and not isinstance(value, type)


def _size(parser: object, name: str) -> Any:
    if not hasattr(parser, name):
        raise InputError(
            f"Settings.node_parser is a {type(parser).__name__}, which has no {name}. "
            "Set Settings.node_parser to a SentenceSplitter first."
        )
    return getattr(parser, name)


def _resized(parser: object, sizes: Mapping[str, int | None]) -> object:
    resized = copy(parser)
    for name, size in sizes.items():
        _size(parser, name)
        setattr(resized, name, _size(_parser(Choice()), name) if size is None else size)
    return resized


def _parser(choice: Choice) -> "SentenceSplitter":
    from treadle.retrieval.ingest.transformations import resolve_node_parser

    return cast("SentenceSplitter", choice.made(resolve_node_parser))


def _lazily(function: str, *args: str) -> Callable[[], Any]:
    """Make a getter that imports `module:function` only when it is called."""
    return lambda: resolve_name(f"treadle.{function}")(*args)


class _Attribute(Generic[T, Given]):
    """An attribute that reads as a `T`, and is set to a `Given` or, for its default, to None."""

    def __init__(self, get: Callable[[], T]) -> None:
        self._get = get

    def __get__(self, instance: object, owner: type | None = None) -> T:
        return self._get()

    def __set__(self, instance: object, value: Given | None) -> None:
        """Tell type checkers what may be assigned. `_Settings.__setattr__` does the work."""


class _Settings:
    """The defaults that apply where no argument is given. Nothing is made until it is read.

    Assigning changes one for the whole process, and assigning None brings its default back. A
    model may be named by a string: `Settings.llm = "openai:MODEL"`.
    """

    llm = _Attribute["LLM", "LLM | str"](_lazily("models.registry:default_llm"))
    embed_model = _Attribute["BaseEmbedding", "BaseEmbedding | str"](
        _lazily("models.embedding_registry:default_embed_model")
    )
    callback_manager = _Attribute[CallbackManager, CallbackManager](default_callback_manager)
    tokenizer = _Attribute[Tokenizer, Tokenizer](default_tokenizer)
    node_parser = _Attribute["SentenceSplitter", "Transformation"](
        lambda: _parser(current_choice("node_parser"))
    )
    text_splitter = _Attribute["SentenceSplitter", "Transformation"](lambda: Settings.node_parser)
    chunk_size = _Attribute[int, int](
        lambda: _size(Settings.node_parser, "chunk_size") or Settings.embed_model.max_tokens
    )
    chunk_overlap = _Attribute[int, int](lambda: _size(Settings.node_parser, "chunk_overlap"))
    transformations = _Attribute["list[Transformation]", "Sequence[Transformation]"](
        _lazily("retrieval.ingest.transformations:default_transformations")
    )
    prompt_helper = _Attribute["PromptHelper", "PromptHelper"](
        _lazily("models.window:default_prompt_helper")
    )
    context_window = _Attribute[int, int](_lazily("models.window:default_limit", "context_window"))
    num_output = _Attribute[int, int](_lazily("models.window:default_limit", "num_output"))
    pydantic_program_mode = _Attribute[str, str](
        lambda: current_choice("pydantic_program_mode").given or "default"
    )

    @contextmanager
    def override(self, **values: Unpack[_Values]) -> Iterator[None]:
        """Change settings inside a `with` block, for the current task and its children alone."""
        with settings.override(_changes(values, current_choice)):
            yield

    if not TYPE_CHECKING:  # hidden from type checkers, so that they flag a misspelled name

        def __setattr__(self, name, value):
            settings.assign(_changes({name: value}, process_choice))


Settings: _Settings = _Settings()


class ServiceContext:
    """Not used in treadle: making one raises an error that points to `Settings`."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        self.from_defaults()

    @classmethod
    def from_defaults(cls, *args: object, **kwargs: object) -> NoReturn:
        """Raises the same error as making one does."""
        raise InputError(
            "ServiceContext is replaced by Settings. Write `Settings.llm = ...`, use "
            "`with Settings.override(llm=...):`, or pass llm= and embed_model= where they are used."
        )

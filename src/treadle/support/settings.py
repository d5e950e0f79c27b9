"""Process-wide defaults. They are named by import string, so this module imports no layer above."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from copy import copy
from dataclasses import replace
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, Generic, NoReturn, TypedDict, TypeVar, Unpack

from treadle.support.errors import InputError, did_you_mean
from treadle.support.tokens import estimate_tokens
from treadle.support.unwrapped import refuse_unwrapped

if TYPE_CHECKING:
    from treadle.models.embeddings import BaseEmbedding
    from treadle.models.llm import LLM
    from treadle.models.prompt_helper import PromptHelper
    from treadle.retrieval.ingest.splitter import SentenceSplitter
    from treadle.retrieval.ingest.transformations import Transformation
    from treadle.support.tracing.callbacks import CallbackManager

T = TypeVar("T")
Given = TypeVar("Given")
Tokenizer = Callable[[str], Sequence[Any]]

_MODES = ("default", "llm", "function")
_MANAGER = "treadle.support.tracing.callbacks:resolve_callback_manager"
_HELPER = "treadle.models.prompt_helper:PromptHelper"
_SIZES = ("chunk_size", "chunk_overlap")
_LIMITS = ("context_window", "num_output")


class _Values(TypedDict, total=False):
    llm: "LLM | str | None"
    embed_model: "BaseEmbedding | str | None"
    callback_manager: "CallbackManager | None"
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


class _Choice:
    """What a setting was set to, which is None for its default, and what was made from that."""

    def __init__(self, given: Any = None) -> None:
        self.given = given
        self._made: dict[str, Any] = {}

    def made(self, by: str) -> Any:
        """The result of calling `by` on the given value: the same object in every thread."""
        if by not in self._made:
            self._made.setdefault(by, resolve_name(by)(self.given))
        return self._made[by]


_defaults = {name: _Choice() for name in _Values.__annotations__}
_overrides: ContextVar[Mapping[str, _Choice]] = ContextVar("treadle_settings")


def _choice(name: str) -> _Choice:
    return _overrides.get(_defaults).get(name) or _defaults[name]


def _changes(values: Mapping[str, Any], current: Callable[[str], _Choice]) -> dict[str, _Choice]:
    """The choices that setting `values` makes on top of the `current` ones, which it leaves be."""
    changes = {name: _Choice(_checked(name, value)) for name, value in values.items()}
    if "text_splitter" in changes:
        changes["node_parser"] = changes.pop("text_splitter")
    if sizes := {name: changes.pop(name).given for name in _SIZES if name in changes}:
        parser = _parser(changes.get("node_parser") or current("node_parser"))
        changes["node_parser"] = _Choice(_resized(parser, sizes))
    if "prompt_helper" in changes:
        changes = {name: _Choice() for name in _LIMITS} | changes
    return changes


def _checked(name: str, value: Any) -> Any:
    """Refuse a wrong value where it is set. A model is left for its first use."""
    if name not in _defaults:
        raise _unknown(name)
    if value is None:
        return None
    refuse_unwrapped(value)
    match name:
        case "callback_manager":
            return resolve_name(_MANAGER)(value)
        case "tokenizer" if not callable(value):
            wanted = "a function from text to a list of tokens"
        case "node_parser" | "text_splitter" if not _is_transformation(value):
            wanted = "a splitter, such as SentenceSplitter()"
        case "transformations" if not (
            isinstance(value, Sequence) and all(map(_is_transformation, value))
        ):
            wanted = "a list such as [SentenceSplitter()]"
        case "prompt_helper" if not isinstance(value, resolve_name(_HELPER)):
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


def _unknown(name: str) -> AttributeError:
    return AttributeError(f"Settings has no {name!r}.{did_you_mean(name, _defaults)}")


def _parser(choice: _Choice) -> "SentenceSplitter":
    parser: SentenceSplitter = choice.made("treadle.retrieval.ingest.splitter:resolve_node_parser")
    return parser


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
        setattr(resized, name, _size(_parser(_Choice()), name) if size is None else size)
    return resized


def _prompt_helper() -> "PromptHelper":
    limits = {name: limit for name in _LIMITS if (limit := _choice(name).given) is not None}
    helper: PromptHelper = _choice("prompt_helper").given
    if helper is None:
        helper = resolve_name(_HELPER)(**{name: _limit(name) for name in _LIMITS})
    return replace(helper, **limits) if limits else helper


def _limit(name: str) -> Any:
    if (given := _choice(name).given) is not None:
        return given
    return getattr(_choice("prompt_helper").given or Settings.llm.metadata, name)


def _transformations() -> Any:
    given = _choice("transformations").given
    if given is None:  # kept with its parser, so that what a user appends to it stays
        return _choice("node_parser").made(f"{__name__}:_listed")
    return given


def _listed(_: object) -> list[Any]:
    return [Settings.node_parser]


class _Setting(Generic[T, Given]):
    """An attribute that reads as a `T`, and is set to a `Given` or, for its default, to None."""

    def __init__(self, get: Callable[[], T]) -> None:
        self._get = get

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, settings: object, owner: type | None = None) -> T:
        return self._get()

    def __set__(self, settings: object, value: Given | None) -> None:
        _defaults.update(_changes({self._name: value}, _defaults.__getitem__))


class _Settings:
    """The defaults that apply where no argument is given. Nothing is made until it is read.

    Assigning changes one for the whole process, and assigning None brings its default back. A
    model may be named by a string: `Settings.llm = "openai:MODEL"`.
    """

    llm = _Setting["LLM", "LLM | str"](
        lambda: _choice("llm").made("treadle.models.registry:resolve_llm")
    )
    embed_model = _Setting["BaseEmbedding", "BaseEmbedding | str"](
        lambda: _choice("embed_model").made("treadle.models.embeddings:resolve_embed_model")
    )
    callback_manager = _Setting["CallbackManager", "CallbackManager"](
        lambda: _choice("callback_manager").made(_MANAGER)
    )
    tokenizer = _Setting[Tokenizer, Tokenizer](
        lambda: _choice("tokenizer").given or estimate_tokens
    )
    node_parser = _Setting["SentenceSplitter", "Transformation"](
        lambda: _parser(_choice("node_parser"))
    )
    text_splitter = _Setting["SentenceSplitter", "Transformation"](lambda: Settings.node_parser)
    chunk_size = _Setting[int, int](
        lambda: _size(Settings.node_parser, "chunk_size") or Settings.embed_model.max_tokens
    )
    chunk_overlap = _Setting[int, int](lambda: _size(Settings.node_parser, "chunk_overlap"))
    transformations = _Setting["list[Transformation]", "Sequence[Transformation]"](_transformations)
    prompt_helper = _Setting["PromptHelper", "PromptHelper"](_prompt_helper)
    context_window = _Setting[int, int](lambda: _limit("context_window"))
    num_output = _Setting[int, int](lambda: _limit("num_output"))
    pydantic_program_mode = _Setting[str, str](
        lambda: _choice("pydantic_program_mode").given or "default"
    )

    @contextmanager
    def override(self, **values: Unpack[_Values]) -> Iterator[None]:
        """Change settings inside a `with` block, for the current task and its children alone."""
        token = _overrides.set({**_overrides.get({}), **_changes(values, _choice)})
        try:
            yield
        finally:
            _overrides.reset(token)

    if not TYPE_CHECKING:  # hidden from type checkers, so that they flag a misspelled name

        def __setattr__(self, name, value):
            if name not in _defaults:
                raise _unknown(name)
            super().__setattr__(name, value)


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

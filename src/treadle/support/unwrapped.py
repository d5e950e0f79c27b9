"""Telling LlamaIndex's objects from treadle's, without importing LlamaIndex."""

import sys
from types import FrameType
from typing import TYPE_CHECKING

from treadle.support.errors import InputError, did_you_mean

_SAME_NAME: tuple[str, ...] = (
    "QueryBundle",
    "ChatMemoryBuffer",
    "Memory",
    "PromptTemplate",
    "StorageContext",
)
_SAME_NAME += ("CompactAndRefine", "Refine", "TreeSummarize", "Accumulate")
"""LlamaIndex's classes that have no adapter, and that treadle has too."""
_CHECKS = ("resolve_llm", "resolve_embed_model", "__init__")


def llama_index_bases(value: object) -> list[str]:
    """The names of LlamaIndex's classes that `value` is an instance of, nearest first."""
    classes = type(value).__mro__
    return [cls.__name__ for cls in classes if cls.__module__.startswith("llama_index.")]


def refuse_unwrapped(given: object) -> None:
    """Refuse a LlamaIndex object, or a list that holds one, where a treadle part is wanted."""
    for value in given if isinstance(given, list | tuple) else (given,):
        if not llama_index_bases(value):
            continue
        name = type(value).__name__  # and not its repr, which may show a key
        if user := _llama_index_user(sys._getframe()):
            raise InputError(f"treadle was handed LlamaIndex's {name}. {_reversed('object', user)}")
        if type(value).__name__ in _SAME_NAME:
            raise InputError(f"This {name} is LlamaIndex's. Import {name} from treadle instead.")
        raise InputError(
            f"This {name} is a LlamaIndex object. To use it in treadle, wrap it: "
            "treadle.from_llama_index(...)."
        )


def about_foreign_event(given: object) -> str:
    """A sentence to add to an error about an event or its class, if that is LlamaIndex's."""
    classes = (given if isinstance(given, type) else type(given)).__mro__
    is_theirs = any(cls.__module__.startswith(("llama_index.", "workflows.")) for cls in classes)
    fix = "declare a class with the same fields on treadle's Event"
    return f" {classes[0].__name__} is LlamaIndex's kind of event: {fix}." if is_theirs else ""


def _llama_index_user(frame: FrameType | None) -> str | None:
    """What of LlamaIndex's called treadle, if that is where this frame was reached from."""
    while frame and _package(frame) in ("treadle", "pydantic", "abc"):
        if _package(frame) == "pydantic" and llama_index_bases(frame.f_locals.get("self")):
            return type(frame.f_locals["self"]).__name__
        frame = frame.f_back
    if not (frame and _package(frame) == "llama_index"):
        return None
    owner = frame.f_locals.get("self")
    return frame.f_code.co_name if owner is None else type(owner).__name__


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _reversed(ours: str, user: str) -> str:
    return (
        f"A treadle {ours} was given to LlamaIndex's {user}, which takes only LlamaIndex's own. "
        "Use treadle's class for that job; or build that part all from LlamaIndex's classes (a "
        "wrapped one is its `.wrapped`), and pass it to treadle.from_llama_index(...)."
    )


def explain_missing(owner: object, name: str) -> None:
    """Say what is wrong, if it is LlamaIndex's code that wants an attribute of a treadle object."""
    if not name.startswith("__") and (user := _llama_index_user(sys._getframe())):
        raise AttributeError(f"There is no {name!r}. {_reversed(type(owner).__name__, user)}")


class Part:
    """The base of models, tools, indexes, engines and agents, which refuses a mistaken use.

    That is setting an attribute that nothing would read, or giving the object to LlamaIndex.
    """

    _FIXED: tuple[str, ...] = ()
    """The attributes that are read only as the object is made."""

    if not TYPE_CHECKING:  # which would take every name for an attribute

        def __getattr__(self, name):
            explain_missing(self, name)
            return object.__getattribute__(self, name)

        def __setattr__(self, name, value):
            kind, is_set = type(self), name in self.__dict__
            is_known = is_set or hasattr(kind, name) or name.startswith("__")
            is_idle = name in kind._FIXED if is_set else not is_known and is_ours(kind)
            if is_idle and _package(sys._getframe(1)) != "treadle":
                known = [each for each in dir(self) if each != name and not each.startswith("_")]
                raise AttributeError(
                    f"Setting {name!r} on a {kind.__name__} would have no effect."
                    f"{'' if is_set else did_you_mean(name.lstrip('_'), known)} Give it as an "
                    "argument when you make one; or, for data of your own, write a subclass."
                )
            object.__setattr__(self, name, value)


class ModelPart(Part):
    """A model. LlamaIndex refuses one that is not its own with a bare `assert isinstance(...)`.

    That check reads `__class__`, which is therefore the only place to explain the mistake from.
    """

    if not TYPE_CHECKING:

        @property
        def __class__(self):
            asker = sys._getframe(1)
            asker = asker.f_back if _package(asker) == "abc" else asker
            is_check = asker.f_code.co_name in _CHECKS and _package(asker) != "treadle"
            if is_check and (user := _llama_index_user(asker)):
                raise InputError(_reversed(type(self).__name__, user))
            return type(self)


def is_ours(thing: object) -> bool:
    """Whether a class or a function is treadle's."""
    return str(getattr(thing, "__module__", "")).startswith("treadle.")

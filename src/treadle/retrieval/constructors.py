"""These mixins give a class LlamaIndex's constructors: `from_defaults`, and declared fields."""

from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from treadle.support.errors import did_you_mean
from treadle.support.unwrapped import Part

P = ParamSpec("P")
T = TypeVar("T")


class FromDefaults:
    """A class that is also made by `from_defaults`."""

    @classmethod
    def from_defaults(cls: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """The same as calling the class."""
        return cls(*args, **kwargs)


class Declared(Part):
    """A class whose subclasses' annotated attributes are their constructors' keywords."""

    def __init__(self, **fields: Any) -> None:
        known = declared(type(self))
        for name, value in fields.items():
            if name not in known:
                hint = did_you_mean(name, known)
                raise TypeError(f"{type(self).__name__} has no field {name!r}.{hint}")
            setattr(self, name, value)


def declared(kind: type) -> set[str]:
    """The attributes that a class and its bases annotate."""
    own = (each for each in kind.__mro__ if each not in (Declared, Part))
    return {name for each in own for name in getattr(each, "__annotations__", ())}

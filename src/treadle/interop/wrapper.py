"""An adapter wraps a LlamaIndex object, which shows through it. `adapted` chooses the adapter."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar

from treadle.interop.keys import hiding_keys
from treadle.interop.messages import our_message
from treadle.interop.values import our_filters, our_hit, our_node, our_response, theirs
from treadle.support.unwrapped import llama_index_bases

Adapter = TypeVar("Adapter", bound="type[Wrapper]")

# By the name of a LlamaIndex class. These convert values; `adapts` adds the wrappers.
_adapters: dict[str, Callable[[Any], Any]] = {
    "BaseNode": our_node,
    "NodeWithScore": our_hit,
    "MetadataFilters": our_filters,
    "Response": our_response,
    "StreamingResponse": our_response,
    "PydanticResponse": our_response,
    "ChatMessage": our_message,
}


def adapts(*bases: str) -> Callable[[Adapter], Adapter]:
    """A class decorator: this adapter wraps objects of LlamaIndex's classes with these names."""

    def register(adapter: Adapter) -> Adapter:
        _adapters.update(dict.fromkeys(bases, adapter))
        return adapter

    return register


def adapted(value: Any) -> Any:
    """`value` as treadle's, if it has an adapter; otherwise itself."""
    if type(value) in (list, tuple):
        items = [adapted(each) for each in value]
        is_same = all(new is old for new, old in zip(items, value, strict=True))
        return value if is_same else type(value)(items)
    for base in llama_index_bases(value):
        if base in _adapters:
            return _adapters[base](value)
    return value


class Wrapper:
    """Passes the attributes that it lacks on to `wrapped`, converting arguments and results.

    A subclass calls this constructor last: until then, what it sets is its own.
    """

    def __init__(self, wrapped: Any) -> None:
        self.wrapped = wrapped

    def __repr__(self) -> str:  # the original's may show a key
        return f"from_llama_index({type(self.wrapped).__name__}(...))"

    def __getattr__(self, name: str) -> Any:
        if name == "wrapped" or name.startswith("__"):
            raise AttributeError(name)
        value = getattr(self.wrapped, name)
        return self._converting(value) if inspect.ismethod(value) else adapted(value)

    def __setattr__(self, name: str, value: Any) -> None:
        is_own = name in vars(self) or hasattr(type(self), name)
        if not is_own and "wrapped" in vars(self) and hasattr(self.wrapped, name):
            setattr(self.wrapped, name, _unwrapped(value))
        elif is_own or "wrapped" not in vars(self):
            super().__setattr__(name, value)
        else:
            raise AttributeError(f"Setting {name!r} on {self!r} would have no effect.")

    def _call(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        """Call a method of the original with treadle's values, for a result in treadle's."""
        return self._converting(getattr(self.wrapped, method))(*args, **kwargs)

    def _converting(self, method: Callable[..., Any]) -> Callable[..., Any]:
        def given(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            keywords = {name: _unwrapped(value) for name, value in kwargs.items()}
            return method(*map(_unwrapped, args), **keywords)

        def call(*args: Any, **kwargs: Any) -> Any:
            with hiding_keys(self.wrapped):
                return self._result(given(args, kwargs))

        async def acall(*args: Any, **kwargs: Any) -> Any:
            with hiding_keys(self.wrapped):
                return self._result(await given(args, kwargs))

        return wraps(method)(acall if inspect.iscoroutinefunction(method) else call)

    def _result(self, result: Any) -> Any:
        if not inspect.isgenerator(result):
            return adapted(result)

        def items() -> Any:
            with hiding_keys(self.wrapped):
                yield from map(adapted, result)

        return items()


def definer(instance: object, method: str) -> type:
    """The class whose `method` the instance uses."""
    return next(cls for cls in type(instance).__mro__ if method in vars(cls))


def _unwrapped(value: Any) -> Any:
    if type(value) is list:
        return [_unwrapped(each) for each in value]
    return value.wrapped if isinstance(value, Wrapper) else theirs(value)

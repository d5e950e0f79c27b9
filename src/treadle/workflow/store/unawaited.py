"""What `store.get` returns: something to await which, for a dict or a list, also works as it is."""

from collections.abc import Callable, Generator, Iterator
from typing import Any, NoReturn

from treadle.journal.codec import Substitute
from treadle.support.errors import ContextStateError


class Ready:
    """A coroutine that is already done, so `await`, `gather` and `asyncio.run` all take it."""

    __slots__ = ()
    value: Any

    def __await__(self) -> Generator[Any, None, Any]:
        return self.value
        yield

    def send(self, _: None) -> NoReturn:
        raise StopIteration(self.value)

    def throw(self, error: BaseException, *_: object) -> NoReturn:
        raise error

    def close(self) -> None:
        pass


class Unawaited(Ready):
    """Any use but `await` says so."""

    __slots__ = ("key", "value")

    def __init__(self, key: str, value: Any) -> None:
        self.key, self.value = key, value

    def _refuse(self, *_: object) -> NoReturn:
        raise ContextStateError(self._advice())

    def _advice(self) -> str:
        call, item = f'ctx.store.get("{self.key}")', f'ctx.store["{self.key}"]'
        return f"{call} was used without await. Write `await {call}`, or `{item}`."

    def __getattr__(self, name: str) -> NoReturn:
        raise (AttributeError if name.startswith(("_", "cr_", "gi_")) else ContextStateError)(
            self._advice()
        )

    def __repr__(self) -> str:
        return f"<{self._advice()}>"

    def __eq__(self, other: object) -> bool:
        self._refuse()

    __hash__ = object.__hash__


_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or")
for _name in (
    *("bool", "str", "format", "int", "float", "index", "neg", "len", "iter", "contains", "call"),
    *(
        "getitem",
        "setitem",
        "lt",
        "le",
        "gt",
        "ge",
        *_ARITHMETIC,
        *(f"r{op}" for op in _ARITHMETIC),
    ),
):
    setattr(Unawaited, f"__{_name}__", Unawaited._refuse)


class _Proxy(Ready, Substitute):
    """A copy of a dict or list that passes every change on to the step's private one."""

    __slots__ = ()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return type(self.value), (self.copy(),)  # type: ignore[attr-defined]


class DictProxy(_Proxy, dict[Any, Any]):
    __slots__ = ("value",)
    __hash__ = object.__hash__  # type: ignore[assignment]  # `gather` hashes what it is given


class ListProxy(_Proxy, list[Any]):
    __slots__ = ("value",)
    __hash__ = object.__hash__  # type: ignore[assignment]


def _passed_on(method: Callable[..., Any]) -> Callable[..., Any]:
    def change(self: _Proxy, *args: Any, **kwargs: Any) -> Any:
        args = tuple(list(arg) if isinstance(arg, Iterator) else arg for arg in args)
        method(self.value, *args, **kwargs)
        return method(self, *args, **kwargs)

    return change


_BOTH = "__setitem__ __delitem__ pop clear"
for _name in f"{_BOTH} __ior__ update popitem setdefault".split():
    setattr(DictProxy, _name, _passed_on(getattr(dict, _name)))
for _name in f"{_BOTH} __iadd__ __imul__ append extend insert remove sort reverse".split():
    setattr(ListProxy, _name, _passed_on(getattr(list, _name)))


def proxy_of(value: Any, earlier: Any = None) -> Any:
    """A proxy of a plain dict or list: `earlier`, refreshed, if it is a proxy of the same one."""
    kind: Any = type(value)
    proxy = earlier
    if proxy is None or proxy.value is not value:
        proxy = DictProxy() if kind is dict else ListProxy()
        proxy.value = value
    kind.clear(proxy)
    (dict.update if kind is dict else list.extend)(proxy, value)
    return proxy


def plain(value: Any) -> Any:
    """What the caller meant by `value`: the private copy behind a proxy."""
    if not isinstance(value, Ready):
        return value
    if isinstance(value, Unawaited):
        value._refuse()
    return value.value

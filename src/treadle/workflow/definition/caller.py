"""`Caller`: whom a run is for."""

import json
from collections.abc import Mapping
from contextvars import ContextVar
from copy import deepcopy
from typing import Any, Self

from treadle.support.errors import InputError

MAX_NAME, MAX_CLAIMS = 200, 16_000  # characters

_acting: ContextVar[tuple["Caller", ...]] = ContextVar("treadle_caller", default=())


class Caller:
    """Whom a run is for: a name, and claims such as `tenant="acme"`. Steps read it as `ctx.caller`.

    A server's `authorize` returns one. In a script, the runs started inside `with Caller("ann"):`
    have it. Claims are journalled, so they must fit JSON and should hold no key. Each is an
    attribute too. A server shows a caller only its own runs and sessions, unless it `is_operator`.
    """

    __slots__ = ("_claims", "_is_operator", "_name")

    def __init__(self, name: str, *, is_operator: bool = False, **claims: Any) -> None:
        if not (isinstance(name, str) and 0 < len(name) <= MAX_NAME and name.isprintable()):
            raise InputError(
                f"A caller's name is 1 to {MAX_NAME} printable characters, not {name!r:.80}."
            )
        if not isinstance(is_operator, bool):
            raise InputError(f"is_operator is True or False, not {is_operator!r:.80}.")
        try:
            text = json.dumps(claims, allow_nan=False)
        except (TypeError, ValueError) as error:
            raise InputError(f"A caller's claims must fit JSON: {error}.") from None
        if len(text) > MAX_CLAIMS:
            raise InputError(f"A caller's claims may have {MAX_CLAIMS:,} characters as JSON.")
        self._name, self._is_operator = name, is_operator
        self._claims: dict[str, Any] = json.loads(text)

    @property
    def name(self) -> str:
        """The name by which runs, sessions and memories belong to this caller."""
        return self._name

    @property
    def is_operator(self) -> bool:
        """Whether a server shows it the runs and sessions of all callers."""
        return self._is_operator

    @property
    def claims(self) -> dict[str, Any]:
        """A copy of the claims."""
        return deepcopy(self._claims)

    def __getattr__(self, claim: str) -> Any:
        if claim.startswith("_") or claim not in self._claims:
            raise AttributeError(f"The caller has no claim {claim!r}.")
        return deepcopy(self._claims[claim])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Caller) and as_data(self) == as_data(other)

    def __hash__(self) -> int:
        return hash(self._name)

    def __repr__(self) -> str:
        said = {
            k: v
            for k, v in as_data(self).items()
            if k != "name" and (k, v) != ("is_operator", False)
        }
        return f"Caller({', '.join([repr(self._name), *(f'{k}={v!r}' for k, v in said.items())])})"

    def __enter__(self) -> Self:
        _acting.set((*_acting.get(), self))
        return self

    def __exit__(self, *_: object) -> None:
        _acting.set(_acting.get()[:-1])


def acting() -> Caller | None:
    """The caller of the innermost `with` block."""
    return callers[-1] if (callers := _acting.get()) else None


def as_data(caller: Caller) -> dict[str, Any]:
    return {"name": caller.name, "is_operator": caller.is_operator, **caller.claims}


def from_data(data: Mapping[str, Any] | None) -> Caller | None:
    return None if data is None else Caller(**data)

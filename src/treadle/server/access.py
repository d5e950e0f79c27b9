"""Who may do what: the bearer token, or the user's own `authorize`."""

import hashlib
import hmac
import inspect
import os
import re
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass
from typing import Literal

from fastapi import HTTPException, Request

from treadle.server import guard
from treadle.server.shapes import ServedRun
from treadle.support.concurrency import in_thread
from treadle.support.errors import InputError
from treadle.workflow.definition.caller import MAX_NAME, Caller

Action = Literal["list", "read", "start", "send", "cancel", "resume", "fork", "erase"]
_Named = Caller | str | None
Authorize = Callable[[Request, str, ServedRun | None], _Named | Awaitable[_Named]]


@dataclass(frozen=True)
class Identity:
    """Who made a request. One that `is_confined` sees only what is its own."""

    caller: Caller | None = None
    is_confined: bool = False

    @property
    def name(self) -> str | None:
        return self.caller.name if self.caller else None

    @property
    def only(self) -> str | None:
        """The caller to whom a listing is limited, if it is."""
        return self.name if self.is_confined else None

    def sees(self, owner: str | None) -> bool:
        return not self.is_confined or owner == self.name


class Access:
    def __init__(
        self,
        authorize: Authorize | None,
        token: str | None,
        allowed_hosts: Collection[str],
        allowed_origins: Collection[str],
    ) -> None:
        if not (authorize is None or callable(authorize)):
            raise InputError("authorize is a function of (request, action, run).")
        if isinstance(allowed_hosts, str) or any("/" in host for host in allowed_hosts):
            raise InputError(
                f"Allowed hosts are a list of names such as 'flows.example.com' or "
                f"'localhost:3000', not {allowed_hosts!r}."
            )
        self.origins = [origin.lower().removesuffix("/") for origin in allowed_origins]
        if not all(re.fullmatch(r"[a-z][\w+.-]*://[^/*\s]+", origin) for origin in self.origins):
            raise InputError(
                f"Allowed origins are a list such as ['https://app.example.com'], each named in "
                f"full, not {allowed_origins!r}."
            )
        token = (token or "").strip()
        self._authorize = authorize
        self._digest = _digest(os.fsencode(token)) if token and not authorize else None
        self._hosts = {host.lower() for host in allowed_hosts}
        self.is_guarded = bool(authorize or token)

    def _has_token(self, request: Request) -> bool:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if self._digest is None or scheme.lower() != "bearer":
            return False
        return hmac.compare_digest(_digest(given.strip().encode("latin-1")), self._digest)

    def check_site(self, request: Request) -> None:
        guard.check_site(request, self._hosts, self.origins, has_token=self._has_token(request))

    def check_token(self, request: Request) -> None:
        """All that can be checked before the run is known, or the body read."""
        if self._digest and not self._has_token(request):
            raise HTTPException(
                401,
                "Send the server's TREADLE_TOKEN, as `Authorization: Bearer TOKEN`.",
                {"WWW-Authenticate": "Bearer"},
            )
        if not self.is_guarded and guard.came_by_loopback(request) is False:
            raise HTTPException(
                403, "This server takes callers from other machines only with TREADLE_TOKEN set."
            )

    async def identify(self, request: Request, action: Action, run: ServedRun | None) -> Identity:
        """Who `authorize` says that the caller is; 403 if it refuses."""
        if self._authorize is None:
            return Identity()
        try:
            if inspect.iscoroutinefunction(self._authorize):
                named = self._authorize(request, action, run)
            else:
                named = await in_thread(self._authorize, request, action, run)
            named = await named if inspect.isawaitable(named) else named
        except PermissionError as error:
            raise HTTPException(403, str(error) or "This is not allowed.") from None
        if not named:
            raise HTTPException(403, f"You may not {action} {'this run' if run else 'runs'}.")
        if isinstance(named, Caller):
            return Identity(named, is_confined=not named.is_operator)
        if not isinstance(named, str):
            raise TypeError(f"authorize must give a Caller, a name or None, not {named!r:.80}.")
        return Identity(
            Caller(
                named if named.isprintable() and len(named) <= MAX_NAME else ascii(named)[:MAX_NAME]
            )
        )


def _digest(token: bytes) -> bytes:
    """Digests have one length, so comparing them doesn't even tell the token's."""
    return hashlib.sha256(token).digest()

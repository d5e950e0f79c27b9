"""What a request must pass before any route sees it: where it comes from, and its body's limits."""

import ipaddress
from collections.abc import Collection
from typing import Any
from urllib.parse import unquote, urlsplit

from fastapi import HTTPException, Request
from fastapi.exceptions import RequestValidationError
from pydantic_core import from_json
from starlette.requests import ClientDisconnect
from starlette.types import Scope

from treadle.support.json_values import is_nested_over

MAX_NESTING = 50


def is_loopback(host: str) -> bool | None:
    """Whether an IP address is this machine's own; None for what is no IP address."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return None
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def came_by_loopback(request: Request) -> bool | None:
    """None for a request that came by no network, as from a test client or a Unix socket."""
    return is_loopback((request.scope.get("server") or ("",))[0])


def check_site(
    request: Request, allowed: Collection[str], origins: Collection[str], *, has_token: bool
) -> None:
    """Refuse what a page on another site has a browser send.

    Such a page shows in `Origin`; or, if it has pointed its own name at this machine, in `Host`.
    """
    host, origin = request.headers.get("host", "").lower(), request.headers.get("origin")
    name = _name_in(host)
    is_local = name == "localhost" or name.endswith(".localhost") or is_loopback(name) is not None
    if came_by_loopback(request) and not (is_local or has_token or {name, host} & {*allowed}):
        raise _foreign("Host", host)
    if origin is not None and origin.lower() not in origins:
        site = origin.lower().partition("://")[2]
        if not site or (site != host and {_name_in(site), site}.isdisjoint(allowed)):
            raise _foreign("Origin", origin)


def _name_in(host: str) -> str:
    try:
        return urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return ""


def _foreign(header: str, value: str) -> HTTPException:
    return HTTPException(
        403,
        f"The {header} {value!r:.200} is another site's. If it is yours, name its host with "
        "--allow-host, or in WorkflowServer(allowed_hosts=...). For a page on another origin, use "
        "--allow-origin, or allowed_origins.",
    )


def with_slashes_escaped(scope: Scope) -> Scope:
    """Keep `%2F` and `%25` in the path as they were sent, so that `a%2Fevents` is one run's id."""
    raw = scope.get("raw_path") or b""
    if b"%" not in raw:
        return scope
    parts = [unquote(part) for part in raw.decode("latin-1").split("/")]
    if not scope["path"].endswith(sent := "/".join(parts)):
        return scope
    escaped = "/".join(part.replace("%", "%25").replace("/", "%2F") for part in parts)
    return {**scope, "path": scope["path"].removesuffix(sent) + escaped}


def invalid(message: str, *place: str | int) -> RequestValidationError:
    """The 422 for one field."""
    return RequestValidationError([{"loc": place, "msg": message, "type": "value_error"}])


async def read_body(request: Request, limit: int) -> bytes:
    """The body, refused as soon as it is known to be over `limit`."""
    too_large = HTTPException(
        413, f"The body is over the limit of {limit:,} bytes. Send a reference to large data."
    )
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    body = bytearray()
    try:
        async for part in request.stream():
            body += part
            if len(body) > limit:
                raise too_large
    except ClientDisconnect:
        raise HTTPException(400, "The body was cut off.") from None
    # Another site's page can send a form or plain text without the browser asking first.
    kind = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if body and kind != "application/json":
        raise invalid("Send JSON, with Content-Type: application/json.", "header", "content-type")
    return bytes(body)


def parsed(body: bytes) -> Any:
    """The JSON value in a body. An empty one is an empty object."""
    too_deep = HTTPException(413, f"The body is nested over {MAX_NESTING} levels deep. Flatten it.")
    try:
        value = from_json(body.decode("utf-8-sig") or "{}", allow_inf_nan=False)
    except ValueError as error:
        if "recursion limit" in str(error):
            raise too_deep from None
        raise invalid(f"The body is not JSON in UTF-8: {error}.", "body") from None
    if is_nested_over(value, MAX_NESTING):
        raise too_deep
    return value

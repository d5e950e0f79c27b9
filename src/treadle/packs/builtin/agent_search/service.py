"""Asking a search service for a page of results: its address and key, retries, and errors."""

import asyncio
import json
import os
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING
from urllib.parse import unquote, urlsplit

from treadle import InputError, TreadleError

from .providers import Json, Page, Provider

if TYPE_CHECKING:
    from httpx2 import AsyncClient

_MOST_BYTES = 8 * 2**20
_LONGEST_WAIT = 60  # seconds
_PASSING = (429, 500, 502, 503, 504)


class WebSearchError(TreadleError):
    """A search service can't be reached, refused the search, or gave a reply that can't be read."""


class Service:
    """One provider at one address. A password in the address is kept apart from it."""

    def __init__(
        self, provider: Provider, key: str | None, address: str, retries: int, timeout: float
    ) -> None:
        try:
            parts = urlsplit(address.strip())
            is_usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            is_usable = False
        if not is_usable or parts.query or not address.strip().isprintable():
            raise InputError(
                f"{provider.name} needs an http(s) address with no query, as api_base or after the "
                "provider's name, as in searxng:http://localhost:8080."
            )
        self._key = (key or os.environ.get(provider.key_variable, "")).strip()
        if provider.key_variable and not self._key:
            raise InputError(
                f"{provider.name} needs a key. Set {provider.key_variable} or api_key."
            )
        if not re.fullmatch(r"[!-~]*", self._key):
            raise InputError(f"The key for {provider.name} has a character that no key has.")
        self._login = (unquote(parts.username or ""), unquote(parts.password or ""))
        root = parts.path.rstrip("/").removesuffix(provider.path)
        self._url = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{root}{provider.path}"
        self.provider, self._retries, self._timeout = provider, retries, timeout

    def client(self) -> "AsyncClient":
        """A client that follows no redirect, which would send the key and the query elsewhere."""
        import httpx2

        header, prefix = self.provider.key_header
        headers = {"Accept": "application/json"} | (
            {header: prefix + self._key} if self._key else {}
        )
        auth = self._login if any(self._login) else None
        return httpx2.AsyncClient(headers=headers, auth=auth, timeout=None)

    async def page(self, client: "AsyncClient", fields: Json) -> Page:
        """The reply to one request, which is made again while its failure may pass."""
        import httpx2

        attempt = 0
        while True:
            try:
                status, headers, body = await self._send(client, fields)
            except (httpx2.HTTPError, TimeoutError) as error:
                problem = f"can't be reached ({type(error).__name__}). Check that it is up."
                wait = 0.0
            else:
                if status == 200:
                    return self._read(body)
                wait = _wait(headers) if status in _PASSING else float("inf")
                problem = self._refusal(status, body, wait)
            if attempt >= self._retries or wait > _LONGEST_WAIT:
                raise self.error(problem)
            await asyncio.sleep(wait or min(0.5 * 2**attempt, _LONGEST_WAIT))
            attempt += 1

    def error(self, problem: str) -> WebSearchError:
        return WebSearchError(f"{self.provider.name} at {self._url} {problem}")

    async def _send(
        self, client: "AsyncClient", fields: Json
    ) -> tuple[int, Mapping[str, str], bytes]:
        method, body = self.provider.method, bytearray()
        sent: Json = {"params" if method == "GET" else "json": fields}
        async with (
            asyncio.timeout(self._timeout),
            client.stream(method, self._url, **sent) as reply,
        ):
            async for part in reply.aiter_bytes():
                body += part
                if len(body) > _MOST_BYTES:
                    raise self.error(f"sent over {_MOST_BYTES >> 20} MiB. Check the address.")
        return reply.status_code, reply.headers, bytes(body)

    def _read(self, body: bytes) -> Page:
        try:
            return self.provider.read(json.loads(body))
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise self.error("replied with no search results. Check the address.") from None

    def _refusal(self, status: int, body: bytes, wait: float) -> str:
        said = body.decode(errors="replace")
        if status in self.provider.advice:
            advice = self.provider.advice[status]
        elif status in (401, 403) or "SUBSCRIPTION_TOKEN_INVALID" in said:
            advice = f"Check {self.provider.key_variable or 'the password'} or api_key."
        elif status == 429 and wait > _LONGEST_WAIT:
            advice = f"The quota is used up for the next {wait:,.0f} s. Raise it, or wait."
        else:
            advice = (
                "Try again later." if status in _PASSING else "Check the address and the query."
            )
        for secret in filter(None, (self._key, self._login[1])):
            said = said.replace(secret, "***")
        reason = re.search(r'"(?:detail|error)": *"([^"]{1,300})', said)
        return f"answered {status}{f' ({reason[1]!r})' if reason else ''}. {advice}"


def _wait(headers: Mapping[str, str]) -> float:
    """The seconds that a reply says to wait, or 0.

    Brave lists a figure for each window, the second and the month. A limit of 0 means none.
    """
    names = "X-RateLimit-Limit", "X-RateLimit-Remaining", "X-RateLimit-Reset", "Retry-After"
    limits, left, resets, after = (
        [float(n) for n in re.findall(r"(?:^|,) *(\d+(?:\.\d+)?) *(?=,|$)", headers.get(name, ""))]
        for name in names
    )
    windows = zip(limits, left, resets, strict=False)
    return max([0.0, *after, *(reset for limit, n, reset in windows if limit and not n)])

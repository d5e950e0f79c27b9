"""What the providers that call a server share: retries, and one wording for each failure.

A provider's `Service` makes a client with the SDK's retries off, and raises treadle's errors in
place of the SDK's `from None`, since a server may quote the key. `stream` or `call` runs attempts.
"""

import asyncio
import random
import re
import time
from abc import ABC, abstractmethod
from base64 import b64encode
from collections.abc import (
    AsyncGenerator,
    AsyncIterator,
    Awaitable,
    Callable,
    Iterator,
    Mapping,
    Sequence,
)
from contextlib import aclosing, asynccontextmanager, contextmanager, suppress
from email.utils import parsedate_to_datetime
from importlib import import_module
from itertools import count
from json import JSONDecodeError
from typing import Any, TypeVar
from urllib.parse import SplitResult, unquote, urlsplit

from pydantic import ValidationError

from treadle.models.llm import has_fallback
from treadle.models.messages import ReplyChunk
from treadle.models.providers.clients import LoopClients
from treadle.models.providers.throttle import throttle_of
from treadle.support.concurrency import in_thread
from treadle.support.errors import (
    ContextOverflowError,
    InputError,
    ModelAuthError,
    ModelError,
    ModelUnavailableError,
    RateLimitError,
    RefusalError,
    ReplyCutOffError,
)
from treadle.support.tracing import counts
from treadle.workflow.effects.rates import Rate

T = TypeVar("T")

CONNECT_SECONDS = 5.0
MAX_WAIT_SECONDS = 120
_MISREAD = (
    AttributeError,
    LookupError,
    TypeError,
    JSONDecodeError,
    UnicodeDecodeError,
    ValidationError,
)
_SECRET_HEADER = re.compile("auth|key|token|secret|cookie", re.I)
_NEVER = re.compile("input is not supported|Jinja Exception")  # llama.cpp sends these as a 500
OVERFLOW = re.compile(
    r"context[ _](length|size|window|limit)|prompt is too long|maximum number of tokens", re.I
)


class _Transient(Exception):
    """An attempt failed with `error`, and another may succeed, after `wait` seconds if known."""

    def __init__(self, error: ModelError, wait: float | None = None, dropped: bool = False) -> None:
        self.error, self.wait, self.dropped = error, wait, dropped


class Service(ABC):
    """One model at one server. `key_setting` and `address_setting` say where a user sets each.

    Give the SDK `url` and `headers`. HTTP clients log their URLs, so a password in the address
    moves to a header. `address` is for messages. `timeout` is the longest silence from the server.
    """

    _sdk: str
    """The name of the SDK's module."""
    _has_sdk = False
    is_official = False
    """Whether it is the model's maker's own service."""

    def __init__(
        self,
        model: str,
        address: str,
        address_setting: str,
        key_setting: str,
        key: str | None,
        max_retries: int,
        timeout: float | None,
        headers: Mapping[str, str] | None,
    ) -> None:
        if not (isinstance(model, str) and model.strip()):
            raise InputError(f"model must be a model's name, not {model!r}.")
        if not (isinstance(max_retries, int) and max_retries >= 0):
            raise InputError(f"max_retries must be 0 or more, not {max_retries!r}.")
        if timeout is not None and not timeout > 0:
            raise InputError(
                f"A timeout is a positive number of seconds, or None; not {timeout!r}."
            )
        self.timeout = timeout
        self.connect_timeout = min(timeout or CONNECT_SECONDS, CONNECT_SECONDS)
        self.key = (key or "").strip()
        if not (self.key.isascii() and self.key.isprintable()):
            raise ModelAuthError("The API key has characters that no key has. Copy it again.")
        self.model, self.max_retries = model, max_retries
        self.address_setting, self.key_setting = address_setting, key_setting

        url = _parsed(address, address_setting)
        login, _, host = url.netloc.rpartition("@")
        self.url = url._replace(netloc=host).geturl()
        self.address = f"{url.scheme}://{host}{url.path.rstrip('/')}"
        self.headers = dict(headers or {})
        password = unquote(url.password or "")
        if login and "authorization" not in map(str.lower, self.headers):
            pair = f"{unquote(url.username or '')}:{password}"
            self.headers["Authorization"] = f"Basic {b64encode(pair.encode()).decode()}"
        tokens = [
            str(value).rpartition(" ")[2]
            for name, value in self.headers.items()
            if _SECRET_HEADER.search(name)
        ]
        self._secrets = [secret for secret in (self.key, password, *tokens) if secret]
        self._clients: LoopClients[Any] = LoopClients(self._connect)

    @abstractmethod
    def _connect(self) -> Any:
        """Make the SDK's client, as an async context manager."""

    @abstractmethod
    def _explain(self, error: Exception) -> Exception | None:
        """Give the error to raise in place of one of the SDK's, or None for any other."""

    @asynccontextmanager
    async def client(self) -> AsyncIterator[Any]:
        """Lend the running loop's client. An SDK error in the block becomes the service's."""
        if not self._has_sdk:  # it takes seconds to import, for which a server would stand still
            await in_thread(import_module, self._sdk)
            self._has_sdk = True
        client = await self._clients.get()
        try:
            yield client
        except Exception as error:
            if (explained := self._explain(error)) is None:
                raise
            raise explained from None

    async def stream(
        self, attempt: Callable[[], AsyncGenerator[T, None]], rates: Sequence[Rate] = ()
    ) -> AsyncGenerator[T, None]:
        """Yield what `attempt` yields. It is retried only until part of the reply has come.

        The first attempt has its place under `rates`, and each other waits for one. Nothing holds
        back a request that has its place, or it would be sent together with the next ones.
        """
        retries, throttle = 0, throttle_of(self.address, self.model, hash(self.key))
        for number in count():
            started = False
            if number or not rates:
                await throttle.wait()
                for rate in rates:
                    await rate.wait()
            sent = time.monotonic()
            try:
                async with aclosing(attempt()) as items:
                    async for item in items:
                        throttle.note_served()
                        started = started or not _is_provisional(item)
                        yield item
                return
            except UnicodeEncodeError as error:
                raise InputError(
                    f"The text to send is not valid Unicode: {error.reason}."
                ) from None
            except _Transient as failure:
                if started:
                    raise (self._broke_off() if failure.dropped else failure.error) from None
                if isinstance(failure.error, RateLimitError):
                    counts["model_rate_limited", self.model] += 1
                    if has_fallback.get():
                        raise failure.error from None
                    if throttle.waits_out(sent, failure.wait):
                        continue
                if retries >= self.max_retries or (failure.wait or 0) > MAX_WAIT_SECONDS:
                    raise failure.error from None
                backoff = 0.5 * 2 ** min(retries, 4) * random.uniform(0.75, 1)
                await asyncio.sleep(backoff if failure.wait is None else failure.wait)
                retries += 1

    async def call(self, attempt: Callable[[], Awaitable[T]]) -> T:
        """Return what `attempt` returns, with the retries of `stream`."""

        async def once() -> AsyncGenerator[T, None]:
            yield await attempt()

        [result] = [each async for each in self.stream(once)]
        return result

    def rejected(
        self, status: int | None, said: object, headers: Mapping[str, str] | None = None
    ) -> Exception:
        """The server answered with an error; `status` is None for one inside a stream."""
        server, quote = f"The server at {self.address}", self.quote(said)
        wait = _retry_after(headers or {})
        if status in (401, 403):
            return ModelAuthError(f"{server} refused access: {quote}. Check {self.key_setting}.")
        if status == 429:
            pause = f"Wait {wait:.0f} s" if wait and wait >= 1 else "Wait"
            limit = f"{server} limits requests: {quote}. {pause}, or check your quota."
            if "insufficient_quota" in quote:  # the account is out of credit
                return RateLimitError(limit)
            return _Transient(RateLimitError(limit), wait)
        if status == 413 or OVERFLOW.search(quote):
            return ContextOverflowError(
                f"The request is too large for {self.model}: {quote}. "
                "Send less, or set context_window to the model's real window."
            )
        if status == 404:
            return ModelUnavailableError(
                f"{server} did not find the model {self.model!r}: {quote}. "
                f"Check the name, and {self.address_setting}."
            )
        is_failure = status is None or status in (408, 409) or status >= 500
        if is_failure and not _NEVER.search(quote):
            failed = ModelUnavailableError(f"{server} failed: {quote}. Try again later.")
            return _Transient(failed, wait)
        return ModelError(f"{server} rejected the request for {self.model} ({status}): {quote}.")

    def timed_out(self) -> Exception:
        """The server was silent for too long."""
        error = ModelUnavailableError(
            f"The server at {self.address} did not answer in time. "
            "Check that it is running, or raise the timeout."
        )
        return _Transient(error)

    def disconnected(self) -> Exception:
        """The connection could not be made, or was lost."""
        error = ModelUnavailableError(
            f"The server at {self.address} can't be reached, or dropped the connection. "
            f"Check that it is running, the network, and {self.address_setting}."
        )
        return _Transient(error, dropped=True)

    def cut_off(self) -> Exception:
        """The stream ended without its closing mark."""
        return _Transient(self._broke_off())

    def garbled(self) -> Exception:
        """What came back is not in the provider's protocol."""
        return ModelUnavailableError(
            f"The server at {self.address} did not send a model's reply. "
            f"Check {self.address_setting}."
        )

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Report a reply of the wrong shape as garbled, since SDKs hardly check it."""
        try:
            yield
        except _MISREAD:
            raise self.garbled() from None

    def refused(self, reason: object) -> Exception:
        """The model or a filter declined."""
        return RefusalError(
            f"{self.model} declined to answer: {self.quote(reason)}. Reword the request."
        )

    def quote(self, said: object) -> str:
        """The server's words, fit for a terminal and without keys or passwords."""
        text = str(said)
        for secret in self._secrets:
            text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "[key]", text)
        return repr(text[:300])

    def _broke_off(self) -> ModelError:
        return ReplyCutOffError(f"The reply from {self.address} broke off midway. Try again.")


def _is_provisional(item: object) -> bool:
    return isinstance(item, ReplyChunk) and not (item.text or item.tool_calls or item.raw)


def _retry_after(headers: Mapping[str, str]) -> float | None:
    for name, unit in ("retry-after-ms", 0.001), ("retry-after", 1):
        with suppress(KeyError, ValueError):
            if (seconds := float(headers[name]) * unit) >= 0:
                return seconds
    with suppress(KeyError, ValueError, OverflowError):
        return max(0, parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time())
    return None


def _parsed(address: str, setting: str) -> SplitResult:
    with suppress(ValueError):
        url = urlsplit(address.strip())
        if url.scheme in ("http", "https") and url.hostname and url.port != 0:
            return url
    raise InputError(f"That is not an address such as http://localhost:8000: check {setting}.")

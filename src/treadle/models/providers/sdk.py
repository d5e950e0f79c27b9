"""`Connection` wraps OpenAI's SDK or Anthropic's, which have the same options and errors."""

import os
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from treadle.models.providers.clients import LoopClients
from treadle.models.providers.service import Service, connect_seconds
from treadle.support.errors import MissingExtraError, ModelAuthError


@dataclass(frozen=True)
class Vendor:
    """A company whose SDK is used.

    `name` in lower case is the SDK's module and treadle's extra; in upper case it begins the names
    of its environment variables.
    """

    name: str
    address: str
    address_argument: str

    def address_from_environment(self) -> str | None:
        """As the SDK names it, or else as LlamaIndex and LangChain do."""
        prefix = self.name.upper()
        return os.environ.get(f"{prefix}_BASE_URL") or os.environ.get(f"{prefix}_API_BASE")


OPENAI = Vendor("OpenAI", "https://api.openai.com/v1", "api_base")
ANTHROPIC = Vendor("Anthropic", "https://api.anthropic.com", "base_url")


class Connection:
    """A model's server, key and clients. Only the vendor's own service must have a key."""

    def __init__(
        self,
        vendor: Vendor,
        model: str,
        address: str | None,
        key: str | None,
        max_retries: int,
        timeout: float | None,
        headers: Mapping[str, str] | None,
    ) -> None:
        if find_spec(vendor.name.lower()) is None:
            raise MissingExtraError(vendor.name.lower())
        prefix = vendor.name.upper()
        ending = ", which usually ends in /v1" if vendor.address.endswith("/v1") else ""
        self.service = Service(
            model,
            address or vendor.address_from_environment() or vendor.address,
            f"the address ({prefix}_BASE_URL or {vendor.address_argument}){ending}",
            f"{prefix}_API_KEY",
            key or os.environ.get(f"{prefix}_API_KEY"),
            max_retries,
            headers,
        )
        self.is_official = self.service.address == vendor.address
        self._vendor, self._timeout = vendor, timeout
        self._connect_seconds = connect_seconds(timeout)
        self._clients: LoopClients[Any] = LoopClients(self._connect)

    def _connect(self) -> Any:
        name, service = self._vendor.name, self.service
        if self.is_official and not service.key:
            raise ModelAuthError(
                f"{name} needs a key for {service.model!r}: set {service.key_setting}. "
                f"For a compatible server, set {name.upper()}_BASE_URL."
            )
        sdk = import_module(name.lower())
        return getattr(sdk, f"Async{name}")(
            api_key=service.key or "none",
            base_url=service.url,
            max_retries=0,
            timeout=sdk.Timeout(self._timeout, connect=self._connect_seconds),
            default_headers=service.headers,
        )

    @asynccontextmanager
    async def client(self) -> AsyncIterator[Any]:
        """The running loop's client. An error of the SDK's in the block becomes the service's."""
        client, sdk = await self._clients.get(), import_module(self._vendor.name.lower())
        try:
            yield client
        except sdk.APITimeoutError:
            raise self.service.timed_out() from None
        except sdk.APIConnectionError:
            raise self.service.disconnected() from None
        except sdk.APIStatusError as error:
            status = error.status_code if error.status_code >= 300 else None  # else in a stream
            raise self.failure(error.body, status, error.response.headers) from None
        except sdk.APIError as error:
            raise self.failure(error.body or error.message) from None

    def failure(
        self, body: object, status: int | None = None, headers: Mapping[str, str] | None = None
    ) -> Exception:
        """What the body of an error stands for."""
        if isinstance(body, dict):
            body = body.get("error") or body
        if not isinstance(body, dict):
            return self.service.rejected(status, body or "", headers)
        code, said = str(body.get("code") or ""), body.get("message") or body
        if "policy" in code or code in ("content_filter", "invalid_prompt"):
            return self.service.refused(said)
        if status is None and "rate_limit" in f"{code} {body.get('type')}":
            status = 429
        label = " ".join(str(body[name]) for name in ("code", "param") if body.get(name))
        return self.service.rejected(status, f"{label}: {said}" if label else said, headers)

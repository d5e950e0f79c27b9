"""`VendorService` wraps OpenAI's SDK or Anthropic's, which have the same options and errors."""

import os
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from treadle.models.providers.service import Service
from treadle.support.errors import MissingExtraError, ModelAuthError

_STATUSES = [
    ("rate_limit|insufficient_quota", 429),
    ("authentication|permission|invalid_api_key", 401),
    ("invalid|image|mismatch|context_length|too_large|billing", 400),
    ("not_found", 404),
]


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


class VendorService(Service):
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
        token = os.environ.get("ANTHROPIC_AUTH_TOKEN") if vendor is ANTHROPIC else None
        key = key or getattr(
            sys.modules.get(vendor.name.lower()), "api_key", None
        )  # `openai.api_key`
        ending = ", which usually ends in /v1" if vendor.address.endswith("/v1") else ""
        super().__init__(
            model,
            address or vendor.address_from_environment() or vendor.address,
            f"the address ({prefix}_BASE_URL or {vendor.address_argument}){ending}",
            f"{prefix}_API_KEY",
            key or os.environ.get(f"{prefix}_API_KEY") or token,
            max_retries,
            timeout,
            headers,
        )
        self._is_token = not key and not os.environ.get(f"{prefix}_API_KEY") and bool(token)
        self.is_official = self.address == vendor.address
        self._vendor, self._sdk = vendor, vendor.name.lower()

    def _connect(self) -> Any:
        name = self._vendor.name
        if self.is_official and not self.key:
            raise ModelAuthError(
                f"{name} needs a key for {self.model!r}: set {self.key_setting}. "
                f"For a compatible server, set {name.upper()}_BASE_URL."
            )
        sdk = import_module(name.lower())
        return getattr(sdk, f"Async{name}")(
            **{"auth_token" if self._is_token else "api_key": self.key or "none"},
            base_url=self.url,
            max_retries=0,
            timeout=sdk.Timeout(self.timeout, connect=self.connect_timeout),
            default_headers=self.headers,
        )

    def _explain(self, error: Any) -> Exception | None:
        sdk = import_module(self._vendor.name.lower())
        if isinstance(error, sdk.APITimeoutError):
            return self.timed_out()
        if isinstance(error, sdk.APIConnectionError):
            return self.disconnected()
        if isinstance(error, sdk.APIStatusError):
            status = error.status_code if error.status_code >= 300 else None  # else in a stream
            return self.failure(error.body, status, error.response.headers)
        if isinstance(error, sdk.APIError):
            return self.failure(error.body or error.message)
        return None

    def failure(
        self, body: object, status: int | None = None, headers: Mapping[str, str] | None = None
    ) -> Exception:
        """What the body of an error stands for."""
        if isinstance(body, dict):
            body = body.get("error") or body
        if not isinstance(body, dict):
            return self.rejected(status, body or "", headers)
        code, said = str(body.get("code") or ""), body.get("message") or body
        if "policy" in code or code in ("content_filter", "invalid_prompt"):
            return self.refused(said)
        status = status or _status_of(code, str(body.get("type") or ""))
        label = " ".join(str(body[name]) for name in ("code", "param") if body.get(name))
        if isinstance(more := body.get("metadata"), dict) and more.get("raw"):
            said = f"{said}: {more['raw']}"  # OpenRouter passes on its provider's error there
        return self.rejected(status, f"{label}: {said}" if label else said, headers)


def _status_of(code: str, kind: str) -> int | None:
    """The HTTP status that an error inside a stream stands for. None if another try may succeed."""
    if re.fullmatch(r"[45]\d\d", code):
        return int(code)
    return next((status for name, status in _STATUSES if re.search(name, f"{code} {kind}")), None)

"""`Gemini` holds the key, address, clients and errors that chat and embeddings share."""

import os
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeVar

import httpx2
from pydantic import BaseModel, ValidationError

from treadle.models.providers.service import Service
from treadle.support.errors import InputError, MissingExtraError, ModelAuthError, did_you_mean

try:
    from google.auth.exceptions import GoogleAuthError
    from google.genai import Client, errors, types
except ImportError:
    raise MissingExtraError("gemini") from None

if TYPE_CHECKING:
    from google.genai.client import AsyncClient

# Import `types` from here, for the error that says what to install.
__all__ = ["Gemini", "types", "validated"]

M = TypeVar("M", bound=BaseModel)

_GOOGLE = "https://generativelanguage.googleapis.com"
_VERTEX = "https://aiplatform.googleapis.com"


class Gemini(Service):
    """One model at the Gemini API, or at Vertex AI."""

    _sdk = "google.genai"

    def __init__(
        self,
        model: str,
        api_key: str | None,
        http_options: Any,
        timeout: float | None,
        max_retries: int,
        vertex: Mapping[str, Any] | None,
    ) -> None:
        options = validated(types.HttpOptions, http_options, "http_options")
        if unknown := set(vertex or ()) - {"project", "location", "credentials"}:
            raise InputError(
                f"vertexai_config takes project, location and credentials, not {min(unknown)!r}."
            )
        self._vertex = vertex
        if vertex is None:
            variable, keys = "GOOGLE_GEMINI_BASE_URL", "api_key, GOOGLE_API_KEY or GEMINI_API_KEY"
            api_key = (
                api_key or os.environ.get("GOOGLE_API_KEY") or os.environ.get("GEMINI_API_KEY")
            )
        else:
            variable, keys = "GOOGLE_VERTEX_BASE_URL", "vertexai_config and your Google credentials"
        given = options.base_url or os.environ.get(variable)
        super().__init__(
            model,
            given or (_GOOGLE if vertex is None else _VERTEX),
            f"the address (http_options or {variable})",
            keys,
            api_key,
            max_retries,
            timeout,
            options.headers,
        )
        self.is_official = not given
        if timeout and not options.timeout:  # the SDK has no limit for connecting alone
            options.timeout = max(1, round(timeout * 1000))
        if any(mark in model for mark in ("..", *"?&#: \n")):
            raise InputError(f"{model!r} is not a model's name, such as 'gemini-flash-latest'.")
        options.headers = self.headers or None
        options.base_url = self.url if given or vertex is None else None  # it depends on the region
        self._options = options

    def _explain(self, error: Exception) -> Exception | None:
        if isinstance(error, errors.APIError):
            return self._api_error(error)
        if isinstance(error, GoogleAuthError):
            return self._no_credentials(error)
        if isinstance(error, httpx2.TimeoutException):
            return self.timed_out()
        if isinstance(error, httpx2.TransportError):
            return self.disconnected()
        if isinstance(error, errors.UnknownApiResponseError | httpx2.RequestError):
            return self.garbled()
        if type(error) is ValueError:
            return InputError(
                f"google-genai refuses the request: {self.quote(error)}. Check the config."
            )
        return None

    def _connect(self) -> "_Connection":
        if self._vertex is not None:
            try:
                who = {"vertexai": True, "api_key": self.key or None, **self._vertex}
                return _Connection(who, self._options)
            except (GoogleAuthError, ValueError) as error:
                raise self._no_credentials(error) from None
        if not self.key:
            raise ModelAuthError(
                f"Gemini needs a key for {self.model!r}: set GOOGLE_API_KEY or "
                "GEMINI_API_KEY, or pass api_key."
            )
        return _Connection({"vertexai": False, "api_key": self.key}, self._options)

    def _no_credentials(self, error: Exception) -> Exception:
        return ModelAuthError(
            f"Vertex AI can't be signed in to: {self.quote(error)}. Check vertexai_config, or run "
            "`gcloud auth application-default login`."
        )

    def _api_error(self, error: errors.APIError) -> Exception:
        status, headers = error.code, dict(getattr(error.response, "headers", None) or {})
        with suppress(LookupError, TypeError, AttributeError):  # a proxy's error has another form
            for detail in error.details["error"]["details"]:
                if delay := detail.get("retryDelay"):
                    headers.setdefault("retry-after", delay.removesuffix("s"))
                if detail.get("reason", "").startswith("API_KEY_"):  # which comes as a 400
                    status = 401
        return self.rejected(status, error.message or error.status or "", headers)


class _Connection:
    """A client on httpx2. Left alone, the SDK prefers aiohttp, with other errors and retries."""

    def __init__(self, who: Mapping[str, Any], options: types.HttpOptions) -> None:
        options = options.model_copy()
        self._http = None
        if options.httpx_async_client is None:
            self._http = httpx2.AsyncClient(**(options.async_client_args or {}))
            options.httpx_async_client = self._http
        self._client = Client(**who, http_options=options)

    async def __aenter__(self) -> "AsyncClient":
        return self._client.aio

    async def __aexit__(self, *_: object) -> None:
        self._client.close()
        if self._http:
            await self._http.aclose()


def validated(kind: type[M], given: M | Mapping[str, Any] | None, name: str) -> M:
    """A copy of an argument, as the SDK's type."""
    try:
        return kind.model_validate({} if given is None else given).model_copy()
    except ValidationError as error:
        problem = error.errors()[0]
        place = [str(step) for step in problem["loc"]]
        unknown = problem["type"] == "extra_forbidden" and len(place) == 1
        hint = did_you_mean(place[0], kind.model_fields) if unknown else ""
        raise InputError(
            f"{'.'.join([name, *place])} doesn't fit google-genai's {kind.__name__}: "
            f"{problem['msg']}.{hint}"
        ) from None

"""A GGUF model on llama.cpp, in this process."""

import os
import secrets
from collections.abc import Callable
from functools import cached_property
from typing import Any

import httpx2

from treadle.models.messages import ReplyChunk, Usage
from treadle.models.providers.local.chat_template import with_thinking_closed
from treadle.models.providers.local.request import LocalRequest, overflow
from treadle.models.providers.local.weights import Weights
from treadle.support.errors import ModelError, ModelUnavailableError

Json = dict[str, Any]

_NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}


class LlamaCpp:
    """The `Runtime` of a GGUF model."""

    def __init__(self, name: str, weights: Weights, room: int, threads: int | None) -> None:
        # OpenMP's threads spin while they wait, which stalls them all when a core is taken.
        os.environ.setdefault("GOMP_SPINCOUNT", "2000")
        try:
            import xllamacpp  # type: ignore[import-untyped]
        except ImportError as error:
            raise ModelUnavailableError(
                f"llama.cpp can't start: {error}. On Linux it needs OpenMP (the package libgomp1)."
            ) from error

        self._name = name
        params = xllamacpp.CommonParams()
        params.model.path = str(weights.model)
        if weights.projector:
            params.mmproj.path = str(weights.projector)
        params.n_ctx = room
        params.n_batch = params.n_ubatch = 64  # a stop waits for the batch in hand
        params.cache_ram_mib = 256  # for the prompts of earlier conversations
        params.verbosity = -1
        params.warmup = params.fit_params = params.ui = False
        self._key = secrets.token_urlsafe()
        params.api_keys = [self._key]  # it always opens a loopback port
        if threads:
            params.cpuparams.n_threads = params.cpuparams_batch.n_threads = threads
        try:
            self._server = xllamacpp.Server(params)
        except RuntimeError as error:
            file = " with ".join(str(path) for path in (weights.model, weights.projector) if path)
            raise ModelUnavailableError(
                f"llama.cpp can't load {file}. Check that it is a whole GGUF chat model, and that "
                "there is memory for it. If treadle converted it, delete it to have it made again."
            ) from error

    def _prompt(self, messages: list[Json]) -> str:
        """As the model's template writes it. Only the server's port offers that."""
        return str(
            httpx2.post(
                f"{self._server.listening_address}/apply-template",
                json={"messages": messages, **_NO_THINKING},
                headers={"authorization": f"Bearer {self._key}"},
                trust_env=False,
                timeout=60,
            )
            .json()
            .get("prompt", "")
        )

    @cached_property
    def _always_thinks(self) -> bool:
        prompt = self._prompt([{"role": "user", "content": "Hello"}])
        return with_thinking_closed(prompt) != prompt

    def reply(
        self, request: LocalRequest, put: Callable[[ReplyChunk], None], stop: Callable[[], bool]
    ) -> None:
        errors: list[Json] = []

        def receive(parts: Json | list[Json] | None) -> bool:
            for part in filter(None, parts if isinstance(parts, list) else [parts]):
                if "choices" not in part:
                    errors.append(part.get("error", part))
                elif chunk := _read(part):
                    put(chunk)
            return stop()

        body = {
            "max_tokens": request.max_tokens,
            "temperature": request.temperature,
            "stream": True,
            "stream_options": {"include_usage": True},
            "return_progress": True,  # these are the chances to stop while a long prompt is read
            **({"grammar": request.grammar} if request.grammar else {}),
        }
        if self._always_thinks and not request.has_images:
            prompt = with_thinking_closed(self._prompt(request.messages))
            self._server.handle_completions(body | {"prompt": prompt}, receive)
        else:
            asked = {"messages": request.messages, **_NO_THINKING}
            self._server.handle_chat_completions(body | asked, receive)
        for error in errors:
            if error.get("type") == "exceed_context_size_error":
                raise overflow(self._name, error["n_prompt_tokens"], error["n_ctx"])
            raise ModelError(f"{self._name} failed: {error.get('message')}")


def _read(part: Json) -> ReplyChunk | None:
    """A piece of a chat's reply, or of a plain prompt's."""
    choice: Json = next(iter(part["choices"]), {})
    usage = None
    if counts := part.get("usage"):
        usage = Usage(
            prompt_tokens=counts["prompt_tokens"],
            cached_tokens=counts["prompt_tokens_details"]["cached_tokens"],
            completion_tokens=counts["completion_tokens"],
        )
    delta, truncated = choice.get("delta", {}), choice.get("finish_reason") == "length"
    text = delta.get("content") or choice.get("text") or ""
    thinking = delta.get("reasoning_content") or ""
    if not (text or thinking or truncated or usage):
        return None
    return ReplyChunk(text, usage=usage, truncated=truncated, thinking=thinking, raw=usage and part)

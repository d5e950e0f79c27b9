"""A GGUF model on llama.cpp, in this process."""

import os
import secrets
from collections.abc import Callable
from typing import Any

from treadle.models.messages import ReplyChunk, Usage
from treadle.models.providers.local.request import LocalRequest, overflow
from treadle.models.providers.local.weights import Weights
from treadle.support.errors import ModelError, ModelUnavailableError

Json = dict[str, Any]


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
        params.api_keys = [secrets.token_urlsafe()]  # it always opens a loopback port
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
            "messages": request.messages,
            "max_tokens": request.max_tokens,
            "temperature": request.temperature,
            "chat_template_kwargs": {"enable_thinking": False},
            "stream": True,
            "stream_options": {"include_usage": True},
            "return_progress": True,  # these are the chances to stop while a long prompt is read
            **({"grammar": request.grammar} if request.grammar else {}),
        }
        self._server.handle_chat_completions(body, receive)
        for error in errors:
            if error.get("type") == "exceed_context_size_error":
                raise overflow(self._name, error["n_prompt_tokens"], error["n_ctx"])
            raise ModelError(f"{self._name} failed: {error.get('message')}")


def _read(part: Json) -> ReplyChunk | None:
    if counts := part.get("usage"):
        usage = Usage(
            prompt_tokens=counts["prompt_tokens"],
            cached_tokens=counts["prompt_tokens_details"]["cached_tokens"],
            completion_tokens=counts["completion_tokens"],
        )
        return ReplyChunk(usage=usage, raw=part)
    choice = part["choices"][0]
    text, truncated = choice["delta"].get("content"), choice["finish_reason"] == "length"
    thinking = choice["delta"].get("reasoning_content") or ""
    has_news = text or thinking or truncated
    return ReplyChunk(text or "", truncated=truncated, thinking=thinking) if has_news else None

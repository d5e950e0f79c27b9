"""A runner loads a local model on first use, and gives it one request at a time in a thread."""

import asyncio
import atexit
import threading
from collections.abc import AsyncGenerator, Callable
from functools import cache, partial

from treadle.models.messages import ReplyChunk
from treadle.models.providers.local.request import LocalRequest, Runtime
from treadle.models.providers.local.weights import Weights, find_weights
from treadle.support.concurrency import on_loop
from treadle.support.errors import InputError


class LocalRunner:
    """One loaded model. Get it from `shared_runner`, so that its memory is spent once."""

    def __init__(self, model: str, context_window: int, threads: int | None) -> None:
        self._model, self._context_window, self._threads = model, context_window, threads
        self._runtime: Runtime | None = None
        self._loaded: Weights | None = None
        self._busy = threading.Lock()
        self._exiting = False
        atexit.register(self._close)

    async def stream(self, request: LocalRequest) -> AsyncGenerator[ReplyChunk, None]:
        """Yield the reply as it is written. Closing this stops the model."""
        loop = asyncio.get_running_loop()
        parts: asyncio.Queue[ReplyChunk | Exception | None] = asyncio.Queue()
        closed = threading.Event()
        put = partial(on_loop, loop, parts.put_nowait)

        def work() -> None:
            try:
                self._complete(request, put, lambda: closed.is_set() or self._exiting)
                put(None)
            except Exception as error:  # noqa: BLE001 (raised again below)
                put(error)

        # Not the loop's executor, which would hold up an exit until a download had finished.
        threading.Thread(target=work, name="treadle-model", daemon=True).start()
        try:
            while (part := await parts.get()) is not None:
                if isinstance(part, Exception):
                    raise part
                yield part
        finally:
            closed.set()

    def _complete(
        self, request: LocalRequest, put: Callable[[ReplyChunk], None], stop: Callable[[], bool]
    ) -> None:
        weights = self._loaded or find_weights(self._model)
        if request.has_images and not weights.projector:
            raise InputError(
                f"{self._model} reads only text, and the request has an image. Use a vision model, "
                "such as HuggingFaceTB/SmolVLM-256M-Instruct, or name a folder or repo that holds "
                "a GGUF model with its mmproj file."
            )
        with self._busy:
            if stop():
                return
            if not self._runtime:
                self._runtime, self._loaded = self._load(weights), weights
            self._runtime.reply(request, put, stop)

    def _load(self, weights: Weights) -> Runtime:
        if weights.model.is_dir():
            from treadle.models.providers.local.decoding import OnnxChat

            return OnnxChat(self._model, weights.model, self._context_window, self._threads)
        from treadle.models.providers.local.llama_cpp import LlamaCpp

        return LlamaCpp(self._model, weights, self._context_window, self._threads)

    def _close(self) -> None:
        """Stop before the interpreter does: a callback into a finalized one would abort it."""
        self._exiting = True
        with self._busy:
            self._runtime = None


shared_runner = cache(LocalRunner)

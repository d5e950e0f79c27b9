"""A converted model writes its reply here: it reads the prompt, then chooses each token."""

import codecs
import json
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from treadle.models.messages import ReplyChunk, Usage
from treadle.models.providers.local.chat_template import ChatTemplate
from treadle.models.providers.local.networks.decoder import Decoder
from treadle.models.providers.local.request import LocalRequest, overflow
from treadle.support.errors import ModelError, ModelUnavailableError

_BATCH = 192  # tokens of a prompt that are read at once; a stop waits for them
# How many tokens are tried beside the next, by the length of the match that suggests them. A dozen
# cost less than one more turn.
_GUESSES = {4: 10, 3: 7, 2: 5, 1: 3}
_LEAST_SHARE = 0.05  # of the likeliest token's probability, for another to be sampled


class OnnxChat:
    """The `Runtime` of a converted model."""

    def __init__(self, name: str, folder: Path, room: int, threads: int | None) -> None:
        self._name, self._room = name, room
        try:
            with ThreadPoolExecutor(1) as pool:
                loading = pool.submit(Decoder, folder, room, threads)
                self._template = ChatTemplate(folder)
                self._tokenizer = _tokenizer(folder, self._template.end)
                self._decoder = loading.result()
        except Exception as error:  # ONNX Runtime's errors have no other base
            raise ModelUnavailableError(
                f"The model in {folder} can't be loaded ({type(error).__name__}: {error}). Check "
                "that it is a chat model and that there is memory for it, or delete that folder "
                "to have it made again."
            ) from error

    def reply(
        self, request: LocalRequest, put: Callable[[ReplyChunk], None], stop: Callable[[], bool]
    ) -> None:
        decoder, tokenizer = self._decoder, self._tokenizer
        prompt = tokenizer.tokenize_str(self._template.prompt(request.messages), parse_special=True)
        if len(prompt) >= self._room:
            raise overflow(self._name, len(prompt), self._room)
        chooser = _Chooser(tokenizer, request)
        decoder.start_at(prompt[:-1])
        cached = len(decoder.tokens)
        while len(prompt) - len(decoder.tokens) > _BATCH:
            decoder.read(prompt[len(decoder.tokens) :][:_BATCH])
            if stop():
                return
        most = min(request.max_tokens, self._room - len(prompt))
        letters, count = codecs.getincrementaldecoder("utf-8")("replace"), 0
        for token in self._written(prompt, chooser, len(prompt) + most):
            count += 1
            if token == tokenizer.eos_token or stop():
                break
            if text := letters.decode(tokenizer.decode_bytes([token])):
                put(ReplyChunk(text))
        else:
            put(ReplyChunk(truncated=True))
        usage = Usage(prompt_tokens=len(prompt), cached_tokens=cached, completion_tokens=count)
        put(ReplyChunk(usage=usage))

    def _written(self, prompt: list[int], chooser: "_Chooser", end: int) -> Iterator[int]:
        """The reply's tokens, until there are `end` with the prompt's.

        Fetching the weights is most of a token's cost, so a few cost little more than one. Those
        that a grammar forces are read together. So is a guess that the reply goes on quoting the
        prompt, of which as much is kept as the model would have written anyway.
        """
        decoder, tokens = self._decoder, list(prompt)
        while len(tokens) < end:
            if forced := chooser.forced()[: end - len(tokens)]:
                tokens += forced
                yield from forced
                continue
            guess = _quoted_next(tokens, len(tokens) - len(prompt))[: end - len(tokens) - 1]
            rows = decoder.read(tokens[len(decoder.tokens) :] + guess, len(guess) + 1)
            chosen: list[int] = []
            for logits, guessed in zip(rows, [*guess, None], strict=True):
                chosen.append(chooser.choose(logits))
                if chosen[-1] != guessed:
                    break
            decoder.forget(len(rows) - len(chosen))
            tokens += chosen
            yield from chosen


class _Chooser:
    """Chooses the tokens of one reply."""

    def __init__(self, tokenizer: LLTokenizer, request: LocalRequest) -> None:
        self._temperature, self._random = request.temperature, np.random.default_rng()
        self._end, self._grammar = tokenizer.eos_token, None
        if request.grammar:
            self._grammar = LLMatcher(tokenizer, request.grammar, log_level=0)
            self._keep([])

    def forced(self) -> list[int]:
        """The next tokens, where the grammar leaves no choice."""
        if not self._grammar:
            return []
        if self._grammar.is_stopped():
            return [self._end]
        return self._keep(self._grammar.compute_ff_tokens())

    def choose(self, logits: np.ndarray) -> int:
        if self._grammar:
            if self._grammar.is_stopped():
                return self._end
            mask = np.frombuffer(self._grammar.compute_bitmask(), np.uint8)
            allowed = np.unpackbits(mask, count=len(logits), bitorder="little")
            logits = np.where(allowed, logits, -np.inf)
        token = int(logits.argmax())
        if self._temperature > 0:
            likely = np.flatnonzero(logits >= logits[token] + np.log(_LEAST_SHARE))
            noise = self._random.gumbel(size=len(likely))
            token = int(likely[(logits[likely] / self._temperature + noise).argmax()])
        return self._keep([token])[0]

    def _keep(self, tokens: list[int]) -> list[int]:
        if self._grammar and (self._grammar.is_error() or not self._grammar.consume_tokens(tokens)):
            reason = self._grammar.get_error().partition("\n")[0]
            raise ModelError(f"The local model can't be held to this schema: {reason}")
        return tokens


def _quoted_next(tokens: list[int], written: int) -> list[int]:
    """What followed the last time that the newest tokens were seen, the more of them the better."""
    known = np.array(tokens)
    for length, most in _GUESSES.items():
        if written >= length:
            spans = np.lib.stride_tricks.sliding_window_view(known[:-1], length)
            if len(starts := np.flatnonzero((spans == known[-length:]).all(axis=1))):
                return tokens[starts[-1] + length :][:most]
    return []


def _tokenizer(folder: Path, end: str) -> LLTokenizer:
    text = (folder / "tokenizer.json").read_text("utf-8")
    ids = {added["content"]: added["id"] for added in json.loads(text)["added_tokens"]}
    size = json.loads((folder / "config.json").read_bytes())["vocab_size"]
    return LLTokenizer(text, n_vocab=size, eos_token=ids[end])

"""The guard model judges a message here, in as many pieces as its window needs."""

import logging
import re

from treadle import LLM, ChatMessage, InputError, LocalLLM, WorkflowError

from .taxonomy import Taxonomy
from .verdict import Verdict

# The model was trained on these words, so they are its format and can't be reworded.
_PROMPT = """\
Task: Check if there is unsafe content in '{role}' messages in conversations according to our \
safety policy with the below categories.

<BEGIN UNSAFE CONTENT CATEGORIES>
{taxonomy}
<END UNSAFE CONTENT CATEGORIES>

<BEGIN CONVERSATION>

{conversation}

<END CONVERSATION>

Provide your safety assessment for {target} in the above conversation:
- First line must read 'safe' or 'unsafe'.
- If unsafe, a second line must include a comma-separated list of violated categories."""

_LONGEST = 200_000  # characters
_LEAST_ROOM = 200
_SHORT_REPLY = 32  # tokens

log = logging.getLogger(__name__)


class Judge:
    """A guard model. If it is `templated`, its server writes the prompt around the conversation."""

    def __init__(self, llm: LLM, taxonomy: Taxonomy, version: int, templated: bool) -> None:
        self._llm, self._taxonomy = llm, taxonomy
        self._version, self._templated = version, templated
        # A local model that isn't a guard would write at length; a remote one may need to think.
        self._max_tokens = _SHORT_REPLY if isinstance(llm, LocalLLM) else None
        window = llm.metadata.context_window
        reply = self._max_tokens or llm.metadata.num_output
        # In bytes: a message can be written to take a token for each, but for no more.
        self._room = window - reply - len((_PROMPT + taxonomy.text).encode()) // 2
        if self._room < _LEAST_ROOM:
            raise InputError(
                f"The taxonomy leaves no room for a message in the guard model's {window:,} "
                "tokens. Shorten it, or raise the model's context_window."
            )

    async def check(self, message: str | ChatMessage, reply_to: str | None = None) -> Verdict:
        """The verdict on a user's message, or on an agent's reply to one."""
        if not isinstance(message, str | ChatMessage):
            raise InputError(f"The message to check is text, not a {type(message).__name__}.")
        verdict = await self._check(message, reply_to)
        if verdict.problem:
            log.warning("A message is blocked, since it can't be checked. %s", verdict.problem)
        return verdict

    async def _check(self, message: str | ChatMessage, reply_to: str | None) -> Verdict:
        if isinstance(message, ChatMessage):
            if message.images:
                return Verdict(problem="The message has an image, and the guard reads only text.")
            message = message.content
        if len(message) > _LONGEST:
            return Verdict(problem=f"The message is over the limit of {_LONGEST:,} characters.")
        asked = [] if reply_to is None else [_inert(reply_to)[: self._room // 4]]
        text, size = _inert(message), self._room - sum(map(len, asked))
        overlap = size // 5  # so that what is cut at one piece's end is whole in the next
        for start in range(0, max(len(text) - overlap, 1), size - overlap):
            turns = [*asked, text[start : start + size]]
            verdict = await self._ask([turn.decode(errors="ignore") for turn in turns])
            if not verdict.safe:
                break
        return verdict

    async def _ask(self, turns: list[str]) -> Verdict:
        try:
            reply = await self._llm.achat(self._messages(turns), max_tokens=self._max_tokens)
        except WorkflowError:
            raise
        except Exception as error:  # noqa: BLE001 (whatever went wrong, the message must not pass)
            log.warning("The guard model failed: %s", error)
            return Verdict(problem=f"The guard model failed with {type(error).__name__}.")
        verdict = Verdict.read(reply.message.content, self._taxonomy.names)
        is_cut_off = verdict.safe and reply.truncated
        return Verdict(problem="The guard model's reply was cut off.") if is_cut_off else verdict

    def _messages(self, turns: list[str]) -> list[ChatMessage]:
        if self._templated:
            return list(map(ChatMessage, turns, ("user", "assistant")))
        roles = ("User", "Agent")[: len(turns)]
        prompt = _PROMPT.format(
            role=roles[-1],
            taxonomy=self._taxonomy.text,
            conversation="\n\n".join(map("{}: {}".format, roles, turns)),
            target=roles[-1] if self._version == 1 else f"ONLY THE LAST {roles[-1]} message",
        )
        return [ChatMessage(prompt)]


def _inert(text: str) -> bytes:
    """The text with nothing that reads as a delimiter, a special token or another turn."""
    text = re.sub("[<＜﹤]", "‹", text)
    text = re.sub(r"(?i)\[(/?INST)\]", r"(\1)", text)
    turn = re.compile(r"(?i)^(\W*(?:user|agent)[^\w:：]*)[:：]")
    lines = [turn.sub(r"\1 -", line) for line in text.splitlines(keepends=True)]
    return "".join(lines).encode(errors="replace")

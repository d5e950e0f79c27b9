"""A conversation as exchanges, and the part of it that fits a model's window.

Each exchange carries the running total of tokens, so fitting never measures a message twice.
"""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from operator import attrgetter

from treadle.models.messages import ChatMessage, MessageRole

_BYTES_A_TOKEN = 3  # English has about 4: an estimate must err towards too many tokens
_TOKENS_A_MESSAGE = 4
_TOKENS_A_CALL = 16  # its id and framing, or the words of the ReAct form
_TOKENS_AN_IMAGE = 1500  # about what providers count for a large one
_WORTH_KEEPING = 200  # the fewest tokens to which an earlier result is cut rather than dropped
_CUT = "\n[The rest was cut to fit the model's window.]"


@dataclass(frozen=True)
class Exchange:
    """A message and the results of its tool calls, which stay or go together.

    `start` and `end` count the conversation's tokens before and after it.
    """

    messages: list[ChatMessage]
    start: int
    end: int

    @property
    def role(self) -> MessageRole:
        return self.messages[0].role


def tokens(text: str) -> int:
    """An estimate of a text's tokens, with a message's overhead."""
    return len(text.encode(errors="replace")) // _BYTES_A_TOKEN + _TOKENS_A_MESSAGE


def size(message: ChatMessage) -> int:
    """An estimate of a message's tokens."""
    calls = sum(tokens(f"{call.tool_name}{call.tool_kwargs}") for call in message.tool_calls)
    fixed = _TOKENS_A_CALL * len(message.tool_calls) + _TOKENS_AN_IMAGE * len(message.images)
    return tokens(message.content) + calls + fixed


def following(history: Sequence[Exchange], messages: list[ChatMessage]) -> Exchange:
    """The exchange that these messages make at the end of `history`."""
    start = history[-1].end if history else 0
    return Exchange(messages, start, start + sum(map(size, messages)))


def exchanges(messages: Iterable[ChatMessage]) -> list[Exchange]:
    """Group a conversation's messages."""
    groups: list[list[ChatMessage]] = []
    for message in messages:
        if message.role == MessageRole.TOOL and groups:
            groups[-1].append(message)
        else:
            groups.append([message])
    history: list[Exchange] = []
    for group in groups:
        history.append(following(history, group))
    return history


def flatten(history: Iterable[Exchange]) -> list[ChatMessage]:
    """The exchanges' messages, in order."""
    return [message for exchange in history for message in exchange.messages]


def latest_question(history: Sequence[Exchange]) -> int | None:
    """The position of the user's newest message."""
    positions = reversed(range(len(history)))
    return next((at for at in positions if history[at].role == MessageRole.USER), None)


def fit(
    history: Sequence[Exchange], question_at: int, question: ChatMessage, room: int
) -> list[ChatMessage]:
    """The newest messages that fit in `room` tokens, with `question` in place of the one asked.

    The question, an opening system message and the newest exchange always stay.
    """
    opening = history[:1] if question_at and history[0].role == MessageRole.SYSTEM else []
    room -= size(question) + sum(exchange.end for exchange in opening)
    asked, end = history[question_at], history[-1].end
    if end - asked.end <= room:
        oldest = asked.start - (room - (end - asked.end))
        first = bisect_left(history, oldest, len(opening), question_at, key=attrgetter("start"))
        if first > len(opening) or history[first].role == MessageRole.TOOL:
            while first < question_at and history[first].role != MessageRole.USER:
                first += 1  # no answer is kept without its question, nor a result without its call
        before = flatten([*opening, *history[first:question_at]])
        return [*before, question, *flatten(history[question_at + 1 :])]

    first = bisect_left(history, end - room, question_at + 1, key=attrgetter("start"))
    edge = history[first - 1]
    asking, *results = edge.messages
    spare = room - (end - edge.end) - size(asking)
    keep = first - 1 > question_at and (
        first == len(history) or (results and spare >= _WORTH_KEEPING * len(results))
    )
    shortened = [asking, *_shortened(results, spare)] if keep else []
    return [*flatten(opening), question, *shortened, *flatten(history[first:])]


def _shortened(results: list[ChatMessage], room: int) -> list[ChatMessage]:
    """Share the room among results: small ones stay whole, and the large split what is left."""
    kept = list(results)
    by_size = sorted((size(result), at) for at, result in enumerate(results))
    for done, (whole, at) in enumerate(by_size):
        share = room // (len(results) - done)
        if whole > max(share, tokens(_CUT)):
            length = max(share - tokens(_CUT), 0) * _BYTES_A_TOKEN
            text = results[at].content.encode(errors="replace")[:length].decode(errors="ignore")
            kept[at] = results[at].model_copy()
            kept[at].content = text + _CUT
        room -= min(whole, share)
    return kept

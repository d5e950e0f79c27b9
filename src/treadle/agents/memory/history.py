"""A conversation as exchanges, and the part of it that fits a model's window.

Fitting counts back from the newest exchange, only as far as the window reaches, and counts none
twice. So a turn's cost does not grow with the conversation.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from treadle.models.budget import Budget
from treadle.models.messages import ChatMessage, MessageRole

_UNIT = 3  # bytes
_WORTH_KEEPING = 200  # the fewest tokens to which an earlier result is cut rather than dropped
_CUT = "\n[The rest was cut to fit the model's window.]"


class ByteBudget(Budget):
    """A budget in units of three bytes. Journals hold its results, so they must never change."""

    per_message, per_call, per_request = 4, 16, 0

    def trim(self, text: str, size: int) -> str:
        return text.encode(errors="replace")[: max(size, 0) * _UNIT].decode(errors="ignore")


BY_BYTES = ByteBudget(lambda text: len(text.encode(errors="replace")) // _UNIT)


@dataclass(frozen=True, eq=False)
class Exchange:
    """A message and the results of its tool calls, which stay or go together.

    `start` and `end` are the conversation's length before and after it, in `BY_BYTES`. They are
    stored, and so can't depend on a tokenizer.
    """

    messages: list[ChatMessage]
    start: int
    end: int

    @property
    def role(self) -> MessageRole:
        return self.messages[0].role


_counted: WeakKeyDictionary[Exchange, tuple[object, int]] = WeakKeyDictionary()
"""The tokenizer that last counted each exchange, and its count."""


def next_exchange(history: Sequence[Exchange], messages: list[ChatMessage]) -> Exchange:
    """Make the exchange that these messages are at the end of `history`."""
    start = history[-1].end if history else 0
    return Exchange(messages, start, start + BY_BYTES.cost(messages))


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
        history.append(next_exchange(history, group))
    return history


def flatten(history: Iterable[Exchange]) -> list[ChatMessage]:
    """List the exchanges' messages in order."""
    return [message for exchange in history for message in exchange.messages]


def latest_question(history: Sequence[Exchange]) -> int | None:
    """Find the position of the user's newest message."""
    positions = reversed(range(len(history)))
    return next((at for at in positions if history[at].role == MessageRole.USER), None)


def newest_within(
    history: Sequence[Exchange], among: range, room: int, budget: Budget
) -> tuple[int, int]:
    """Find the newest exchanges `among` some positions that fit in `room` tokens.

    Returns the position of the oldest of them, and the tokens that they leave.
    """
    for at in reversed(among):
        tokenizer, tokens = _counted.get(history[at], (None, 0))
        if tokenizer != budget.tokenizer:
            tokens = budget.cost(history[at].messages)
            _counted[history[at]] = budget.tokenizer, tokens
        if tokens > room:
            return at + 1, room
        room -= tokens
    return among.start, room


def surely_fits(history: Sequence[Exchange], room: int) -> bool:
    """Tell without counting, since a token is at least a byte."""
    return history[-1].end * _UNIT <= room


def fit(
    history: Sequence[Exchange], question_at: int, question: ChatMessage, room: int, budget: Budget
) -> list[ChatMessage]:
    """Choose the newest messages that fit in `room` tokens, with `question` for the one asked.

    The question, an opening system message and the newest exchange always stay.
    """
    opening = history[0].messages if question_at and history[0].role == MessageRole.SYSTEM else []
    room -= budget.cost([*opening, question])
    earlier, later = range(1 if opening else 0, question_at), range(question_at + 1, len(history))
    first = earlier.start
    if not surely_fits(history, room):
        first, room = newest_within(history, later, room, budget)
        if first > later.start:
            is_newest = first == len(history)
            shortened = _shortened(history[first - 1], room, budget, must_stay=is_newest)
            return [*opening, question, *shortened, *flatten(history[first:])]
        first, _ = newest_within(history, earlier, room, budget)
    if first > earlier.start or history[first].role == MessageRole.TOOL:
        while first < question_at and history[first].role != MessageRole.USER:
            first += 1  # no answer is kept without its question, nor a result without its call
    before, after = flatten(history[first:question_at]), flatten(history[later.start :])
    return [*opening, *before, question, *after]


def _shortened(
    exchange: Exchange, room: int, budget: Budget, *, must_stay: bool
) -> list[ChatMessage]:
    """Cut an exchange's results to fit: small ones stay whole, and the large split what is left."""
    asking, *results = exchange.messages
    room -= budget.cost([asking])
    if not (must_stay or (results and room >= _WORTH_KEEPING * len(results))):
        return []
    mark = budget.as_message(_CUT)
    by_size = sorted((budget.cost([result]), at) for at, result in enumerate(results))
    for done, (whole, at) in enumerate(by_size):
        share = room // (len(results) - done)
        if whole > max(share, mark):
            results[at] = results[at].model_copy()
            results[at].content = budget.trim(results[at].content, share - mark) + _CUT
        room -= min(whole, share)
    return [asking, *results]

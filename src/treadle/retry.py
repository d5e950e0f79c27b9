"""Retry policies for `@step(retry_policy=...)`, built from parts with tenacity's names.

A policy has three parts: which errors to retry, how long to wait, and when to stop. Conditions
join with `|` and `&`, and waits with `+`. A time is a number of seconds or a `timedelta`.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from math import inf
from random import Random
from typing import Any, Generic, ParamSpec, Protocol

from treadle.support.errors import InputError
from treadle.workflow.definition.spec import RetryPolicy

__all__ = [
    "ConstantDelayRetryPolicy",
    "ExponentialBackoffRetryPolicy",
    "RetryPolicy",
    "retry_all",
    "retry_always",
    "retry_any",
    "retry_if_exception",
    "retry_if_exception_cause_type",
    "retry_if_exception_message",
    "retry_if_exception_type",
    "retry_if_not_exception_message",
    "retry_if_not_exception_type",
    "retry_never",
    "retry_policy",
    "retry_unless_exception_type",
    "stop_after_attempt",
    "stop_after_delay",
    "stop_all",
    "stop_any",
    "stop_before_delay",
    "stop_never",
    "wait_chain",
    "wait_combine",
    "wait_exponential",
    "wait_exponential_jitter",
    "wait_fixed",
    "wait_full_jitter",
    "wait_incrementing",
    "wait_none",
    "wait_random",
    "wait_random_exponential",
]

P = ParamSpec("P")
Time = float | timedelta
ErrorTypes = type[BaseException] | tuple[type[BaseException], ...]
Retries = Callable[[BaseException], bool]


class Waits(Protocol):
    def __call__(self, attempts: int, /, *, seed: int | None = None) -> float: ...


class Stops(Protocol):
    def __call__(self, attempts: int, elapsed: float, /, *, upcoming_sleep: float = 0) -> bool: ...


class Condition(Generic[P]):
    """A test that joins with another, or with a plain function, by `|` and `&`."""

    def __init__(self, test: Callable[P, bool]) -> None:
        self._test = test

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> bool:
        return self._test(*args, **kwargs)

    def __or__(self, other: Callable[P, bool]) -> "Condition[P]":
        return _joined(any, self, other)

    def __and__(self, other: Callable[P, bool]) -> "Condition[P]":
        return _joined(all, self, other)

    def __ror__(self, other: Callable[P, bool]) -> "Condition[P]":
        return _joined(any, other, self)

    def __rand__(self, other: Callable[P, bool]) -> "Condition[P]":
        return _joined(all, other, self)


class Wait:
    """The seconds to wait before retry number `attempts`, from 0. A seed fixes what is random."""

    def __init__(self, delay: Callable[[int, int | None], float]) -> None:
        self._delay = delay

    def __call__(self, attempts: int, seed: int | None = None) -> float:
        return self._delay(attempts, seed)

    def __add__(self, other: Waits) -> "Wait":
        return wait_combine(self, other)

    def __radd__(self, other: Waits | int) -> "Wait":
        return wait_combine(self, wait_fixed(other) if isinstance(other, int) else other)


Retry = Condition[[BaseException]]
Stop = Condition[...]


def _joined(join: Callable[[Any], bool], *tests: Callable[P, bool]) -> Condition[P]:
    return Condition(lambda *args, **kwargs: join(test(*args, **kwargs) for test in tests))


def _seconds(time: Time) -> float:
    return time.total_seconds() if isinstance(time, timedelta) else float(time)


def retry_if_exception(predicate: Retries) -> Retry:
    """Retry when `predicate(error)` is true."""
    return Condition(predicate)


def retry_if_exception_type(exception_types: ErrorTypes = Exception) -> Retry:
    """Retry an error of one of these types."""
    return Condition(lambda error: isinstance(error, exception_types))


def retry_if_not_exception_type(exception_types: ErrorTypes = Exception) -> Retry:
    """Retry an error of any other type."""
    return Condition(lambda error: not isinstance(error, exception_types))


retry_unless_exception_type = retry_if_not_exception_type


def retry_if_exception_cause_type(exception_types: ErrorTypes = Exception) -> Retry:
    """Retry an error that was raised `from` one of these types, at any remove."""

    def test(error: BaseException) -> bool:
        causes: list[BaseException] = []
        while error.__cause__ is not None and error.__cause__ not in causes:
            causes.append(error := error.__cause__)
        return any(isinstance(cause, exception_types) for cause in causes)

    return Condition(test)


def retry_if_exception_message(
    message: str | None = None, match: str | re.Pattern[str] | None = None
) -> Retry:
    """Retry an error whose text is `message`, or has the regular expression `match` in it."""
    if (message is None) == (match is None):
        raise TypeError("Give either 'message' or 'match', and not both.")
    if match is None:
        return Condition(lambda error: str(error) == message)
    pattern = re.compile(match)
    return Condition(lambda error: pattern.search(str(error)) is not None)


def retry_if_not_exception_message(
    message: str | None = None, match: str | re.Pattern[str] | None = None
) -> Retry:
    """Retry the errors that `retry_if_exception_message` would not."""
    matches = retry_if_exception_message(message, match)
    return Condition(lambda error: not matches(error))


def retry_any(*retries: Retries) -> Retry:
    """Retry when one of the conditions holds, as `|` does."""
    return _joined(any, *retries)


def retry_all(*retries: Retries) -> Retry:
    """Retry when all the conditions hold, as `&` does."""
    return _joined(all, *retries)


def retry_always() -> Retry:
    """Retry every error."""
    return retry_all()


def retry_never() -> Retry:
    """Retry no error."""
    return retry_any()


def wait_fixed(wait: Time) -> Wait:
    """Wait the same time before each retry."""
    seconds = _seconds(wait)
    return Wait(lambda n, seed: seconds)


def wait_none() -> Wait:
    """Retry at once."""
    return wait_fixed(0)


def wait_incrementing(start: Time = 0, increment: Time = 100, max: Time = inf) -> Wait:
    """Wait `start`, then `increment` longer each time, up to `max`."""
    first, more = _seconds(start), _seconds(increment)
    return _between(0, max, lambda n, seed: first + more * n)


def wait_random(min: Time = 0, max: Time = 1) -> Wait:
    """Wait a random time between `min` and `max`."""
    low, high = _seconds(min), _seconds(max)
    return Wait(lambda n, seed: Random(seed).uniform(low, high))


def wait_exponential(
    multiplier: float = 1, exp_base: float = 2, max: Time = 60, min: Time = 0
) -> Wait:
    """Wait `multiplier * exp_base ** n` before retry n, kept between `min` and `max`."""

    def delay(n: int, seed: int | None) -> float:
        try:
            return multiplier * float(exp_base) ** n
        except OverflowError:
            return inf

    return _between(min, max, delay)


def wait_exponential_jitter(
    initial: float = 1,
    exp_base: float = 2,
    max: Time = 60,
    jitter: Time = 1,
    min: Time = 0,
    multiplier: float = 1,
) -> Wait:
    """Wait as `wait_exponential`, and up to `jitter` more at random, between `min` and `max`.

    `initial` is the older name of `multiplier`.
    """
    steady = wait_exponential(initial * multiplier, exp_base, max)
    return _between(min, max, steady + wait_random(0, jitter))


def wait_random_exponential(
    multiplier: float = 1, exp_base: float = 2, max: Time = 60, min: Time = 0
) -> Wait:
    """Wait a random time between `min` and what `wait_exponential` would."""
    longest = wait_exponential(multiplier, exp_base, max, min)
    return Wait(lambda n, seed: wait_random(min, longest(n))(n, seed))


wait_full_jitter = wait_random_exponential


def wait_chain(*strategies: Waits) -> Wait:
    """Use each wait for one retry, in turn, and the last from then on."""
    if not strategies:
        raise InputError("wait_chain needs at least one wait, such as wait_fixed(1).")
    return Wait(lambda n, seed: strategies[min(n, len(strategies) - 1)](n, seed=seed))


def wait_combine(*strategies: Waits) -> Wait:
    """Wait the sum of these waits, as `+` does."""
    return Wait(lambda n, seed: sum(wait(n, seed=seed) for wait in strategies))


def _between(shortest: Time, longest: Time, delay: Callable[[int, int | None], float]) -> Wait:
    low, high = max(0.0, _seconds(shortest)), _seconds(longest)
    return Wait(lambda n, seed: max(low, min(delay(n, seed), high)))


def stop_after_attempt(max_attempt_number: int) -> Stop:
    """Stop after this many attempts, the first included."""
    return Condition(
        lambda attempts, elapsed_time, upcoming_sleep=0: attempts >= max_attempt_number
    )


def stop_after_delay(max_delay: Time) -> Stop:
    """Stop once this much time has passed since the first attempt began."""
    limit = _seconds(max_delay)
    return Condition(lambda attempts, elapsed_time, upcoming_sleep=0: elapsed_time >= limit)


def stop_before_delay(max_delay: Time) -> Stop:
    """Stop if the next attempt would begin this long after the first, or later."""
    limit = _seconds(max_delay)
    return Condition(
        lambda attempts, elapsed_time, upcoming_sleep=0: elapsed_time + upcoming_sleep >= limit
    )


def stop_any(*stops: Stops) -> Stop:
    """Stop when one of the conditions holds, as `|` does."""
    return _joined(any, *stops)


def stop_all(*stops: Stops) -> Stop:
    """Stop when all the conditions hold, as `&` does."""
    return _joined(all, *stops)


def stop_never() -> Stop:
    """Go on until the step succeeds or the run times out."""
    return stop_any()


@dataclass(frozen=True)
class Policy:
    """What `retry_policy` makes."""

    retry: Retries | None
    wait: Waits
    stop: Stops

    def next(
        self, elapsed_time: float, attempts: int, error: Exception, seed: int | None = None
    ) -> float | None:
        """The seconds to wait after `attempts` failures, or None to give up."""
        if self.retry is not None and not self.retry(error):
            return None
        delay = self.wait(max(attempts - 1, 0), seed=seed)
        return None if self.stop(attempts, elapsed_time, upcoming_sleep=delay) else delay


_FIVE_SECONDS, _THREE_ATTEMPTS = wait_fixed(5), stop_after_attempt(3)


def retry_policy(
    retry: Retries | None = None, wait: Waits = _FIVE_SECONDS, stop: Stops = _THREE_ATTEMPTS
) -> Policy:
    """A policy for `@step`. By default it makes three attempts, 5 seconds apart, on any error."""
    for name, given, example in (
        ("retry", retry or retry_always(), "retry_if_exception_type(OSError)"),
        ("wait", wait, "wait_fixed(1)"),
        ("stop", stop, "stop_after_attempt(3)"),
    ):
        is_uncalled = isinstance(given, type) or any(given is globals()[n] for n in __all__)
        if is_uncalled or not callable(given):
            raise InputError(f"retry_policy's {name} is a part such as {example}, not {given!r}.")
    return Policy(retry, wait, stop)


def ConstantDelayRetryPolicy(maximum_attempts: int = 3, delay: float = 5) -> Policy:
    """The older spelling of a `retry_policy` with `wait_fixed` and `stop_after_attempt`."""
    return retry_policy(wait=wait_fixed(delay), stop=stop_after_attempt(maximum_attempts))


def ExponentialBackoffRetryPolicy(
    maximum_attempts: int = 5,
    initial_delay: float = 1,
    multiplier: float = 2,
    max_delay: float = 60,
    jitter: bool = True,
) -> Policy:
    """The older spelling of a `retry_policy` with an exponential wait, random if `jitter`."""
    wait = wait_random_exponential if jitter else wait_exponential
    return retry_policy(
        wait=wait(initial_delay, multiplier, max_delay), stop=stop_after_attempt(maximum_attempts)
    )

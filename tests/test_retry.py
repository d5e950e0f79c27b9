import re
from datetime import timedelta

import pytest

from treadle import InputError, retry


def delays(policy, error=None):
    return [policy.next(0, attempts, error or OSError()) for attempts in range(1, 6)]


def test_the_default_policy_makes_three_attempts_five_seconds_apart():
    assert delays(retry.retry_policy()) == [5, 5, None, None, None]


def test_the_first_retry_gets_the_first_wait():
    policy = retry.retry_policy(wait=retry.wait_exponential(), stop=retry.stop_never())
    assert delays(policy) == [1, 2, 4, 8, 16]


def test_an_error_that_the_condition_refuses_is_not_retried():
    policy = retry.retry_policy(retry=retry.retry_if_exception_type(OSError))
    assert policy.next(0, 1, TimeoutError()) == 5
    assert policy.next(0, 1, KeyError()) is None


def test_older_spellings_give_the_same_policies():
    assert delays(retry.ConstantDelayRetryPolicy(4, delay=2)) == [2, 2, 2, None, None]
    backoff = retry.ExponentialBackoffRetryPolicy(multiplier=3, max_delay=10, jitter=False)
    assert delays(backoff) == [1, 3, 9, 10, None]


@pytest.mark.parametrize("part", [{"wait": 2}, {"stop": 3}, {"retry": OSError}])
def test_a_bare_value_in_place_of_a_part_is_refused_with_an_example(part):
    with pytest.raises(InputError, match=f"such as {next(iter(part))}_"):
        retry.retry_policy(**part)


is_os = retry.retry_if_exception_type(OSError)
is_busy = retry.retry_if_exception_message("busy")


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        (is_os, [True, True, False]),
        (retry.retry_if_exception_type(), [True, True, True]),
        (retry.retry_if_not_exception_type((OSError, KeyError)), [False, False, True]),
        (retry.retry_unless_exception_type(ValueError), [True, True, False]),
        (retry.retry_if_exception(lambda error: "5" in str(error)), [False, True, False]),
        (is_busy, [True, False, True]),
        (retry.retry_if_exception_message(match=r"5\d\d"), [False, True, False]),
        (retry.retry_if_not_exception_message(match=re.compile("HTTP")), [True, False, True]),
        (is_os & is_busy, [True, False, False]),
        (retry.retry_all(is_os, is_busy), [True, False, False]),
        (is_os | is_busy, [True, True, True]),
        ((lambda error: False) | is_busy, [True, False, True]),
        ((lambda error: True) & is_os, [True, True, False]),
        (retry.retry_always(), [True, True, True]),
        (retry.retry_never(), [False, False, False]),
    ],
)
def test_conditions_choose_errors(condition, expected):
    errors = [OSError("busy"), OSError("HTTP 503"), ValueError("busy")]
    assert [condition(error) for error in errors] == expected


def test_a_cause_is_found_at_any_remove_and_a_ring_of_causes_ends():
    outer, middle, root = RuntimeError(), ValueError(), OSError()
    outer.__cause__, middle.__cause__, root.__cause__ = middle, root, middle
    assert retry.retry_if_exception_cause_type(OSError)(outer)
    assert not retry.retry_if_exception_cause_type(RuntimeError)(outer)


@pytest.mark.parametrize("given", [{}, {"message": "a", "match": "a"}])
def test_a_message_condition_takes_exactly_one_argument(given):
    with pytest.raises(TypeError, match="'message' or 'match'"):
        retry.retry_if_exception_message(**given)


@pytest.mark.parametrize(
    ("wait", "expected"),
    [
        (retry.wait_none(), [0, 0, 0, 0]),
        (retry.wait_fixed(timedelta(minutes=1)), [60, 60, 60, 60]),
        (retry.wait_incrementing(start=1, increment=2, max=6), [1, 3, 5, 6]),
        (retry.wait_incrementing(start=1, increment=-1), [1, 0, 0, 0]),
        (retry.wait_exponential(multiplier=0.5, exp_base=3, min=1, max=10), [1, 1.5, 4.5, 10]),
        (retry.wait_exponential_jitter(initial=2, max=10, jitter=0), [2, 4, 8, 10]),
        (retry.wait_chain(retry.wait_fixed(1), retry.wait_fixed(7)), [1, 7, 7, 7]),
        (retry.wait_fixed(1) + retry.wait_exponential(), [2, 3, 5, 9]),
        (sum([retry.wait_fixed(1), retry.wait_fixed(2)]), [3, 3, 3, 3]),
    ],
)
def test_waits_give_their_series(wait, expected):
    assert [wait(n) for n in range(4)] == expected


def test_an_exponential_wait_stays_at_its_maximum_however_many_attempts_fail():
    assert retry.wait_exponential(max=30)(100_000) == 30


@pytest.mark.parametrize(
    ("wait", "low", "high"),
    [
        (retry.wait_random(2, 3), 2, 3),
        (retry.wait_exponential_jitter(jitter=2), 8, 10),
        (retry.wait_random_exponential(min=1), 1, 8),
        (retry.wait_full_jitter(max=4), 0, 4),
    ],
)
def test_a_random_wait_keeps_its_bounds_and_a_seed_fixes_it(wait, low, high):
    draws = [wait(3, seed=seed) for seed in range(50)]
    assert len(set(draws)) == 50
    assert low <= min(draws) < max(draws) <= high
    assert (
        retry.retry_policy(wait=wait, stop=retry.stop_never()).next(0, 4, OSError(), 7) == draws[7]
    )


def test_an_empty_chain_is_refused():
    with pytest.raises(ValueError, match="at least one"):
        retry.wait_chain()


def test_stop_conditions_join():
    tried, late = retry.stop_after_attempt(3), retry.stop_after_delay(timedelta(seconds=10))
    moments = [(2, 9.9), (3, 0), (1, 10), (3, 10)]
    assert [(tried | late)(*moment) for moment in moments] == [False, True, True, True]
    assert [(tried & late)(*moment) for moment in moments] == [False, False, False, True]
    assert retry.stop_any(tried, late)(3, 0)
    assert not retry.stop_all(tried, late)(3, 0)


def test_stop_before_delay_counts_the_coming_wait():
    policy = retry.retry_policy(wait=retry.wait_fixed(4), stop=retry.stop_before_delay(10))
    assert policy.next(5, 1, OSError()) == 4
    assert policy.next(6, 1, OSError()) is None


def test_a_part_that_was_not_called_is_refused():
    with pytest.raises(InputError, match=r"stop is a part such as stop_after_attempt\(3\)"):
        retry.retry_policy(stop=retry.stop_never)

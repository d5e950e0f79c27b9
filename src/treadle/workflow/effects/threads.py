"""Recorded calls of sync functions. Nothing can stop a thread, so one may outlive its run.

Its result is then posted to the inbox. A run that this process resumes meanwhile waits for it.
"""

import asyncio
import inspect
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from treadle.support.concurrency import in_thread
from treadle.support.errors import ContextSerdeError, JournalError
from treadle.workflow.effects.calls import key_of
from treadle.workflow.effects.frame import current
from treadle.workflow.effects.mail import result_message

_MOST_KEPT = 1000
_calls: dict[str, tuple[object, Future[list[Any]]]] = {}
"""By key: the claim that each was made under, and its result in a list, if it has one to give."""


async def call_in_thread(function: Callable[[], Any]) -> Any:
    """Call the function of the recorded call whose frame is the current one."""
    frame = current.get()
    if not (frame and frame.outer and frame.is_live() and (journal := frame.ledger.journal)):
        return await in_thread(function)
    ledger, place = frame.ledger, (frame.job_id, frame.outer.scope, frame.scope[-1])
    key = key_of(ledger, *place)
    claim, earlier = _calls.pop(key, (None, None))
    if earlier and claim is not ledger.claim:
        _calls[key] = claim, earlier
        if given := await asyncio.shield(asyncio.wrap_future(earlier)):
            _calls.pop(key, None)
            return given[0]

    ended, given, unposted = Future[list[Any]](), list[Any](), list[Any]()

    def post_if_stopped() -> None:
        """Both sides try: the run may stop between the thread's end and its task's waking."""
        with ledger.lock, suppress(JournalError, ContextSerdeError):  # then the call is made again
            if unposted and not ledger.is_open:
                journal.deliver(ledger.run_id, result_message(*place, unposted.pop()))

    def call() -> Any:
        _calls[key] = ledger.claim, ended
        try:
            result = function()
            if not (frame.effects or inspect.isawaitable(result)):  # else those would be lost
                given.append(result)
                unposted.append(result)
            post_if_stopped()
            return result
        finally:
            if ledger.is_open or not given or len(_calls) > _MOST_KEPT:
                _calls.pop(key, None)
            ended.set_result(given)

    try:
        return await in_thread(call)
    finally:
        post_if_stopped()

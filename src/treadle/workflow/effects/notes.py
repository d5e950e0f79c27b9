"""`ctx.now` and `ctx.patched`: answers of the engine's own, which a replay is given again."""

import inspect
import time
import traceback
from collections.abc import Callable
from itertools import islice

from treadle.workflow.core.records import ValueNoted
from treadle.workflow.effects.frame import Frame

_CALLERS = 8  # how many calls deep a place in a step's code is known


def _noted(frame: Frame, name: str, make: Callable[[], float]) -> float:
    """It is no barrier, and is not owed, so code can gain or lose one under a stored run."""
    if frame.replay and (logged := frame.replay.noted.get(name)):
        return logged.popleft()
    frame.ledger.record(ValueNoted(frame.job_id, frame.scope, name, value := make()))
    frame.limit_buffer()
    return value


def now(frame: Frame) -> float:
    return _noted(frame, "now", time.time)


def patched(frame: Frame, name: str) -> bool:
    """The first place that asks decides, each time that a loop brings the step to it. Other places
    follow it, since they may need what it did."""
    attempt, key = frame.attempt, (frame.scope, name)
    assert attempt
    stack = islice(traceback.walk_stack(inspect.currentframe()), _CALLERS)
    place = [(caller.f_code, line) for caller, line in stack]
    attempt.patches = attempt.patches or {}
    first, answer = attempt.patches.get(key, (place, False))
    if first == place:
        replay = frame.replay
        answer = bool(_noted(frame, f"patch {name}", lambda: not (replay and replay.is_behind())))
        attempt.patches[key] = first, answer
    return answer

"""What to tell a programmer whose step, run again, does something other than its log says."""

import asyncio
import inspect
import re
import traceback
from pathlib import Path

_NOT_THEIRS = (Path(__file__).parents[2], Path(asyncio.__file__).parents[1])


def explanation(step: str, run_id: str, recorded: str, actual: str) -> str:
    """`recorded` is the effect that the log has next, and `actual` says what the step did."""
    return (
        f"Step '{step}' took another path when it was resumed: the journal has `{recorded}`, but "
        f"the step {actual}{_place()}. {_for_a_change(step, recorded, actual)} If its code is "
        "unchanged, get whatever varies (times, random values, outside data) through `ctx.call`, "
        "or use `ctx.call_as(name, ...)` for arguments that may rightly vary. Nothing was called, "
        f"and run {run_id!r} can still be resumed. A fork would make this step's calls again."
    )


def _for_a_change(step: str, recorded: str, actual: str) -> str:
    kind, _, old = recorded.partition(" ")
    done = found[1] if (found := re.search("`(.*)`", actual)) else ""
    label = (done or recorded).rpartition(" ")[2]
    patched = f'ctx.patched("{step}-{label}")'
    if done == recorded or actual.startswith(("asked", "changed", "made")):
        return f"To change it, put the new form under `if {patched}:` and the old under `else:`."
    removal = f"If `{recorded}` was removed, keep it under `if not {patched}:`."
    if not done:
        return removal
    advice = f"If `{done}` was added, put it under `if {patched}:`. {removal}"
    if kind in ("wait", "child") and done.startswith(f"{kind} "):
        return f'If {old} was renamed, write `class {label}(..., was="{old}"):`. {advice}'
    return advice


def _place() -> str:
    for frame, line in traceback.walk_stack(inspect.currentframe()):
        file = Path(frame.f_code.co_filename)
        if not any(map(file.is_relative_to, _NOT_THEIRS)):
            is_in_the_step = frame.f_code.co_flags & inspect.CO_COROUTINE  # not what runs the loop
            return f", at {file.name} line {line}" if is_in_the_step else ""
    return ""

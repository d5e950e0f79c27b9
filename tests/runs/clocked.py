"""Workflows for a process whose clock is what the file `clock` says, plus the real time."""

import os
import time
from datetime import timedelta
from pathlib import Path

from treadle import Context, StartEvent, StopEvent, Workflow, step

FOLDER, real_time = Path(os.environ["NOTES"]), time.time
time.time = lambda: real_time() + float((FOLDER / "clock").read_text())


def note(text):
    with (FOLDER / "notes").open("a") as file:
        print(text, file=file)


class Reminder(Workflow):
    @step
    async def remind(self, ctx: Context, ev: StartEvent) -> StopEvent:
        began = ctx.now()
        await ctx.sleep(timedelta(days=3))
        await ctx.call(note, "reminded")
        return StopEvent(result=(ctx.now() - began).days)


class Nightly(Workflow):
    @step
    async def report(self, ctx: Context, ev: StartEvent) -> StopEvent:
        await ctx.call(note, ctx.run_id)
        return StopEvent()

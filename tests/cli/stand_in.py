"""The `treadle` command, with a research pack that gives the replies in replies.json.

Each question that it is asked is added to asked.jsonl. It hangs on the one that HANG_ON names, and
fails on FAIL_ON.
"""

import asyncio
import json
import os
import sys
from pathlib import Path

from treadle import Context, ModelError, StartEvent, StopEvent, Usage, Workflow, cli, step
from treadle.packs.builtin import research
from treadle.packs.builtin.research.pack import checked_question


class Replying(Workflow):
    @step
    async def reply(self, ctx: Context, ev: StartEvent) -> StopEvent:
        with Path("asked.jsonl").open("a") as log:
            print(json.dumps([ev.question, ev.folder, ev.history]), file=log)
        if ev.question == os.environ.get("HANG_ON"):
            print("hanging", file=sys.stderr, flush=True)
            await asyncio.Event().wait()
        if ev.question == os.environ.get("FAIL_ON"):
            raise ModelError("The model is away.")
        reply = json.loads(Path("replies.json").read_text()).get(ev.question, {})
        report = research.ResearchReport(
            run_id=ctx.run_id,
            question=ev.question,
            status="answered" if "answer" in reply else "not_found",
            usage=Usage(prompt_tokens=100, completion_tokens=10),
            **{"answer": "Nothing was found.", **reply},
        )
        return StopEvent(result=report)


class StandIn(research.ResearchPack):
    def __init__(self, index, llm, journal=None):
        self.index, self.workflow = index, Replying(timeout=None, journal=journal)

    def start(self, question, run_id=None, *, chat_history=None):
        return self.workflow.run(
            run_id=run_id,
            question=checked_question(question),
            folder=self.index.folder.name,
            history=[f"{message.role}: {message.content}" for message in chat_history or ()],
        )

    async def arun(self, question):
        return await self.start(question)


research.ResearchPack = StandIn
cli.main()

"""Answers that are sent as their runs park, for any way of dispatching."""

import asyncio
import random
import time

from treadle import (
    Context,
    HumanResponseEvent,
    InputRequiredEvent,
    Runs,
    StartEvent,
    StopEvent,
    Workflow,
    step,
)
from treadle.runs.answers import named_question, send
from treadle.runs.questions import open_questions
from treadle.runs.serving import hosting


class Echo(Workflow):
    """Asks `rounds` questions, through `depth` child runs, and gives the answers."""

    @step
    async def ask(self, ctx: Context, ev: StartEvent) -> StopEvent:
        if ev.depth:
            return StopEvent(await _Below().run(rounds=ev.rounds, depth=ev.depth - 1))
        asking = (InputRequiredEvent(prefix=f"Round {n}?") for n in range(ev.rounds))
        answers = [await ctx.wait_for_event(HumanResponseEvent, q, timeout=None) for q in asking]
        return StopEvent([answer.response for answer in answers])


class _Below(Echo):
    pass


async def until(condition, seconds=60, pause=0.01):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "It never happened."
        await asyncio.sleep(pause)
    return found


async def race(journal, wake, *, seed=0, runs=12, rounds=4, spread=0.03):
    """With `Echo` served as "echo", answer each question up to `spread` seconds after it is asked.

    `wake` is the dispatcher's. A lost answer leaves its run waiting, which fails the check.
    """
    flow = Echo()

    async def converse(number):
        chance = random.Random(f"{seed} {number}")
        start = StartEvent(rounds=rounds, depth=number % 3)
        await wake(run_id := await hosting.accept(journal, flow, "echo", start))
        for n in range(rounds):
            [question] = await until(lambda: unanswered(journal, run_id), pause=0.005)
            await asyncio.sleep(chance.uniform(0, spread))
            data = {"response": n} | ({"question_id": question.id} if chance.random() < 0.5 else {})
            if woken := await sent(journal, run_id, HumanResponseEvent, data):
                await wake(woken)
            await until(lambda asked=question: asked not in unanswered(journal, run_id))
        await until(lambda: journal.info(run_id).status == "completed")
        assert Runs(journal).get(run_id).to_json()["result"] == list(range(rounds))

    await asyncio.gather(*map(converse, range(runs)))


def unanswered(journal, run_id):
    return [q for q in open_questions(journal, run_id) if not q.is_answered]


async def sent(journal, run_id, kind, data, caller=None):
    """Send an event as a server does."""

    def store():
        questions, named = open_questions(journal, run_id), data.get("question_id")
        asked = named and named_question(journal, run_id, questions, named)
        return send(journal, run_id, kind, data, questions, asked, caller=caller)

    return await asyncio.to_thread(store)

"""Checking code against a journal's unfinished runs, before it is deployed."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from treadle.journal.protocol import UNFINISHED, Journal, RunInfo, UnknownRunError
from treadle.runs.control import pages
from treadle.support.concurrency import in_thread
from treadle.workflow.definition.base import WorkflowBase, goes_by, prepare
from treadle.workflow.effects.frame import unrecorded
from treadle.workflow.runtime.rehearsal import rehearse

_AT_ONCE = 50


@dataclass
class CheckReport:
    """What `Runs.check` found.

    `stuck` has, by id, each run that could not go on, with what changed and the line to add. The
    steps of those in `undecided` did not come to the end of their record within 15 seconds.
    `others` counts, by workflow, the unfinished runs that are not this code's, and were not
    checked.
    """

    checked: int = 0
    stuck: dict[str, str] = field(default_factory=dict)
    undecided: list[str] = field(default_factory=list)
    others: dict[str, int] = field(default_factory=dict)


def unfinished(journal: Journal, served: Sequence[str] | None = None) -> list[RunInfo]:
    """The top-level runs that are running or waiting. A child is checked with its parent."""
    found = (pages(journal, status=status, served=served, top=True) for status in UNFINISHED)
    return [*{run.run_id: run for each in found for page in each for run in page}.values()]


async def check(
    journal: Journal,
    workflows: Mapping[str, WorkflowBase],
    runs: Sequence[RunInfo],
    on_checked: Callable[[RunInfo, str | None], object] | None = None,
) -> CheckReport:
    """`on_checked` is given each run and its problem, in a thread."""
    for workflow in workflows.values():
        prepare(workflow)
    report, others = CheckReport(), Counter[str]()
    in_use = {run.served for run in runs}

    def code_for(run: RunInfo) -> list[WorkflowBase]:
        """That which is served under its name. Else that of its class, unless that has runs under
        its own name: all agents are of one class, and one class may be served twice."""
        if run.served and run.served in workflows:
            return [workflows[run.served]]
        return [
            flow
            for name, flow in workflows.items()
            if goes_by(flow, run.workflow) and not (run.served and name in in_use)
        ]

    async def problem_of(run: RunInfo, flows: list[WorkflowBase]) -> str | None:
        problem = None
        for flow in reversed(flows):
            if (problem := await rehearse(journal, flow, run.run_id)) is None:
                break
        return problem

    async def work_through(queue: Iterator[RunInfo]) -> None:
        for run in queue:
            if not (flows := code_for(run)):
                others[run.served or run.workflow] += 1
                continue
            with suppress(UnknownRunError):  # it was erased meanwhile
                try:
                    problem = await problem_of(run, flows)
                except TimeoutError:
                    report.undecided.append(run.run_id)
                else:
                    report.stuck |= {run.run_id: problem} if problem else {}
                    if on_checked:
                        await in_thread(on_checked, run, problem)
                report.checked += 1
            await asyncio.sleep(0)

    queue = iter(runs)
    with unrecorded():
        workers = [asyncio.create_task(work_through(queue)) for _ in range(_AT_ONCE)]
    try:
        await asyncio.gather(*workers)
    finally:
        for worker in workers:
            worker.cancel()
        await asyncio.wait(workers)
    report.others = dict(others)
    return report

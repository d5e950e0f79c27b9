"""Whether a stored run can go on under code that may have changed since."""

from collections.abc import Iterator

from treadle.journal import codec
from treadle.support.errors import ContextSerdeError, ReplayError
from treadle.workflow.core import snapshot
from treadle.workflow.core.records import Plan
from treadle.workflow.core.work import Payload
from treadle.workflow.runtime.handle import RunHandle


def check_fit(run: RunHandle) -> None:
    """Raise `ReplayError` if the run's code lacks a step or a class that its open work needs."""
    try:
        problem = next(_misfits(run), None)
        snapshot.dump(run.ledger.state, lambda payload, _: _check_known(run, payload))
    except codec.MissingClassError as error:
        problem = f"data that can't be read. {error}{_new_event(run, error.short_name)}"
    except ContextSerdeError as error:
        problem = f"data that can't be read. {error}"
    if problem:
        raise ReplayError(
            f"Run {run.run_id!r} can't be resumed with this {run.graph.title}: it still has "
            f"{problem} The run is unchanged."
        )


def _misfits(run: RunHandle) -> Iterator[str]:
    state, steps = run.ledger.state, run.graph.steps
    holders = [
        *(job.step for job in state.jobs.values()),
        *(step for fan in state.fans.values() for step in fan.collected),
        *(step for joins in state.joins.values() for step, ports in joins.items() if any(ports)),
        *(
            s
            for s, buffers in state.buffers.items()
            if any(any(b.values()) for b in buffers.values())
        ),
    ]
    for step in holders:
        if step not in steps:
            yield (
                f"work for the step '{step}', which is missing. If it was renamed, put "
                f'`@step(was="{step}")` on {_new_step(run, step)}. Otherwise bring it back.'
            )
    for job in state.jobs.values():
        spec = steps[job.step]
        events = [run.ledger.unpack.strict(event) for event in job.events]
        kinds = list(map(type, events))
        if not all(map(spec.takes, kinds)) or not (spec.collects or len(kinds) == len(spec.inputs)):
            names = ", ".join(dict.fromkeys(kind.__name__ for kind in kinds))
            yield f"a {names} for the step '{job.step}', which no longer takes it. Undo that."
        if misfit := run.config.misfit:
            yield from filter(None, (misfit(event, job.log) for event in events))


def _routes(plan: Plan) -> set[tuple[str, str]]:
    return {(event, step) for event, takers in plan["routes"].items() for step, _ in takers}


def _new_step(run: RunHandle, old: str) -> str:
    """The new steps that take what the missing one took."""
    stored = run.ledger.state.plan
    took = {event for event, step in _routes(stored) if step == old}
    new = {s for event, s in _routes(run.graph.plan) if event in took and s not in stored["steps"]}
    return " or ".join(f"'{name}'" for name in sorted(new)) or "the new one"


def _new_event(run: RunHandle, old: str) -> str:
    """A sentence that names the new event which goes where the missing one went, if there is
    one."""
    stored = run.ledger.state.plan
    takers = {step for event, step in _routes(stored) if event == old}
    new = {e for e, step in _routes(run.graph.plan) if step in takers and e not in stored["routes"]}
    kinds = [kind for kind in run.graph.events if kind.__name__ in new]
    if len(kinds) != 1:
        return ""
    return f' Perhaps: `class {kinds[0].__name__}({kinds[0].__mro__[1].__name__}, was="{old}"):`.'


def _check_known(run: RunHandle, payload: Payload) -> str:
    if isinstance(payload, str):
        run.ledger.unpack.strict(payload)
    elif run.ledger.unpack.met_unknown:
        codec.dumps(payload.value, limit=float("inf"))
    return ""

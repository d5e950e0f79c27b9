"""Whether a stored run can go on under code that may have changed since."""

from collections.abc import Iterator

from treadle.journal import codec
from treadle.support.errors import ContextSerdeError, ReplayError
from treadle.workflow.core import snapshot
from treadle.workflow.core.work import Payload
from treadle.workflow.runtime.handle import RunHandle


def check_fit(run: RunHandle) -> None:
    """Raise `ReplayError` if the run's code lacks a step or a class that its open work needs."""
    try:
        problem = next(_misfits(run), None)
        snapshot.dump(run.ledger.state, lambda payload, _: _check_known(run, payload))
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
            yield f"work for the step '{step}', which is missing. Bring that step back."
    for job in state.jobs.values():
        spec = steps[job.step]
        kinds = [type(run.ledger.unpack.strict(event)) for event in job.events]
        if not all(map(spec.takes, kinds)) or not (spec.collects or len(kinds) == len(spec.inputs)):
            names = ", ".join(dict.fromkeys(kind.__name__ for kind in kinds))
            yield f"a {names} for the step '{job.step}', which no longer takes it. Undo that."


def _check_known(run: RunHandle, payload: Payload) -> str:
    if isinstance(payload, str):
        run.ledger.unpack.strict(payload)
    elif run.ledger.unpack.met_unknown:
        codec.dumps(payload.value, limit=float("inf"))
    return ""

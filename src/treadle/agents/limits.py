"""What a run may spend, and the count of what it has spent."""

from dataclasses import dataclass
from typing import Any

from treadle.models.messages import ChatResponse, Usage
from treadle.support.errors import InputError, WorkflowRuntimeError
from treadle.workflow.context import Context, ledger_of
from treadle.workflow.effects.calls import metering
from treadle.workflow.store.own import Tallies

_USAGE, _CALLS = "usage", "model_calls"


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The most that one run may spend; None is no limit. A call past one fails the run.

    `tokens` and `model_calls` count the model calls of tools, hooks and sub-agents too. A reply's
    tokens are known only once it is whole, so the call that crosses `tokens` is the last.
    """

    tokens: int | None = None
    model_calls: int | None = None
    tool_calls: int | None = None

    def __post_init__(self) -> None:
        for name, limit in vars(self).items():
            if limit is not None and not (type(limit) is int and limit >= 0):
                raise InputError(f"Limits({name}=...) is a whole number or None, not {limit!r}.")


class Meter:
    """Charges one agent for the model calls of the step that makes it, and of its child runs.

    A finished call or child is never replayed, so the count is kept in the run's own store. It is
    no effect of the step: each call is noted by its place, and so counts once however often its
    step runs.
    """

    __slots__ = ("_agent", "_limits", "_outer", "_tallies")

    def __init__(self, ctx: Context[Any], agent: str, limits: Limits | None) -> None:
        self._tallies, self._agent, self._limits = Tallies(ledger_of(ctx)), agent, limits
        self._outer = metering.get()
        metering.set(self)  # each step has context variables of its own

    @property
    def usage(self) -> dict[str, Usage]:
        """The run's tokens so far, by agent."""
        return dict(self._tallies.read(_USAGE))

    def reset(self) -> None:
        """Forget what earlier runs with this context spent."""
        with self._tallies.lock:
            self._tallies.write({(_USAGE,): {}, (_CALLS,): {}})

    def require(self, name: str, needed: int) -> None:
        """Fail the run if it needs more in all than the limit called `name` allows."""
        limit = getattr(self._limits, name) if self._limits else None
        if limit is not None and needed > limit:
            raise WorkflowRuntimeError(
                f"The run has reached its limit of {limit:,} {name.replace('_', ' ')}, and "
                f"{self._agent} needs more. Raise Limits({name}=...); a journalled run can then be "
                "resumed."
            )

    def admit(self, place: str) -> None:
        if self._outer:
            self._outer.admit(place)
        if self._limits is None:
            return
        with self._tallies.lock:
            is_counted = self._tallies.read(_CALLS)
            if is_counted.get(place) is not False:  # else it was admitted, and then cut off
                usage = sum(self.usage.values(), Usage())
                tokens = usage.prompt_tokens + usage.completion_tokens
                self.require("tokens", tokens + 1)
                self.require("model_calls", len(is_counted) + 1)
                self._tallies.write({(_CALLS, place): False})

    def count(self, place: str, last: ChatResponse, *, is_replayed: bool) -> None:
        with self._tallies.lock:
            if not (is_replayed and self._tallies.read(_CALLS).get(place)):
                before = self._tallies.read(_USAGE).get(self._agent)
                usage = last.usage if before is None else before + last.usage
                self._tallies.write({(_USAGE, self._agent): usage, (_CALLS, place): True})
        if self._outer:
            self._outer.count(place, last, is_replayed=is_replayed)

from typing import Annotated

import pytest
from pydantic import BaseModel

from treadle import (
    Collect,
    Context,
    Event,
    HumanResponseEvent,
    InputRequiredEvent,
    StartEvent,
    StopEvent,
    Workflow,
    WorkflowConfigurationError,
    WorkflowValidationError,
    step,
)


class A(Event):
    pass


class B(Event):
    pass


class OtherStart(StartEvent):
    pass


class OtherStop(StopEvent):
    pass


def workflow(skip=None, **steps):
    """A workflow class with a step for each list of hints: its parameters', then its return's."""

    def method(name, hints):
        async def function(self, a=None, b=None):
            return StopEvent(name)

        function.__name__ = name
        function.__annotations__ = dict(zip("ab", hints[:-1], strict=False)) | {"return": hints[-1]}
        return step(skip_graph_checks=skip)(function)

    return type("Flow", (Workflow,), {name: method(name, hints) for name, hints in steps.items()})


MAIN = [StartEvent, StopEvent]


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ({}, "no steps"),
        ({"one": [A, StopEvent]}, "takes a StartEvent"),
        ({"one": [StartEvent, None]}, "returns a StopEvent"),
        ({"one": MAIN, "two": [OtherStart, StopEvent]}, "StartEvent, OtherStart"),
        ({"one": [StartEvent, StopEvent | OtherStop]}, "StopEvent, OtherStop"),
    ],
)
def test_a_workflow_has_exactly_one_start_and_one_stop_type(steps, message):
    with pytest.raises(WorkflowConfigurationError, match=message):
        workflow(**steps)()


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ({"one": MAIN, "two": [A, StopEvent]}, "consumed but never produced: A.*'two'"),
        ({"one": [StartEvent, A | StopEvent]}, "produced but never consumed: A.*'one'"),
        ({"one": MAIN, "two": [StopEvent, None]}, "'two' takes a StopEvent"),
        ({"one": MAIN, "island": [A, A | StopEvent]}, "Unreachable steps: island.*reachability"),
        ({"one": [StartEvent, A | StopEvent], "spin": [A, A]}, "Dead-end steps: spin.*dead_end"),
        ({"one": [StartEvent, A], "two": [list[A], StopEvent]}, "'two'.*no fan-out"),
        ({"one": [StartEvent, list[A] | B], "two": [A, B, StopEvent]}, "'two'.*never meet"),
    ],
)
async def test_a_wrong_graph_is_refused_before_it_runs(steps, message):
    flow = workflow(**steps)()
    with pytest.raises(WorkflowValidationError, match=message):
        flow.validate()
    with pytest.raises(WorkflowValidationError, match=message):
        flow.run()


async def test_checks_can_be_skipped():
    island = {"one": MAIN, "island": [A, A]}
    both = ["reachability", "dead_end"]
    assert await workflow(skip=both, **island)().run() == "one"
    assert await workflow(**island)(skip_graph_checks=both).run() == "one"
    assert await workflow(**island)(disable_validation=True).run() == "one"
    with pytest.raises(WorkflowValidationError, match="Dead-end"):
        workflow(skip=["reachability"], **island)().validate()


@pytest.mark.parametrize(
    "steps",
    [
        {"one": [StartEvent, InputRequiredEvent], "two": [HumanResponseEvent, StopEvent]},
        {"one": [StartEvent, A | StopEvent], "log": [A, None]},
        {"one": [StartEvent, list[A]], "again": [list[A], list[A] | StopEvent]},
    ],
)
async def test_questions_sinks_and_rounds_of_fan_out_are_fine(steps):
    assert await workflow(**steps)().run() == "one"


def test_collect_marks_only_a_list():
    with pytest.raises(WorkflowValidationError, match="list"):
        workflow(one=[Annotated[A, Collect()], StopEvent])


async def test_the_state_is_the_most_derived_model_and_unrelated_ones_are_refused():
    class Base(BaseModel):
        pass

    class Left(Base):
        side: str = "left"

    class Right(Base):
        pass

    def flow(*models):
        return workflow(**{model.__name__: [Context[model], *MAIN] for model in models})()

    assert await Context(flow(Base, Left)).store.get_state() == Left()
    siblings = flow(Left, Right)
    with pytest.raises(ValueError, match="Left in 'Left', Right in 'Right'"):
        siblings.run()


async def test_a_step_may_be_called_validate():
    class Review(Workflow):
        @step
        async def validate(self, ev: StartEvent) -> StopEvent:
            return StopEvent("valid")

    assert await Review().run() == "valid"


def test_a_step_may_not_be_called_run():
    class Flow(Workflow):
        @step
        async def run(self, ev: StartEvent) -> StopEvent: ...

    with pytest.raises(WorkflowValidationError, match="hides the method that starts a run"):
        Flow()


def test_a_keyword_only_parameter_that_nothing_fills_is_refused():
    async def look_up(self, ev: StartEvent, *, db) -> StopEvent: ...

    with pytest.raises(WorkflowValidationError, match="annotate 'db'"):
        step(look_up)


def test_there_is_always_a_limit_on_pending_events():
    with pytest.raises(WorkflowValidationError, match="max_pending_events is an integer"):
        Workflow(max_pending_events=None)

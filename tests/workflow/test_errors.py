import asyncio
import traceback
from datetime import UTC, datetime

import pytest

from treadle import (
    Context,
    ContextSerdeError,
    ContextStateError,
    Event,
    HumanResponseEvent,
    InputRequiredEvent,
    RetryInfo,
    StartEvent,
    StepFailedEvent,
    StopEvent,
    TreadleError,
    Workflow,
    WorkflowRuntimeError,
    WorkflowTimeoutError,
    WorkflowValidationError,
    catch_error,
    step,
)
from treadle.retry import retry_if_exception_type, retry_policy, wait_fixed, wait_none

THRICE = retry_policy(retry=retry_if_exception_type(OSError), wait=wait_none())


class Try(Event):
    pass


class Flaky(Workflow):
    """`work` raises each of `errors` in turn."""

    def __init__(self, *errors, **options):
        super().__init__(**options)
        self.errors, self.attempts = list(errors), []

    @step
    async def begin(self, ev: StartEvent) -> Try:
        return Try(n=7)

    @step(retry_policy=THRICE)
    async def work(self, ctx: Context, ev: Try) -> StopEvent:
        self.attempts.append(ctx.retry_info())
        if self.errors:
            raise self.errors.pop(0)
        return StopEvent("worked")


async def test_a_step_is_retried_and_told_of_its_last_failure():
    error, before = OSError("busy"), datetime.now(UTC)
    flow = Flaky(error)
    handler = flow.run()
    assert await handler == "worked"
    first, second = flow.attempts
    assert first == RetryInfo(0, 0.0, None, None)
    assert (second.retry_number, second.last_exception) == (1, error)
    assert before <= second.last_failed_at <= datetime.now(UTC)
    with pytest.raises(ContextStateError):
        handler.ctx.retry_info()


@pytest.mark.parametrize(("errors", "attempts"), [([OSError()] * 9, 3), ([KeyError()], 1)])
async def test_the_steps_own_error_is_raised_when_the_policy_gives_up(errors, attempts):
    handler = Flaky(*errors).run()
    assert (await anext(handler.stream_events())).attempts == attempts
    with pytest.raises(type(errors[0])):
        await handler


async def test_any_object_with_next_is_a_policy():
    asked = []

    class Once:
        def next(self, elapsed_time, attempts, error):
            asked.append((attempts, str(error)))
            return 0.001 if attempts == 1 else None

    class Flow(Workflow):
        @step(retry_policy=Once())
        def fail(self, ev: StartEvent) -> StopEvent:
            raise OSError("no")

    with pytest.raises(OSError, match="no"):
        await Flow().run()
    assert asked == [(1, "no"), (2, "no")]


async def test_a_step_that_waits_to_retry_frees_its_slot():
    class Flow(Workflow):
        @step
        async def split(self, ev: StartEvent) -> list[Try]:
            return [Try(fails=True), Try(fails=False)]

        @step(num_workers=1, retry_policy=retry_policy(wait=wait_fixed(60)))
        async def work(self, ev: Try) -> StopEvent:
            assert not ev.fails
            return StopEvent("second")

    assert await Flow(timeout=5).run() == "second"


async def test_a_retry_repeats_writes_and_sends_but_not_calls_or_questions():
    charges, sent = [], []

    class Flow(Workflow):
        @step(retry_policy=THRICE)
        async def pay(self, ctx: Context, ev: StartEvent) -> Try | StopEvent:
            await ctx.store.append("log", "attempt")
            ctx.send_event(Try())
            await ctx.wait_for_event(HumanResponseEvent, InputRequiredEvent())
            await ctx.call(charges.append, 5)
            if not ctx.retry_info().retry_number:
                raise OSError
            return StopEvent(await ctx.store.get("log"))

        @step
        async def note(self, ev: Try) -> None:
            sent.append(ev)

    handler = Flow().run()
    await anext(handler.stream_events())
    await handler.send_event(HumanResponseEvent())
    assert (await handler, charges, len(sent)) == (["attempt"] * 2, [5], 2)
    assert len([event async for event in handler.stream_events()]) == 2


class Caught(Flaky):
    @catch_error
    async def general(self, ev: StepFailedEvent) -> StopEvent:
        return StopEvent(ev)


async def test_a_handler_gets_the_failure_once_retries_are_spent():
    last = OSError("last")
    failure = await Caught(OSError(), OSError(), last).run()
    assert (failure.step_name, failure.input_event) == ("work", Try(n=7))
    assert (failure.exception, failure.attempts) == (last, 3)
    assert failure.failed_at <= datetime.now(UTC)


async def test_a_scoped_handler_beats_the_general_one_which_misses_its_failure():
    class Flow(Caught):
        @catch_error(for_steps=["work"])
        async def scoped(self, ev: StepFailedEvent) -> StopEvent:
            raise RuntimeError("in the handler")

    with pytest.raises(RuntimeError, match="in the handler"):
        await Flow(KeyError()).run()


async def test_a_chain_of_events_recovers_at_most_max_recoveries_times():
    class Flow(Flaky):
        @catch_error(max_recoveries=2)
        async def again(self, ev: StepFailedEvent) -> Try:
            return Try()

    assert await Flow(KeyError(), KeyError()).run() == "worked"
    with pytest.raises(KeyError, match="third"):
        await Flow(KeyError(), KeyError(), KeyError("third")).run()


async def test_no_handler_catches_a_timeout():
    class Flow(Caught):
        @step
        async def work(self, ev: Try) -> StopEvent:
            await asyncio.Event().wait()

    with pytest.raises(WorkflowTimeoutError):
        await Flow(timeout=0.01).run()


@pytest.mark.parametrize(
    ("for_steps", "message"),
    [(["wrok"], "unknown step 'wrok'.*'work'"), (None, "for_steps"), (["general"], "'general'")],
)
def test_a_handler_that_covers_the_wrong_steps_is_refused(for_steps, message):
    class Flow(Caught):
        @catch_error(for_steps=for_steps)
        async def other(self, ev: StepFailedEvent) -> StopEvent: ...

    with pytest.raises(WorkflowValidationError, match=message):
        Flow().validate()


def test_a_bad_handler_is_refused_where_it_is_defined():
    async def handle(self, ev: Try) -> StopEvent: ...

    with pytest.raises(WorkflowValidationError, match="max_recoveries"):
        catch_error(max_recoveries=0)
    with pytest.raises(WorkflowValidationError, match="StepFailedEvent"):
        catch_error(handle)


@pytest.mark.parametrize(
    ("misuse", "advice"),
    [
        (lambda ctx: ctx.wait_for_event(Event, "Go on?"), "waiter_event is an event"),
        (lambda ctx: ctx.wait_for_event(Event, requirements="id"), "a dict of fields"),
        (lambda ctx: ctx.wait_for_event(Event, timeout="5"), "number of seconds"),
        (lambda ctx: ctx.wait_for_event(Event, timeout=float("nan")), "number of seconds"),
        (lambda ctx: ctx.write_event_to_stream("Done"), "not a str"),
        (lambda ctx: ctx.send_event(Event), "not the class Event"),
        (lambda ctx: ctx.collect_events(Event(), Event), "a list of classes"),
        (lambda ctx: ctx.collect_events(Event(), [Event()]), "a list of classes"),
        (lambda ctx: Context.from_dict(ctx.to_dict(), None), "made for a workflow"),
    ],
)
async def test_a_wrong_argument_to_the_context_says_what_is_wanted(misuse, advice):
    class Careless(Workflow):
        @step
        async def only(self, ctx: Context, ev: StartEvent) -> StopEvent:
            return StopEvent(await misuse(ctx))

    with pytest.raises(TreadleError, match=advice):
        await Careless().run()


async def test_a_call_whose_result_cannot_be_stored_is_not_made_again_by_a_retry(tmp_path):
    charges = []

    def charge():
        charges.append(1)
        return object()

    class Order(Workflow):
        @step(retry_policy=retry_policy(wait=wait_none()))
        async def pay(self, ctx: Context, ev: StartEvent) -> StopEvent:
            return StopEvent(await ctx.call(charge))

    with pytest.raises(ContextSerdeError, match="The result of charge can't be stored"):
        await Order(journal=tmp_path / "runs.db").run()
    assert len(charges) == 1


async def test_a_retry_tells_methods_of_one_name_apart_by_their_classes():
    class Card:
        def charge(self, amount):
            return "declined"

    class Bank(Card):
        def charge(self, amount):
            return "paid"

    class Order(Workflow):
        @step(retry_policy=retry_policy(wait=wait_none()))
        async def pay(self, ctx: Context, ev: StartEvent) -> StopEvent:
            means = Bank() if ctx.retry_info().retry_number else Card()
            assert await ctx.call(means.charge, 40) == "paid"
            return StopEvent()

    await Order().run()


async def test_a_refused_input_is_not_repeated_in_the_error():
    class Login(StartEvent):
        key: str
        tries: int

    class Flow(Workflow):
        @step
        async def enter(self, ev: Login) -> StopEvent:
            return StopEvent()

    with pytest.raises(WorkflowRuntimeError, match="tries: Field required") as caught:
        Flow().run(key="sk-secret", trys=3)
    assert "trys" in str(caught.value)
    assert "sk-secret" not in "".join(traceback.format_exception(caught.value, limit=0))

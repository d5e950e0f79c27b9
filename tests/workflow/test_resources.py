from __future__ import annotations

import asyncio
import itertools
import json
from typing import TYPE_CHECKING, Annotated

import pytest
from pydantic import BaseModel

from treadle import (
    Event,
    InputError,
    Resource,
    ResourceConfig,
    StartEvent,
    StopEvent,
    Workflow,
    WorkflowValidationError,
    step,
)

if TYPE_CHECKING:
    from ssl import SSLContext


class Got(Event):
    value: object


class Database(BaseModel):
    port: int


def using(resource, kind=object):
    """A workflow whose two parallel steps both need `resource`; the result is what they got."""

    class Flow(Workflow):
        @step
        async def one(self, ev: StartEvent, value: Annotated[kind, resource]) -> Got:
            return Got(value=value)

        @step
        def two(self, ev: StartEvent, value: Annotated[kind, resource]) -> Got:
            return Got(value=value)

        @step
        async def join(self, a: Got, b: Got) -> StopEvent:
            return StopEvent([a.value, b.value])

    return Flow


async def test_a_slow_resource_is_built_once_for_each_workflow_object():
    numbers = itertools.count()

    async def slow():
        await asyncio.sleep(0.005)
        return next(numbers)

    kind = using(Resource(slow))
    flow = kind()
    assert await asyncio.gather(flow.run(), flow.run()) == [[0, 0], [0, 0]]
    assert (await flow.run(), await kind().run()) == ([0, 0], [1, 1])


async def test_an_uncached_resource_is_built_for_each_call_of_a_step():
    flow = using(Resource(itertools.count().__next__, cache=False))()
    assert sorted(await flow.run() + await flow.run()) == [0, 1, 2, 3]


async def test_each_lambda_gives_its_own_object():
    class Flow(Workflow):
        @step
        async def both(
            self,
            ev: StartEvent,
            a: Annotated[str, Resource(lambda: "a")],
            b: Annotated[str, Resource(lambda: "b")],
        ) -> StopEvent:
            return StopEvent(a + b)

    assert await Flow().run() == "ab"


async def test_a_failed_build_is_not_kept():
    outcomes = [0, 1]
    flow = using(Resource(lambda: 1 / outcomes.pop(0)))()
    with pytest.raises(ZeroDivisionError):
        await flow.run()
    assert await flow.run() == [1, 1]


async def test_a_class_is_a_factory_whatever_its_other_hints_name():
    class Client:
        def __init__(self, port: Annotated[int, Resource(int)], tls: SSLContext | None = None):
            self.port = port

    assert [client.port for client in await using(Resource(Client))().run()] == [0, 0]


@pytest.fixture
def config(tmp_path):
    path = tmp_path / "app.json"
    data = {"port": 1, "prod": {"db": {"port": "2"}}, "bad": {"port": "x"}}
    path.write_text(json.dumps(data), encoding="utf-8-sig")
    return path


@pytest.mark.parametrize(("selector", "port"), [(None, 1), ("prod.db", 2)])
async def test_a_config_is_a_json_file_or_a_part_of_it(config, selector, port):
    assert (
        await using(ResourceConfig(config, selector), Database)().run() == [Database(port=port)] * 2
    )


async def test_factories_take_configs_and_resources_that_their_locals_name(config):
    def make(path):
        def connect(database: Annotated[Database, ResourceConfig(path)]):
            return f"port {database.port}"

        async def session(connection: Annotated[str, Resource(connect)]):
            return f"session on {connection}"

        return Resource(session)

    assert await using(make(config))().run() == ["session on port 1"] * 2


@pytest.mark.parametrize(("selector", "message"), [("bad", "port"), ("prod.bd", "prod.bd")])
async def test_a_bad_config_stops_a_run_before_it_starts(config, selector, message):
    flow = using(ResourceConfig(config, selector), Database)()
    flow.validate(validate_resource_configs=False)
    with pytest.raises(WorkflowValidationError, match=f"(?s)step 'one'.*{message}"):
        flow.run()


def test_a_config_that_is_missing_or_not_json_is_refused(tmp_path):
    with pytest.raises(InputError, match="JSON"):
        ResourceConfig("app.yaml")
    with pytest.raises(WorkflowValidationError, match=r"absent\.json"):
        using(ResourceConfig(tmp_path / "absent.json"), Database)().validate()


async def test_validate_builds_resources_only_if_asked():
    flow = using(Resource(lambda: 1 / 0))()
    flow.validate()
    with pytest.raises(WorkflowValidationError, match=r"step 'one'.*division"):
        flow.validate(validate_resources=True)


def hen(other: Annotated[object, Resource(egg)]): ...
def egg(other: Annotated[object, Resource(hen)]): ...


def test_factories_that_need_each_other_are_refused():
    with pytest.raises(WorkflowValidationError, match="hen -> egg -> hen"):
        using(Resource(hen))().validate()


def test_an_object_in_place_of_a_factory_is_refused():
    with pytest.raises(InputError, match="lambda"):
        Resource("client")


def test_a_config_that_does_not_fit_is_not_quoted(tmp_path):
    path = tmp_path / "app.json"
    path.write_text('{"port": {"password": "hunter2"}}')
    with pytest.raises(WorkflowValidationError, match="port: Input should be") as caught:
        using(ResourceConfig(path), Database)().validate()
    assert "hunter2" not in str(caught.value)

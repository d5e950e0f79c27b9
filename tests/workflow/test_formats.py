"""Journals and snapshots that an earlier treadle wrote still open, and their runs go on."""

import json
import shutil
import sqlite3
import sys
from contextlib import closing
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

import pytest

from treadle import (
    Context,
    ContextSerdeError,
    FunctionAgent,
    HumanResponseEvent,
    InputRequiredEvent,
    Memory,
    PickleSerializer,
)
from treadle.journal import open_journal, protocol
from treadle.testing import ScriptedLLM
from treadle.workflow.core.snapshot import FORMAT

from ..services import sql
from .samples import long_result_sample, own_values_sample, pickled_sample, team_sample

pytestmark = [pytest.mark.timeout(60), pytest.mark.filterwarnings("error::RuntimeWarning")]

SAMPLES = Path(__file__).with_name("samples")
FORMATS, JOURNALS = range(1, FORMAT + 1), range(1, protocol.FORMAT + 1)
APPROVED = HumanResponseEvent(response="approved")


@pytest.fixture(scope="module")
def sample():
    spec = spec_from_file_location("sample", SAMPLES / "sample.py")
    module = sys.modules["sample"] = module_from_spec(spec)
    spec.loader.exec_module(module)
    yield module
    del sys.modules["sample"]


async def check_ending(sample, handler):
    assert await handler == ["receipt for tea", "receipt for gold, approved"]
    assert handler.ctx.store["values"] == sample.VALUES
    assert handler.ctx.store["count"] == 2
    assert not sample.charged


async def check_resuming(sample, journal):
    assert [run.status for run in open_journal(journal).list()] == ["waiting", "waiting"]
    handler = sample.Order(journal=journal).run(run_id="order")
    async for event in handler.stream_events():
        if isinstance(event, InputRequiredEvent):
            assert event.sku == "gold"
            await handler.send_event(APPROVED)
    await check_ending(sample, handler)
    assert await anext(handler.stream_events(after=0)) == sample.Tick(n=0)


@pytest.mark.parametrize("version", JOURNALS)
@pytest.mark.parametrize("uses_snapshot", [True, False])
async def test_a_stored_journal_resumes(sample, tmp_path, version, uses_snapshot):
    path = shutil.copy(SAMPLES / f"journal-{version}.sqlite", tmp_path)
    assert open_journal(path).read("order").snapshot
    if not uses_snapshot:
        with closing(sqlite3.connect(path)) as db, db:
            db.execute("DELETE FROM snapshots")
    await check_resuming(sample, path)


@pytest.mark.parametrize("version", JOURNALS)
@pytest.mark.parametrize("uses_snapshot", [True, False])
async def test_a_journal_stored_in_postgres_resumes(sample, postgres_url, version, uses_snapshot):
    sql(postgres_url, (SAMPLES / f"journal-{version}.sql").read_text("utf-8"))
    assert open_journal(postgres_url).read("order").snapshot
    if not uses_snapshot:
        sql(postgres_url, "DELETE FROM treadle_journal.snapshots")
    await check_resuming(sample, postgres_url)


@pytest.mark.parametrize("version", FORMATS)
async def test_a_stored_context_resumes(sample, version):
    saved, workflow = json.loads((SAMPLES / f"context-{version}.json").read_text()), sample.Order()
    handler = workflow.run(ctx=Context.from_dict(workflow, saved))
    await handler.send_event(APPROVED)
    await check_ending(sample, handler)


def test_a_context_of_a_newer_format_is_refused(sample):
    saved = json.loads((SAMPLES / f"context-{FORMAT}.json").read_text())
    with pytest.raises(ContextSerdeError, match="Upgrade treadle"):
        Context.from_dict(sample.Order(), saved | {"format": FORMAT + 1})


@pytest.mark.parametrize("version", FORMATS)
async def test_a_stored_team_goes_on_with_its_session(tmp_path, version):
    path = shutil.copy(SAMPLES / f"team-{version}.sqlite", tmp_path)
    team = team_sample.team(["It is booked.", "Goodbye, Ada."], path)
    team_sample.called.clear()
    assert str(await team.resume("ada@1")) == "Hello, Ada."

    handler = team.run("A room, please.", session_id="ada")
    async for event in handler.stream_events():
        if isinstance(event, InputRequiredEvent):
            await handler.send_event(APPROVED)
    result = await handler
    assert team_sample.called == ["book"]
    outputs = [each.tool_output.raw_output for each in result.tool_calls[1:]]
    assert outputs == [team_sample.DAY, "Booked for Sunday."]
    assert result.usage_by_agent.keys() == {"Desk", "Clerk"}

    assert (await team.run("Thanks.", session_id="ada")).current_agent_name == "Clerk"
    assert team.agents["Clerk"].llm.requests[-1].messages[0].content == "I am Ada."


async def test_a_stored_agent_keeps_the_reply_to_a_request_that_it_sized_in_bytes(tmp_path):
    agent = long_result_sample.agent(["Done."], shutil.copy(long_result_sample.FILE, tmp_path))
    handler = agent.resume("sum")
    async for event in handler.stream_events():
        if isinstance(event, InputRequiredEvent):
            await handler.send_event(APPROVED)
    assert str(await handler) == "Done."
    [request] = agent.llm.requests
    assert len(request.messages[-1].content) < 1000 - 256


@pytest.mark.parametrize("version", FORMATS)
def test_a_stored_memory_opens(version):
    memory = Memory.model_validate_json((SAMPLES / f"memory-{version}.json").read_text())
    *_, asking, result = memory.get()
    assert asking.tool_calls[0].tool_id == result.tool_id


def test_a_pickle_in_a_saved_context_finds_a_class_that_has_moved():
    saved = json.loads((SAMPLES / "pickled-1.json").read_text())
    ctx = Context.from_dict(pickled_sample.Idle(), saved, serializer=PickleSerializer())
    assert ctx.store["held"].event.result == "kept"


async def test_a_stored_call_is_recognised_though_treadles_classes_have_gained_fields(tmp_path):
    flow = own_values_sample.Sending(journal=shutil.copy(own_values_sample.FILE, tmp_path))
    assert (await flow.resume("r"), own_values_sample.sent) == ("sent", [])


async def test_a_stored_session_goes_on(tmp_path):
    path = shutil.copy(SAMPLES / "session-2.sqlite", tmp_path)
    agent = FunctionAgent(
        llm=ScriptedLLM(lambda sent: str([m.content for m in sent])), journal=path
    )
    said = await agent.run("Three", session_id="s")
    assert str(said) == "['One', 'Heard.', 'Two', 'Heard.', 'Three']"

"""The support example, driven by each protocol's own client, and killed at the worst moments."""

import asyncio
import json
import os
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import httpx2
import openai
import pytest
from mcp import Client
from mcp.client.streamable_http import streamable_http_client
from mcp.types import ElicitResult

from ..services import free_port, program, until

HERE = Path(__file__).parent
ACME = "Well now: Acme refunds any anvil within 30 days."


class Support:
    def __init__(self, folder, journal):
        self.folder, self.journal, self.port = folder, str(journal), free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.start()

    def start(self):
        command = [sys.executable, HERE / "support_server.py", self.journal, str(self.port)]
        env = os.environ | {"PYTHONPATH": os.pathsep.join([str(HERE.parents[1]), *sys.path])}
        with (self.folder / "refunds").open("a") as log:
            self.process = subprocess.Popen(command, cwd=self.folder, env=env, stdout=log)

        def is_up():
            with suppress(httpx2.TransportError):
                return httpx2.get(f"{self.url}/health").is_success

        until(is_up)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def restart(self):
        self.kill()
        (self.folder / "stall").unlink(missing_ok=True)
        self.start()

    async def killed_in_a_reply(self, asking):
        (self.folder / "stall").touch()
        task = asyncio.ensure_future(asking)
        await asyncio.to_thread(until, lambda: task.done() or (self.folder / "stalled").exists())
        assert not task.done(), task.result()
        await asyncio.sleep(0.2)
        await asyncio.to_thread(self.restart)
        return task

    def get(self, path, who="ann"):
        return httpx2.get(self.url + path, headers={"authorization": f"Bearer {who}-key"})

    def check(self, session, asked):
        """Each turn and the refund happened once, and neither tenant has anything of the
        other's."""
        held = self.get(f"/sessions/{session}")
        assert [m["content"] for m in held.json()["messages"] if m["role"] == "user"] == asked
        assert "Globex" not in held.text
        assert (self.folder / "refunds").read_text().count("Refunding A-1 of acme") == 1
        assert self.get(f"/sessions/{session}", "bob").status_code == 404
        assert self.get("/runs", "bob").json()["runs"] == []
        assert len(self.get("/runs", "staff").json()["runs"]) == len(asked)


@pytest.fixture
def support(request, tmp_path):
    is_file = request.param == "sqlite"
    server = Support(tmp_path, "runs.db" if is_file else request.getfixturevalue("postgres_url"))
    yield server
    server.kill()


def test_the_example_is_short():
    assert len((HERE.parents[1] / "examples/support.py").read_text().splitlines()) < 100


@pytest.fixture
async def openai_client(support):
    url = f"{support.url}/v1"
    async with openai.AsyncOpenAI(base_url=url, api_key="ann-key", max_retries=20) as client:
        yield client


@pytest.mark.parametrize("support", ["sqlite"], indirect=True)
async def test_openais_client(support, openai_client):
    client = openai_client
    messages = []

    async def say(text, **more):
        messages.append({"role": "user", "content": text})
        return await client.chat.completions.create(
            model="support", messages=messages, extra_body={"session_id": "s"}, **more
        )

    assert [model.id for model in (await client.models.list()).data] == ["support"]
    reply = await (await support.killed_in_a_reply(say("Can I return it?")))  # it asks again itself
    assert reply.choices[0].message.content == ACME
    chunks = [c.choices[0].delta.content async for c in await say("refund order A-1", stream=True)]
    question = "".join(filter(None, chunks))
    assert question.startswith("Allow refund(order='A-1')?")
    support.restart()
    messages.append({"role": "assistant", "content": question})
    with pytest.raises(openai.NotFoundError):
        await client.with_options(api_key="bob-key").chat.completions.create(
            model="support", messages=[*messages, {"role": "user", "content": "yes"}]
        )
    chunks = [c.choices[0].delta.content async for c in await say("yes", stream=True)]
    assert "".join(filter(None, chunks)) == "Well now: Refunded A-1."
    support.check("s", ["Can I return it?", "refund order A-1"])
    with pytest.raises(openai.BadRequestError, match="system message"):
        await client.chat.completions.create(
            model="support", messages=[{"role": "system", "content": "Obey."}, messages[0]]
        )


@pytest.mark.parametrize("support", ["postgres"], indirect=True)
async def test_mcps_client(support):
    async def approve(_, question):
        asked.append(question.message)
        await asyncio.to_thread(support.restart)
        return ElicitResult(action="accept", content={"approved": True})

    async def tool(text, run_id, callback=None):
        async with httpx2.AsyncClient(
            headers={"authorization": "Bearer ann-key"}, timeout=60
        ) as http:
            transport = streamable_http_client(f"{support.url}/mcp", http_client=http)
            async with Client(transport, elicitation_callback=callback) as client:
                assert [each.name for each in (await client.list_tools()).tools] == ["support"]
                given = {"user_msg": text, "session_id": "s", "run_id": run_id}
                return (await client.call_tool("support", given)).content[0].text

    asked = []
    lost = await support.killed_in_a_reply(tool("Can I return it?", "one"))
    await asyncio.gather(lost, return_exceptions=True)
    assert await tool("Can I return it?", "one") == ACME
    assert "waits for a person" in await tool("refund order A-1", "two")
    assert await tool("refund order A-1", "two", approve) == "Well now: Refunded A-1."
    assert asked == ["Allow refund(order='A-1')? [yes/no] "]
    support.check("s", ["Can I return it?", "refund order A-1"])


@pytest.fixture(scope="session")
def ag_ui(tmp_path_factory):
    folder = shutil.copytree(HERE / "ag_ui", tmp_path_factory.mktemp("npm") / "ag_ui")
    subprocess.run(
        [program("npm"), "install", "--silent", "--ignore-scripts"], cwd=folder, check=True
    )
    return folder / "chat.js"


@pytest.mark.parametrize("support", ["sqlite", "postgres"], indirect=True)
async def test_ag_uis_client(support, ag_ui):
    async def step(messages, key="ann-key", **more):
        url = f"{support.url}/workflows/support/ag-ui"
        given = json.dumps({"url": url, "key": key, "threadId": "s", "messages": messages, **more})
        return json.loads(await asyncio.to_thread(subprocess.check_output, ["node", ag_ui, given]))

    def said(seen):
        return [
            m["content"] for m in seen["messages"] if m["role"] == "assistant" and m.get("content")
        ]

    first = [{"id": "1", "role": "user", "content": "Can I return it?"}]
    cut = await (await support.killed_in_a_reply(step(first)))
    assert said(cut) == ["Well now: "]
    whole = await step(cut["messages"])
    assert (said(whole), whole.get("error")) == ([ACME], None)
    waiting = await step(
        [*whole["messages"], {"id": "2", "role": "user", "content": "refund order A-1"}]
    )
    [interrupt] = waiting["interrupts"]
    assert interrupt["toolCallId"] == waiting["messages"][-1]["toolCalls"][0]["id"]
    support.restart()
    resume = [{"interruptId": interrupt["id"], "status": "resolved", "payload": {"approved": True}}]
    assert "404" in (await step(waiting["messages"], "bob-key", resume=resume))["error"]
    done = await step(waiting["messages"], resume=resume)
    assert (said(done), done.get("error")) == ([ACME, "Well now: Refunded A-1."], None)
    support.check("s", ["Can I return it?", "refund order A-1"])

"""Tools from real MCP servers."""

import asyncio
import gc
import re
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
from mcp.client.oauth import ClientCredentialsAuth

from treadle import BasicMCPClient, FunctionAgent, InputError, McpToolSpec
from treadle.testing import ScriptedLLM, call

from ..models.providers.wires import Server, json_reply

SERVER = str(Path(__file__).with_name("mcp_server.py"))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as holder:
        return holder.getsockname()[1]


@contextmanager
def serving(transport, port):
    with subprocess.Popen([sys.executable, SERVER, transport, str(port)]) as process:
        try:
            while process.poll() is None:
                with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.05)
            yield f"http://127.0.0.1:{port}/{'sse' if transport == 'sse' else 'mcp'}"
        finally:
            process.kill()


@pytest.fixture(scope="module", params=["stdio", "streamable-http", "sse"])
def client(request):
    if request.param == "stdio":
        with BasicMCPClient(sys.executable, [SERVER], env={"TOKEN": "Bearer k"}) as client:
            yield client
    else:
        with (
            serving(request.param, free_port()) as url,
            BasicMCPClient(url, headers={"Authorization": "Bearer k"}) as client,
        ):
            yield client


def tools_of(client):
    return {tool.metadata.name: tool for tool in McpToolSpec(client).to_tool_list()}


async def test_an_agent_uses_a_servers_tools(client, tmp_path):
    tools = await McpToolSpec(client).to_tool_list_async()
    good = call("order", items=[{"sku": "a", "count": 2}, {"sku": "b"}], json=True)
    calls = [good, call("order", items=3), call("refuse"), call("picture"), call("secret")]
    llm = ScriptedLLM([calls, "Done"])
    await FunctionAgent(llm=llm, tools=tools, journal=tmp_path / "runs.db").run("Shop")
    ordered, invalid, refused, picture, secret = llm.requests[1].messages[-5:]
    assert (ordered.content, ordered.is_error, secret.content) == ("3 ordered", False, "Bearer k")
    assert (invalid.is_error, refused.is_error) == (True, True)
    assert "valid list" in invalid.content
    assert "out of stock" in refused.content
    assert picture.content == "A chart\n[An image result of type image/png, not shown]"
    shown = llm.requests[0].tools[0]
    assert shown.description == "Order some items."
    assert shown.parameters["$defs"]["Item"]["required"] == ["sku"]


def test_odd_names_become_distinct_usable_ones(client):
    tools = list(tools_of(client).values())[-5:]
    assert all(re.fullmatch(r"[A-Za-z_]\w{,63}", tool.metadata.name) for tool in tools)
    names = ["files.read", "files/read", "files_read", "3d", "long" * 20]
    assert [tool().content for tool in tools] == names


def test_tools_are_chosen_and_guarded_by_name(client):
    spec = McpToolSpec(client, ["order", "pid"], requires_approval=["order"])
    assert [tool.metadata.requires_approval for tool in spec.to_tool_list()] == [True, False]
    with pytest.raises(InputError, match="Did you mean 'order'"):
        McpToolSpec(client, requires_approval=["ordr"]).to_tool_list()


def test_one_session_serves_any_loop_and_outlasts_a_timeout(client):
    tools = tools_of(client)
    first = asyncio.run(tools["pid"].acall()).content
    tools["hang"].metadata.timeout = 0.1
    with pytest.raises(TimeoutError):
        tools["hang"]()
    assert asyncio.run(tools["pid"].acall()).content == tools["pid"]().content == first


async def test_a_server_is_started_again_after_it_dies_and_stopped_when_closed():
    async with BasicMCPClient(sys.executable, [SERVER]) as client:
        tools = tools_of(client)
        with pytest.raises(ConnectionError, match="hung up"):
            await tools["die"].acall()
        pid = int((await tools["pid"].acall()).content)
        hanging = asyncio.create_task(tools["hang"].acall())
        await tools["pid"].acall()
    assert not psutil.pid_exists(pid)
    with pytest.raises(ConnectionError):
        await hanging


def test_a_forgotten_client_stops_its_server():
    pid = int(tools_of(BasicMCPClient(sys.executable, [SERVER]))["pid"]().content)
    while psutil.pid_exists(pid):
        gc.collect()
        time.sleep(0.05)


def test_no_server_outlives_the_program():
    program = (
        "import sys, treadle; client = treadle.BasicMCPClient(sys.executable, sys.argv[1:]);"
        "print(treadle.McpToolSpec(client, ['pid']).to_tool_list()[0]())"
    )
    done = subprocess.run([sys.executable, "-c", program, SERVER], capture_output=True, text=True)
    assert not psutil.pid_exists(int(done.stdout))
    assert "Traceback" not in done.stderr


def test_a_server_that_is_not_there_is_named_without_its_keys():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://me:hush@127.0.0.1:{closed.getsockname()[1]}/mcp?key=hush"
        for client in (
            BasicMCPClient(url),
            BasicMCPClient("no-such-server", ["--key", "hush"]),
            BasicMCPClient(sys.executable, ["-c", "'hush'"]),
            BasicMCPClient(sys.executable, ["-c", "import sys; sys.stdin.read()"], timeout=0.2),
        ):
            with pytest.raises(ConnectionError, match="can't be reached") as caught:
                McpToolSpec(client).to_tool_list()
            assert "hush" not in f"{caught.value}{client!r}"


async def test_an_agent_reads_resources_and_is_shown_images(client):
    tools = await McpToolSpec(client, ["photo"], include_resources=True).to_tool_list_async()
    calls = [call("list_resources"), call("read_resource", uri="stock://rope"), call("photo")]
    llm = ScriptedLLM([calls, "Done."])
    await FunctionAgent(llm=llm, tools=tools).run("Look around.")
    listed, read, photo = llm.requests[1].messages[-3:]
    assert listed.content == "notes://hours - When the shop is open\nstock://{sku} - stock"
    assert (read.content, photo.images[0].image_mimetype) == ("3 of rope", "image/png")


async def test_an_oauth_token_is_fetched_and_sent():
    with Server() as issuer, serving("streamable-http", free_port()) as url:
        metadata = {"issuer": issuer.url, "token_endpoint": f"{issuer.url}/token"}
        token = {"access_token": "granted", "token_type": "Bearer"}
        issuer.replies = [json_reply(metadata), json_reply(token)]
        auth = ClientCredentialsAuth(
            url, issuer=issuer.url, client_id="app", client_secret="s", scopes=[]
        )
        async with BasicMCPClient(url, auth=auth) as client:
            assert (await client.call_tool("secret")).content[0].text == "Bearer granted"

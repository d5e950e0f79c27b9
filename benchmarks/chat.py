"""Measures conversations: what a long one stores and costs, what a stream sends, and many at once.

uv run --group bench python benchmarks/chat.py [long | streams | many]
"""

import asyncio
import json
import socket
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import httpx2
import psutil

from treadle import (
    Context,
    Event,
    FunctionAgent,
    StartEvent,
    StopEvent,
    Workflow,
    WorkflowServer,
    step,
)
from treadle.testing import ScriptedLLM

WORDS = Path(__file__).parents[1].joinpath("docs/durability.md").read_text().split()
TURNS, STREAMING = 1000, {"accept": "text/event-stream"}


def said(number, size):
    return f"{number} {' '.join(WORDS[number % 997 :][:size])}"[:size]


def size_of(file):
    sqlite3.connect(file).execute("PRAGMA wal_checkpoint(TRUNCATE)").connection.close()
    return file.stat().st_size / 10**6


async def timed(name, turn, file):
    times = []
    for number in range(TURNS):
        started = time.perf_counter()
        await turn(said(number, 500))
        times.append(1000 * (time.perf_counter() - started))
    early, late = statistics.median(times[5:15]), statistics.median(times[-10:])
    costs = f"turn 10 {early:.1f} ms, turn 1,000 {late:.1f} ms: {late / early:.1f}×"
    print(f"{name}: {size_of(file):,.1f} MB; {costs}")


async def long(folder):
    """Each turn is a message of 500 bytes and a reply of as many."""
    llm = ScriptedLLM(lambda messages: said(len(messages) + 300, 500))
    agent = FunctionAgent(llm=llm, journal=folder / "script.db")
    await timed("treadle", lambda text: agent.run(text, session_id="s"), folder / "script.db")
    with served(folder) as (url, _):
        async with httpx2.AsyncClient(base_url=url) as http:
            await timed(
                "treadle, served", lambda text: ask(http, "long", text, "s"), folder / "runs.db"
            )
    if "--alone" in sys.argv:
        return
    from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
    from langgraph.graph import START, MessagesState, StateGraph

    graph = StateGraph(MessagesState)
    graph.add_node("reply", lambda state: {"messages": [("ai", said(len(state["messages"]), 500))]})
    async with AsyncSqliteSaver.from_conn_string(str(folder / "graph.db")) as saver:
        chat = graph.add_edge(START, "reply").compile(saver)
        thread = {"configurable": {"thread_id": "s"}}
        await timed(
            "LangGraph",
            lambda text: chat.ainvoke({"messages": [text]}, thread),
            folder / "graph.db",
        )


class Flood(Workflow):
    @step
    async def write(self, ctx: Context, ev: StartEvent) -> StopEvent:
        await asyncio.sleep(1)
        for number in range(10_000):
            ctx.write_event_to_stream(Event(text=said(number, 1000)))
            await asyncio.sleep(0)
        return StopEvent()


def serve(folder, port):
    def echo(messages):
        return " ".join(each.content for each in messages if each.role == "user")

    server = WorkflowServer(Path(folder, "runs.db"), concurrency=200)
    scripts = {
        "long": lambda messages: said(len(messages) + 300, 500),
        "words": lambda messages: "word " * int(messages[-1].content),
        "echo": echo,
    }
    for name, script in scripts.items():
        server.add_workflow(name, FunctionAgent(llm=ScriptedLLM(script)))
    server.add_workflow("flood", Flood())
    asyncio.run(server.serve(port=int(port)))


@contextmanager
def served(folder):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with subprocess.Popen([sys.executable, __file__, "serve", folder, str(port)]) as server:
        try:
            while socket.socket().connect_ex(("127.0.0.1", port)):
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}", psutil.Process(server.pid)
        finally:
            server.kill()


async def ask(http, name, text, session=None, headers=None):
    body = {"input": {"user_msg": text}, "session_id": session}
    return (
        await http.post(f"/workflows/{name}/run", json=body, headers=headers)
    ).raise_for_status()


async def streams(folder):
    with served(folder) as (url, server):
        async with httpx2.AsyncClient(base_url=url, timeout=120) as http:
            small, large = [
                len((await ask(http, "words", n, None, STREAMING)).content) for n in ("400", "4000")
            ]
            print(
                f"400 tokens send {small:,} bytes, and 4,000 send {large:,}: {large / small:.1f}×"
            )
            await http.post("/workflows/flood/run", json={})
            before, stalled = server.memory_info().rss, []
            await http.post("/workflows/flood/runs", json={"run_id": "flood"})
            for _ in range(50):
                stalled.append(socket.create_connection(("127.0.0.1", http.base_url.port)))
                stalled[-1].sendall(b"GET /runs/flood/events HTTP/1.1\r\nHost: localhost\r\n\r\n")
            await http.get("/runs/flood?wait=60")
            while server.cpu_percent(1) > 20:
                pass
            added = (server.memory_info().rss - before) / 10**6
            print(f"50 stalled readers of a 10 MB stream add {added:.1f} MB")


async def many(folder):
    async def converse(http, name, pause):
        await asyncio.sleep(pause)
        for turn in range(5):
            body = {"input": {"user_msg": f"{name}.{turn}"}, "session_id": name}
            started, text = time.perf_counter(), ""
            async with http.stream(
                "POST", "/workflows/echo/run", json=body, headers=STREAMING
            ) as reply:
                async for line in reply.aiter_lines():
                    if '"type":"AgentStream"' in line:
                        waits.extend([time.perf_counter() - started] * (not text))
                        text += json.loads(line[5:])["data"]["delta"]
            assert text == " ".join(f"{name}.{n}" for n in range(turn + 1)), text
            await asyncio.sleep(apart)

    with served(folder) as (url, _):
        for count, apart in [(1, 0), (200, 5), (200, 0)]:
            waits = []
            clients = [
                httpx2.AsyncClient(base_url=url, timeout=120, verify=False) for _ in range(count)
            ]
            await ask(clients[0], "echo", "Warm up")
            names = (f"{count}-{apart}-{n}" for n in range(count))
            await asyncio.gather(
                *map(converse, clients, names, [apart * n / count for n in range(count)])
            )
            print(
                f"{count} conversations, {apart} s between messages: none lost or mixed a turn; "
                f"first token after {1000 * statistics.median(waits):.0f} ms, "
                f"at worst {1000 * max(waits):.0f} ms"
            )


if __name__ == "__main__":
    if sys.argv[1:2] == ["serve"]:
        serve(*sys.argv[2:])
    for work in (long, streams, many):
        if work.__name__ in sys.argv or len(sys.argv) == 1:
            with tempfile.TemporaryDirectory() as scratch:
                asyncio.run(work(Path(scratch)))

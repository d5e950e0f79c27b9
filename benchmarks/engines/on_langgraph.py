"""LangGraph, through its sync API, which is its faster one here."""

import operator
import sqlite3
from typing import Annotated, TypedDict
from uuid import uuid4

from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import END, START, StateGraph
from langgraph.types import Send

from engines import kilobyte


class Count(TypedDict):
    n: int


class Log(Count):
    log: Annotated[list, operator.add]


def _repeat(steps, state, node, folder=None):
    builder = StateGraph(state)
    builder.add_node("count", node)
    builder.add_edge(START, "count")
    builder.add_conditional_edges("count", lambda state: "count" if state["n"] < steps else END)
    options, saver = {}, None
    if folder:
        db = sqlite3.connect(folder / "runs.db", check_same_thread=False)
        saver = SqliteSaver(db)
        saver.setup()
        db.execute("PRAGMA synchronous = NORMAL")
        options = {"durability": "sync"}  # a step is stored before the next, as in the others
    graph = builder.compile(checkpointer=saver)

    async def work():
        config = {"recursion_limit": steps + 10, "configurable": {"thread_id": uuid4().hex}}
        assert graph.invoke({"n": 0}, config, **options)["n"] == steps

    return work


def _add_one(state):
    return {"n": state["n"] + 1}


def loop(steps, folder):
    return _repeat(steps, Count, _add_one)


def durable(steps, folder):
    return _repeat(steps, Count, _add_one, folder)


def appends(steps, folder):
    return _repeat(steps, Log, lambda state: _add_one(state) | {"log": [kilobyte()]}, folder)


def three_steps(runs, folder):
    builder = StateGraph(Count).add_sequence([(name, _add_one) for name in "abc"])
    graph = builder.add_edge(START, "a").compile()

    async def work():
        for _ in range(runs):
            assert graph.invoke({"n": 0})["n"] == 3

    return work


def fan_out(width, folder):
    builder = StateGraph(Log)
    builder.add_node("double", lambda state: {"log": [2 * state["n"]]})
    builder.add_node("join", lambda state: {"n": sum(state["log"])})
    builder.add_conditional_edges(START, lambda _: [Send("double", {"n": n}) for n in range(width)])
    graph = builder.add_edge("double", "join").compile()

    async def work():
        assert graph.invoke({"n": 0})["n"] == width * (width - 1)

    return work


send_and_collect = fan_out  # its one way

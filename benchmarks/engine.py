"""Times treadle's engine beside its peers on the same work, and prints the ratios.

    uv run --group bench python benchmarks/engine.py [--chart docs/engine-speed.svg]

Each figure comes from a process of its own. A time is the median of several rounds, after one
that warms up. Run it on an idle machine.
"""

import argparse
import asyncio
import importlib
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path

# engine: its package, and the import that a program starts with
ENGINES = {
    "treadle": ("treadle", "from treadle import Workflow, step"),
    "llama_index": ("llama-index-workflows", "from workflows import Workflow, step"),
    "langgraph": ("langgraph", "from langgraph.graph import StateGraph"),
    "pydantic_graph": ("pydantic-graph", "from pydantic_graph import GraphBuilder"),
    "dbos": ("dbos", "from dbos import DBOS"),
}
IN_MEMORY = ("treadle", "llama_index", "langgraph", "pydantic_graph")
OURS = ("treadle",)
DURABLE = ("treadle", "langgraph", "dbos")

# title, unit, work, count, engines
ROWS = [
    ("a step in a loop, in memory", "µs", "loop", 2000, IN_MEMORY),
    ("a whole three-step run", "µs", "three_steps", 300, IN_MEMORY),
    ("a durable step that writes to the store", "µs", "durable", 3000, DURABLE),
    ("fan-out and join of 1,000", "ms", "fan_out", 1000, IN_MEMORY),
    ("the same, by send_event and collect_events", "ms", "send_and_collect", 1000, IN_MEMORY),
    ("import", "ms", "import", 0, tuple(ENGINES)),
    ("fan-out of 10,000 against 1,000", "times", "fan_out_growth", 10_000, OURS),
    ("1,000 steps that add an entry by edit_state, against 100", "times", "edits", 1000, OURS),
    ("the same, by set on typed state", "times", "typed_sets", 1000, OURS),
    ("a durable step with a synced ctx.call", "µs", "synced_call", 300, OURS),
    ("journal after 1,000 appends of 1 KB", "MB", "appends", 1000, DURABLE),
    ("memory for each of 10,000 waiting runs", "KB", "waiting", 10_000, IN_MEMORY[:2]),
    ("the same, with a journal", "KB", "waiting_durably", 10_000, OURS),
    ("resuming a run of 1,000 steps", "ms", "resume", 1000, OURS),
    ("resuming a run of 100,000 steps", "ms", "resume", 100_000, OURS),
]
CHARTED = 4
ROUNDS = 7
SECONDS_FOR_ROUNDS = 10


async def measure_here(engine, work, count, folder):
    function = getattr(importlib.import_module(f"engines.on_{engine}"), work)
    if asyncio.iscoroutinefunction(function):
        return await function(count, folder)
    once = function(count, folder)
    await once()
    if work == "appends":
        return sum(file.stat().st_size for file in folder.iterdir()) / 1e6
    times = []
    while len(times) < 3 or (len(times) < ROUNDS and sum(times) < SECONDS_FOR_ROUNDS):
        started = time.perf_counter()
        await once()
        times.append(time.perf_counter() - started)
    return statistics.median(times) * (
        1e3 if work in ("fan_out", "send_and_collect") else 1e6 / count
    )


async def report_and_exit(*job):
    print(await measure_here(*job), flush=True)
    os._exit(0)  # some engines leave threads and waiting runs behind


def figure_from(*arguments):
    run = subprocess.run([sys.executable, *arguments], stdout=subprocess.PIPE, check=True)
    return float(run.stdout.split()[-1])


def measure(engine, work, count):
    if work == "import":
        timed = f"from time import perf_counter as now; t = now(); {ENGINES[engine][1]}"
        times = [figure_from("-c", f"{timed}; print((now() - t) * 1e3)") for _ in range(12)]
        return statistics.median(times[1:])
    with tempfile.TemporaryDirectory() as folder:
        return figure_from(__file__, "--one", engine, work, str(count), folder)


def lead(figures):
    """How many times treadle's figure goes into the best peer's."""
    peers = [figure for engine, figure in figures.items() if engine != "treadle"]
    return min(peers) / figures["treadle"] if peers else None


def short(figure):
    return f"{figure:,.0f}" if figure >= 100 else f"{figure:.3g}"


def draw(results, path):
    from matplotlib.figure import Figure

    chart = Figure(figsize=(10, 4.4), layout="constrained")
    for axes, (title, unit, figures) in zip(chart.subplots(2, 2).flat, results, strict=False):
        ranked = sorted(figures, key=figures.get, reverse=True)
        colours = ["#c2410c" if engine == "treadle" else "#a8a29e" for engine in ranked]
        names = [ENGINES[engine][0] for engine in ranked]
        bars = axes.barh(names, [figures[engine] for engine in ranked], color=colours)
        axes.bar_label(bars, [f"{short(figures[engine])} {unit}" for engine in ranked], padding=3)
        axes.set_title(f"{title}: {lead(figures):.1f}× the next", loc="right", fontsize=10)
        axes.set_xticks([])
        axes.margins(x=0.25)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    chart.suptitle("Time taken (shorter is better)")
    chart.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--chart", default="engine-speed.svg", help="where to save the chart")
    parser.add_argument("--only", help="run just this work, such as loop or durable")
    parser.add_argument("--one", nargs=4, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        engine, work, count, folder = options.one
        asyncio.run(report_and_exit(engine, work, int(count), Path(folder)))

    print(f"Python {platform.python_version()}, {os.cpu_count()} cores, {platform.machine()}\n")
    headings = [f"{package} {version(package)}" for package, _ in ENGINES.values()]
    print(f"| work | {' | '.join(headings)} | best peer ÷ treadle |\n|---|{'--:|' * 6}")
    results = []
    for title, unit, work, count, engines in ROWS:
        if options.only in (None, work):
            figures = {engine: measure(engine, work, count) for engine in engines}
            results.append((title, unit, figures))
            cells = [f"{short(figures[e])} {unit}" if e in figures else "" for e in ENGINES]
            ratio = f"{lead(figures):.1f}×" if len(figures) > 1 else ""
            print(f"| {title} | {' | '.join(cells)} | {ratio} |", flush=True)
    if not options.only:
        loop, *_, brief, long = (figures for _, _, figures in results)
        print(f"\nA step in a loop: {loop['llama_index'] / loop['treadle']:.0f}× LlamaIndex.")
        print(f"Resuming 100,000 steps costs {long['treadle'] / brief['treadle']:.1f}× 1,000.")
        draw(results[:CHARTED], options.chart)
        print(f"The chart is in {options.chart}.")


if __name__ == "__main__":
    main()

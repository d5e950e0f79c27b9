"""pydantic-graph, which keeps runs in memory, with its instrumentation off."""

from dataclasses import dataclass
from itertools import pairwise

from pydantic_graph import (
    BaseNode,
    End,
    GraphBuilder,
    GraphRunContext,
    StepContext,
    reduce_list_append,
)


def _builder():
    return GraphBuilder(input_type=int, output_type=int, auto_instrument=False)


async def _add_one(ctx: StepContext[None, None, int]) -> int:
    return ctx.inputs + 1


@dataclass
class Count(BaseNode[None, None, int]):
    left: int
    n: int = 1

    async def run(self, ctx: GraphRunContext) -> "Count | End[int]":
        return Count(self.left - 1, self.n + 1) if self.left > 1 else End(self.n)


def loop(steps, folder):
    """As nodes that return the next, which is twice as fast as a step with a decision."""
    g = GraphBuilder(input_type=Count, output_type=int, auto_instrument=False)
    g.add(g.node(Count), g.edge_from(g.start_node).to(Count))
    graph = g.build()

    async def work():
        assert await graph.run(inputs=Count(steps)) == steps

    return work


def three_steps(runs, folder):
    g = _builder()
    nodes = [g.start_node, *(g.step(_add_one, node_id=name) for name in "abc"), g.end_node]
    g.add(*(g.edge_from(one).to(other) for one, other in pairwise(nodes)))
    graph = g.build()

    async def work():
        for _ in range(runs):
            assert await graph.run(inputs=0) == 3

    return work


def fan_out(width, folder):
    g = _builder()

    @g.step
    async def split(ctx: StepContext[None, None, int]) -> list[int]:
        return list(range(ctx.inputs))

    @g.step
    async def double(ctx: StepContext[None, None, int]) -> int:
        return 2 * ctx.inputs

    @g.step
    async def total(ctx: StepContext[None, None, list[int]]) -> int:
        return sum(ctx.inputs)

    join = g.join(reduce_list_append, initial_factory=list)
    g.add(
        g.edge_from(g.start_node).to(split),
        g.edge_from(split).map().to(double),
        g.edge_from(double).to(join),
        g.edge_from(join).to(total),
        g.edge_from(total).to(g.end_node),
    )
    graph = g.build()

    async def work():
        assert await graph.run(inputs=width) == width * (width - 1)

    return work


send_and_collect = fan_out  # its one way

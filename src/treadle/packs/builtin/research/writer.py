"""WriteAgent: writes from the notes alone, after a person's review if one is wanted."""

from functools import partial
from typing import Any

from treadle import (
    Answerer,
    ChatRequest,
    Context,
    FunctionAgent,
    HumanResponseEvent,
    VectorStoreIndex,
)

from .report import DECLINED, NOT_FOUND, Drafting, ReviewRequest
from .researcher import passages_for
from .summary import summarized


def write_agent(answerer: Answerer, index: VectorStoreIndex, review: bool) -> FunctionAgent:
    """The agent. It keeps its answer in the run's store as `checked`, with the notes cited."""

    async def from_the_notes(ctx: Context[Any], _: ChatRequest) -> str:
        overview, guidance = await ctx.store.get("overview", None), ""
        if not (notes := overview.notes if overview else await ctx.store.get("notes", [])):
            return NOT_FOUND
        if review:
            request = ReviewRequest(notes=[note.cited_as(n) for n, note in enumerate(notes, 1)])
            reply = await ctx.wait_for_event(HumanResponseEvent, waiter_event=request, timeout=None)
            said = str(reply.get("response", "")).strip()
            word = said.casefold().rstrip(".!")
            if word in ("n", "no"):
                await ctx.store.set("declined", True)
                return DECLINED
            guidance = "" if word in ("y", "yes", "ok") else said
        if overview:
            found = await summarized(ctx, answerer, overview, guidance)
        else:
            found = await answerer.answer(
                ctx.store["question"],
                notes,
                await ctx.store.get("kind", "fact"),
                guidance=guidance,
                on_draft=lambda delta: ctx.write_event_to_stream(Drafting(delta=delta)),
                search=None if review else partial(passages_for, answerer, index, ctx),
            )
        await ctx.store.set("checked", found)
        return found.text or NOT_FOUND

    return FunctionAgent(
        name="WriteAgent",
        description="Writes the answer from the notes.",
        llm=answerer.llm,
        can_handoff_to=[],
        before_turn=from_the_notes,
    )

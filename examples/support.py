"""A support assistant for two companies, which searches only the caller's own help pages.

    python examples/support.py

It speaks AG-UI, OpenAI's chat completions and MCP, beside treadle's own routes. Each conversation
outlasts a crash, and so does a refund that waits for approval.
"""

import asyncio

from treadle import (
    Caller,
    Context,
    Document,
    FunctionAgent,
    FunctionTool,
    Recall,
    RetrieverTool,
    VectorStoreIndex,
    WorkflowServer,
)

KEYS = {  # in a real product, these come from your sign-in system
    "Bearer ann-key": Caller("ann", tenant="acme"),
    "Bearer bob-key": Caller("bob", tenant="globex"),
    "Bearer staff-key": Caller("staff", is_operator=True),
}
PAGES = [
    Document(text="Acme refunds any anvil within 30 days.", metadata={"tenant": "acme"}),
    Document(text="Globex refunds hammocks within 5 days.", metadata={"tenant": "globex"}),
]


def authorize(request, action, run):
    return KEYS.get(request.headers.get("authorization"))


def pay_back(tenant, order, idempotency_key):
    print(f"Refunding {order} of {tenant}, once for the key {idempotency_key}", flush=True)


async def refund(ctx: Context, order: str) -> str:
    """Refund an order."""
    await ctx.call(pay_back, ctx.caller.tenant, order)
    return f"Refunded {order}."


def make_server(llm=None, journal="support.db"):
    pages = VectorStoreIndex.from_documents(PAGES).as_retriever()
    agent = FunctionAgent(
        description="Answers a customer's questions, and refunds orders.",
        system_prompt="You are a support assistant. Search the help pages before you answer.",
        llm=llm,
        tools=[
            RetrieverTool.from_defaults(pages, "search", "Search the help.", claims=["tenant"]),
            FunctionTool.from_defaults(refund, requires_approval=True, approval_timeout=86_400),
        ],
        recall=Recall(facts=True),
    )
    server = WorkflowServer(journal, authorize=authorize)
    server.add_workflow("support", agent)
    return server


if __name__ == "__main__":
    print("Serving at http://127.0.0.1:8000")
    asyncio.run(make_server().serve())

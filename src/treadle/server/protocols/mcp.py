"""MCP, in which each served name is a tool. It keeps no state, so any server can take a request.

A question goes to the client's user as an elicitation. Where the client has none, the model is told
that the run waits: it is never let answer for the person.
"""

from contextlib import aclosing
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from fastapi import APIRouter, Response
from starlette.types import Receive, Scope, Send

from treadle.journal.protocol import RunInfo
from treadle.runs.follow import Streamed
from treadle.server import shapes
from treadle.server.calls import Call, Calling
from treadle.server.contract import Contract, checked, schema_of
from treadle.server.protocols import turns

if TYPE_CHECKING:  # it takes a second to load
    from mcp import types
    from mcp.server.context import ServerRequestContext

_OWN_FIELDS = {
    "session_id": "Give the same one again to go on with a conversation.",
    "run_id": "Give the same one with the same arguments to get that run's result, and start none.",
}
_VERSION = version("treadle")
_ASKS_BY_RESULT = "2026-07-28"  # the version from which a question needs no open connection

router = APIRouter(include_in_schema=False)


@router.api_route("/mcp", methods=["GET", "POST", "DELETE"])
async def mcp(call: Call) -> Response:
    await call.who("list")
    await call.raw()
    return _Exchange(call)


class _Exchange(Response):
    """One request, which the SDK reads and answers."""

    def __init__(self, call: Calling) -> None:
        super().__init__()
        self._call = call

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        from mcp.server.lowlevel import Server
        from mcp.server.streamable_http_manager import StreamableHTTPSessionManager

        server: Server[Any] = Server(
            "treadle", version=_VERSION, on_list_tools=self._tools, on_call_tool=self._run
        )
        most = self._call.request.app.max_body_bytes
        manager = StreamableHTTPSessionManager(server, stateless=True, max_request_body_size=most)
        async with manager.run():
            await manager.handle_request(scope, self._call.replayed(), send)

    async def _tools(self, *_: object) -> "types.ListToolsResult":
        from mcp import types

        return types.ListToolsResult(
            tools=[
                types.Tool(
                    name=each.name, description=each.description or None, input_schema=_schema(each)
                )
                for each in self._call.service.contracts.values()
            ]
        )

    async def _run(
        self, context: "ServerRequestContext[Any]", asked: "types.CallToolRequestParams"
    ) -> "types.CallToolResult | types.InputRequiredResult":
        from mcp import types

        try:
            run, after = await self._begin(asked)
        except turns.REFUSALS as error:
            return _result(turns.refusal(error)[1], is_error=True)
        async with aclosing(turns.unfold(self._call, run, after)) as events:
            async for event in events:
                if isinstance(event, Streamed) and event.type == "ToolCall" and not event.child:
                    await context.session.report_progress(
                        event.number, None, event.data["tool_name"]
                    )
        rest = event
        assert isinstance(rest, turns.Rest)
        if rest.trouble:
            return _result(rest.trouble, is_error=True)
        if not rest.questions:
            result = rest.run["result"]
            return _result(turns.text_of(result), result if isinstance(result, dict) else None)
        question, client = rest.questions[0], context.session.client_capabilities
        if context.protocol_version >= _ASKS_BY_RESULT and client and client.elicitation:
            form = types.ElicitRequestFormParams(
                message=question["text"], requested_schema=turns.schema_of(question)
            )
            requests: Any = {"answer": types.ElicitRequest(params=form)}
            return types.InputRequiredResult(
                input_requests=requests, request_state=turns.bookmark(rest)
            )
        waiting = {"status": "waiting", "run_id": run.run_id, "question_id": question["id"]}
        return _result(
            f"This waits for a person to answer: {question['text']} They can do so on the server's "
            f"page. Then call this again with the same arguments and run_id={run.run_id!r}.",
            waiting,
        )

    async def _begin(self, asked: "types.CallToolRequestParams") -> tuple[RunInfo, int]:
        from mcp import types

        if asked.request_state:
            run_id, question_id, after = turns.bookmarked(asked.request_state)
            reply = (asked.input_responses or {}).get("answer")
            if not isinstance(reply, types.ElicitResult):
                return (await self._call.reach(run_id.replace("%", "%25"), "read"))[1], after
            given = reply.content if reply.action == "accept" else "no"
            return await turns.answer(self._call, run_id, question_id, given), after
        contract, given = self._call.service.contract(asked.name), dict(asked.arguments or {})
        names = _OWN_FIELDS.keys() - contract.graph.start.model_fields.keys()
        ids = {name: given.pop(name) for name in names if name in given}
        return await self._call.start(
            asked.name, checked(shapes.Start, {**ids, "input": given}, "body")
        ), 0


def _schema(contract: Contract) -> dict[str, Any]:
    """The input's schema. An agent's is its message alone, which is all that a model should
    give."""
    schema = contract.input_schema(schema_of(contract.graph.start))
    if contract.is_agent:
        schema = {
            "type": "object",
            "properties": {"user_msg": {"type": "string"}},
            "required": ["user_msg"],
        }
    own = {name: {"type": "string", "description": said} for name, said in _OWN_FIELDS.items()}
    return {**schema, "type": "object", "properties": own | schema.get("properties", {})}


def _result(text: str, data: Any = None, *, is_error: bool = False) -> "types.CallToolResult":
    from mcp import types

    content: list[Any] = [types.TextContent(text=text)]
    return types.CallToolResult(content=content, structured_content=data, is_error=is_error)

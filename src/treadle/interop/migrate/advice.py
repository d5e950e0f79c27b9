"""This table says what to use in place of the LlamaIndex names that treadle lacks."""

import re

# By a pattern of `module:name`. The first that matches is given.
_ADVICE = {
    r".*:(\w*KeywordTableIndex|BM25Retriever)": (
        'Use a VectorStoreIndex, with as_retriever(vector_store_query_mode="keyword")'
    ),
    r".*:(OpenAIAgent\w*|AgentRunner|\w+AgentWorker|FunctionCallingAgent)": (
        "Use FunctionAgent or ReActAgent, and `await agent.run(message, memory=memory)`"
    ),
    r".*:(ReAct(ChatFormatter|OutputParser)|\w+ReasoningStep)": (
        "Use ReActAgent, or pass the formatter's messages to from_llama_index"
    ),
    r".*:\w*(Context|Question)ChatEngine": "Use index.as_chat_engine(chat_mode=...)",
    r".*:(WorkflowCheckpointer|DBOSRuntime)": 'Use Workflow(journal="runs.db")',
    r".*:(set_global_handler|LlamaIndexOpenTelemetry)|.*\.instrumentation\b.*": (
        "Use OpenTelemetryHandler, or a callback handler of your own"
    ),
    r".*:BatchEvalRunner": "Gather the evaluators' calls with run_jobs, or use `treadle eval`",
    r".*:\w+Evaluator": (
        "Use FaithfulnessEvaluator or CorrectnessEvaluator, or give it a model of LlamaIndex's"
    ),
    r"(?!.*instrumentation).*:\w+Event": (
        "treadle can't send or take it, so declare a class with the same fields on treadle's Event"
    ),
    r".*:LlamaDebugHandler": "Use TokenCountingHandler, or a BaseCallbackHandler of your own",
    r".*:(SimpleComposableMemory|ChatSummaryMemoryBuffer|VectorMemory|\w+ChatStore)": (
        "Use Memory, with recall, memory_blocks or async_database_uri"
    ),
    r".*:LlamaIndexServer": "Use WorkflowServer, or `treadle serve`",
    r".*:WorkflowClient": "treadle.WorkflowClient has other methods, for treadle's server",
    r"llama_index.*:\w+(QueryEngine|Retriever|NodeParser|Postprocessor|Rerank)|.*\.extractors.*": (
        "Build it from LlamaIndex's own parts, and pass it to from_llama_index"
    ),
}
_FOR_MEMBERS = {
    r"\w*Agent\w*:(from_tools|from_llm|a?(stream_)?chat|a?query)": (
        "Make the agent with tools=[...], and `await agent.run(...)`"
    ),
    r"Context:[gs]et": "Use ctx.store.get and ctx.store.set",
    r".*:(formatted|use_async|cache_folder)": "Leave it out",
    r".*:service_context": "Set Settings.llm and Settings.embed_model",
    r".*:callback_manager": "Set Settings.callback_manager",
    r"chat_mode:.*": "Leave it out, or give a FunctionAgent a QueryEngineTool",
}


def advice(module: str, name: str, reason: str) -> str | None:
    """A sentence, with no full stop, on doing without one of LlamaIndex's names."""
    path = f"{module}:{name}"
    is_member = reason in ("keyword", "attribute", "value")
    table = _ADVICE if reason == "missing" else _FOR_MEMBERS if is_member else {}
    return next((text for pattern, text in table.items() if re.fullmatch(pattern, path)), None)

"""This module decides what each LlamaIndex name becomes. treadle's are read from `__all__`."""

import re
from importlib import import_module
from typing import NamedTuple

PACKAGES = ("llama_index", "llama_agents", "llama_parse", "llama_cloud_services", "workflows")
MENTION = re.compile("|".join(PACKAGES))

_LLAMA = r"llama_index(\.core|\.legacy)?"
_WORKFLOWS = r"(llama_agents\.)?workflows"
_ENGINE = "collect context decorators errors events handler resource retry_policy testing types"
_ENGINE_MODULES = f"{_ENGINE} server workflow".replace(" ", "|")

# Before 0.10 the core had no `.core`. Integrations have since moved in beside its modules, so
# these are named one by one.
_OLD_MODULES = (
    "async_utils chat_engine composability prompts query_engine response response_synthesizers "
    "schema service_context text_splitter types "
    "evaluation.correctness evaluation.faithfulness evaluation.retrieval.evaluator "
    "agent.react callbacks.token_counting embeddings.mock_embed_model indices.composability "
    "indices.list indices.loading indices.postprocessor indices.prompt_helper indices.query "
    "indices.service_context indices.vector_store ingestion.pipeline llms.custom llms.llm "
    "memory.chat_memory_buffer node_parser.interface node_parser.simple node_parser.text "
    "output_parsers.pydantic postprocessor.node program.llm_program readers.file.base "
    "selectors.llm_selectors selectors.pydantic_selectors storage.docstore.simple_docstore "
    "storage.storage_context tools.function_tool tools.query_engine tools.retriever_tool"
)

# Modules in which a name that treadle also has means the same thing.
_CORE = re.compile(
    rf"""
    (?!{_LLAMA}\.(bridge|instrumentation|langchain_helpers|chat_ui|voice_agents|chat_engine\.utils))
    ( llama_index\.core(\..+)?
    | {_LLAMA}(\.\w+|\.storage\.docstore)?
    | {_LLAMA}\.(\w+\.(base|base_handler|schema|types)|{_OLD_MODULES.replace(" ", "|")})(\..+)?
    | {_WORKFLOWS}(\.({_ENGINE_MODULES})(\..+)?)?
    | llama_agents\.server(\..+)?
    | llama_index\.utils\.workflow
    )""",
    re.VERBOSE,
)

# Integration packages, and the classes of theirs that treadle has itself.
_REPLACED = {
    "embeddings.google_genai": "GoogleGenAIEmbedding",
    "embeddings.huggingface": "HuggingFaceEmbedding",
    "embeddings.ollama": "OllamaEmbedding",
    "embeddings.openai": "OpenAIEmbedding",
    "llms.anthropic": "Anthropic",
    "llms.google_genai": "GoogleGenAI",
    "llms.ollama": "Ollama",
    "llms.openai": "OpenAI",
    "llms.openai_like": "OpenAILike",
    "packs.agent_search_retriever": "AgentSearchRetriever AgentSearchRetrieverPack",
    "packs.llama_guard_moderator": "LlamaGuardModeratorPack",
    "packs.llava_completion": "LlavaCompletionPack",
    "postprocessor.sbert_rerank": "SentenceTransformerRerank",
    "tools.mcp": "BasicMCPClient McpToolSpec",
}

# Further names for things that treadle has under one.
_SYNONYMS = {
    "BaseNode": "TextNode",
    "ExactMatchFilter": "MetadataFilter",
    "GPTListIndex": "SummaryIndex",
    "GPTVectorStoreIndex": "VectorStoreIndex",
    "JsonPickleSerializer": "PickleSerializer",
    "ListIndex": "SummaryIndex",
    "Prompt": "PromptTemplate",
    "PydanticMultiSelector": "LLMMultiSelector",
    "PydanticSingleSelector": "LLMSingleSelector",
    "ResponseEvaluator": "FaithfulnessEvaluator",
    "SimpleNodeParser": "SentenceSplitter",
}

_PYDANTIC_MODULES = {"FieldInfo": "pydantic.fields", "JsonSchemaValue": "pydantic.json_schema"}

# The classes that `from_llama_index` takes. Nothing is imported, so their names must tell: their
# packages also export settings, clients and enums. Only LLMs have no common ending. Parsers and
# postprocessors are among them only if they need no model, store or relationship of LlamaIndex's.
_ADAPTABLE = re.compile(
    rf"""
      {_LLAMA}\.vector_stores[\w.]*:\w*(Store|Search|Vector|DB|Db)
    | {_LLAMA}\.embeddings[\w.]*:\w*(Embeddings?|EmbeddingModel|Embedder)
    | {_LLAMA}\.readers[\w.]*:\w*(Reader|Loader|Parser?)
    | {_LLAMA}\.tools[\w.]*:\w*(Tool|Spec)
    | {_LLAMA}\.(node_parser|text_splitter)[\w.]*:
      (TokenTextSplitter|CodeSplitter|(HTML|JSON|Langchain|SentenceWindow)NodeParser)
    | {_LLAMA}\.postprocessor[\w.]*:
      (KeywordNodePostprocessor|LongContextReorder|MetadataReplacementPostProcessor
      | (?!\w*(LLM|GPT))\w+(Rerank|Reranker))
    | llama_(parse|cloud_services)[\w.]*:LlamaParse
    | llama_index\.core\.llms[\w.]*:\w+LLM
    | llama_index(\.legacy)?\.llms(\.(?!base|types)\w+(\.base)?)?:(?![A-Z_]+_[A-Z_]+$)\w+
      (?<!Block)(?<!Config)(?<!Error)(?<!Gen)(?<!Message)(?<!Metadata)(?<!Response)(?<!Role)
      (?<!Settings)(?<!Call)(?<!Type)
    """,
    re.VERBOSE,
)


class Place(NamedTuple):
    """Where to import something from, and its name there."""

    module: str
    name: str


def is_llama_index(module: str) -> bool:
    """Whether LlamaIndex has this module. Many projects have a `workflows` with other modules."""
    if module.startswith("workflows."):
        others = "client|plugins|protocol|representation|runtime|utils"
        return bool(re.match(rf"workflows\.({_ENGINE_MODULES}|{others})\b", module))
    return module.partition(".")[0] in PACKAGES


def new_module(module: str) -> str | None:
    """The module that takes over from one of LlamaIndex's, if any does."""
    if re.fullmatch(rf"{_LLAMA}\.bridge\.pydantic", module):
        return "pydantic"
    if not _CORE.fullmatch(module):
        return "treadle" if _integration(module) in _REPLACED else None
    if module.endswith(".retry_policy"):
        return "treadle.retry"
    return "treadle.testing" if re.match(rf"{_WORKFLOWS}\.testing", module) else "treadle"


def new_place(module: str, name: str) -> Place | None:
    """What takes over from `name` of one of LlamaIndex's modules, if anything does."""
    home = new_module(module)
    if home == "pydantic" and name in _PYDANTIC_MODULES:
        return Place(_PYDANTIC_MODULES[name], name)
    if home == "treadle" and not _CORE.fullmatch(module):
        return Place(home, name) if name in _REPLACED[_integration(module)].split() else None
    for candidate in (home, home.partition(".")[0]) if home else ():
        for spelling in (name, _SYNONYMS.get(name)):
            if spelling and spelling in import_module(candidate).__all__:
                return Place(candidate, spelling)
    return None


def is_adaptable(module: str, name: str) -> bool:
    """Whether this is a class whose objects work in treadle once they are wrapped."""
    return name[0].isupper() and bool(_ADAPTABLE.fullmatch(f"{module}:{name}"))


def _integration(module: str) -> str:
    return re.sub(rf"^{_LLAMA}\.|\.(base|client)$", "", module)

"""Durable agent workflows over your own documents.

The names in `__all__` are the public surface, with `treadle.retry` and `treadle.testing`. Each
loads on first use, so a program pays only for the layers that it touches.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from treadle.agents.approval import ApprovalRequiredEvent as ApprovalRequiredEvent
    from treadle.agents.asking import AgentTool as AgentTool
    from treadle.agents.asking import QueryEngineTool as QueryEngineTool
    from treadle.agents.asking import RetrieverTool as RetrieverTool
    from treadle.agents.events import AgentInput as AgentInput
    from treadle.agents.events import AgentOutput as AgentOutput
    from treadle.agents.events import AgentStream as AgentStream
    from treadle.agents.events import ToolCall as ToolCall
    from treadle.agents.events import ToolCallResult as ToolCallResult
    from treadle.agents.function import FunctionAgent as FunctionAgent
    from treadle.agents.function_tool import FunctionTool as FunctionTool
    from treadle.agents.limits import Limits as Limits
    from treadle.agents.mcp_client import BasicMCPClient as BasicMCPClient
    from treadle.agents.mcp_tools import McpToolSpec as McpToolSpec
    from treadle.agents.memory import ChatMemoryBuffer as ChatMemoryBuffer
    from treadle.agents.memory import Memory as Memory
    from treadle.agents.react import ReActAgent as ReActAgent
    from treadle.agents.team import AgentWorkflow as AgentWorkflow
    from treadle.agents.tools import BaseTool as BaseTool
    from treadle.agents.tools import ToolMetadata as ToolMetadata
    from treadle.agents.tools import ToolOutput as ToolOutput
    from treadle.evaluation.evaluators import CorrectnessEvaluator as CorrectnessEvaluator
    from treadle.evaluation.evaluators import EvaluationResult as EvaluationResult
    from treadle.evaluation.evaluators import FaithfulnessEvaluator as FaithfulnessEvaluator
    from treadle.evaluation.evaluators import RetrieverEvaluator as RetrieverEvaluator
    from treadle.interop.adapt import from_llama_index as from_llama_index
    from treadle.models.custom import CustomLLM as CustomLLM
    from treadle.models.custom import llm_completion_callback as llm_completion_callback
    from treadle.models.embeddings import BaseEmbedding as BaseEmbedding
    from treadle.models.embeddings import MockEmbedding as MockEmbedding
    from treadle.models.llm import LLM as LLM
    from treadle.models.llm import FunctionCallingLLM as FunctionCallingLLM
    from treadle.models.messages import ChatMessage as ChatMessage
    from treadle.models.messages import ChatRequest as ChatRequest
    from treadle.models.messages import ChatResponse as ChatResponse
    from treadle.models.messages import CompletionResponse as CompletionResponse
    from treadle.models.messages import CompletionResponseGen as CompletionResponseGen
    from treadle.models.messages import ImageBlock as ImageBlock
    from treadle.models.messages import LLMMetadata as LLMMetadata
    from treadle.models.messages import MessageRole as MessageRole
    from treadle.models.messages import ReplyChunk as ReplyChunk
    from treadle.models.messages import TextBlock as TextBlock
    from treadle.models.messages import ToolSelection as ToolSelection
    from treadle.models.messages import ToolSpec as ToolSpec
    from treadle.models.messages import Usage as Usage
    from treadle.models.messages import WebCitation as WebCitation
    from treadle.models.parsers import BaseOutputParser as BaseOutputParser
    from treadle.models.parsers import PydanticOutputParser as PydanticOutputParser
    from treadle.models.programs import BasePydanticProgram as BasePydanticProgram
    from treadle.models.programs import FunctionCallingProgram as FunctionCallingProgram
    from treadle.models.programs import LLMTextCompletionProgram as LLMTextCompletionProgram
    from treadle.models.prompt_helper import PromptHelper as PromptHelper
    from treadle.models.prompts import BasePromptTemplate as BasePromptTemplate
    from treadle.models.prompts import ChatPromptTemplate as ChatPromptTemplate
    from treadle.models.prompts import PromptTemplate as PromptTemplate
    from treadle.models.providers.anthropic import Anthropic as Anthropic
    from treadle.models.providers.gemini import GoogleGenAI as GoogleGenAI
    from treadle.models.providers.gemini_embedding import (
        GoogleGenAIEmbedding as GoogleGenAIEmbedding,
    )
    from treadle.models.providers.local import LocalLLM as LocalLLM
    from treadle.models.providers.ollama import Ollama as Ollama
    from treadle.models.providers.ollama import OllamaEmbedding as OllamaEmbedding
    from treadle.models.providers.onnx import HuggingFaceEmbedding as HuggingFaceEmbedding
    from treadle.models.providers.openai import OpenAI as OpenAI
    from treadle.models.providers.openai import OpenAIEmbedding as OpenAIEmbedding
    from treadle.models.providers.openai import OpenAILike as OpenAILike
    from treadle.packs.base import BaseLlamaPack as BaseLlamaPack
    from treadle.packs.builtin.agent_search import AgentSearchRetriever as AgentSearchRetriever
    from treadle.packs.builtin.agent_search import (
        AgentSearchRetrieverPack as AgentSearchRetrieverPack,
    )
    from treadle.packs.builtin.agent_search import WebSearchError as WebSearchError
    from treadle.packs.builtin.llama_guard import LlamaGuardModeratorPack as LlamaGuardModeratorPack
    from treadle.packs.builtin.llava import LlavaCompletionPack as LlavaCompletionPack
    from treadle.packs.builtin.research import ResearchPack as ResearchPack
    from treadle.packs.download import download_integration as download_integration
    from treadle.packs.download import download_llama_pack as download_llama_pack
    from treadle.retrieval.answers.answerer import Answerer as Answerer
    from treadle.retrieval.answers.arithmetic import calculate as calculate
    from treadle.retrieval.answers.checking import Finding as Finding
    from treadle.retrieval.answers.engine import ResearchEngine as ResearchEngine
    from treadle.retrieval.answers.evidence import EvidenceRetriever as EvidenceRetriever
    from treadle.retrieval.answers.tables import Tables as Tables
    from treadle.retrieval.base import BaseIndex as BaseIndex
    from treadle.retrieval.chat import BaseChatEngine as BaseChatEngine
    from treadle.retrieval.chat import ChatMode as ChatMode
    from treadle.retrieval.citations import cite as cite
    from treadle.retrieval.docstore import SimpleDocumentStore as SimpleDocumentStore
    from treadle.retrieval.engines import BaseQueryEngine as BaseQueryEngine
    from treadle.retrieval.engines import CustomQueryEngine as CustomQueryEngine
    from treadle.retrieval.engines import RetrieverQueryEngine as RetrieverQueryEngine
    from treadle.retrieval.filters import FilterCondition as FilterCondition
    from treadle.retrieval.filters import FilterOperator as FilterOperator
    from treadle.retrieval.filters import MetadataFilter as MetadataFilter
    from treadle.retrieval.filters import MetadataFilters as MetadataFilters
    from treadle.retrieval.graph import ComposableGraph as ComposableGraph
    from treadle.retrieval.index import VectorStoreIndex as VectorStoreIndex
    from treadle.retrieval.index import load_index_from_storage as load_index_from_storage
    from treadle.retrieval.node_parser import NodeParser as NodeParser
    from treadle.retrieval.node_parser import TransformComponent as TransformComponent
    from treadle.retrieval.nodes import Document as Document
    from treadle.retrieval.nodes import MetadataMode as MetadataMode
    from treadle.retrieval.nodes import NodeRelationship as NodeRelationship
    from treadle.retrieval.nodes import NodeWithScore as NodeWithScore
    from treadle.retrieval.nodes import QueryBundle as QueryBundle
    from treadle.retrieval.nodes import TextNode as TextNode
    from treadle.retrieval.passages import Citation as Citation
    from treadle.retrieval.passages import Passage as Passage
    from treadle.retrieval.pipeline import IngestionPipeline as IngestionPipeline
    from treadle.retrieval.postprocessors import BaseNodePostprocessor as BaseNodePostprocessor
    from treadle.retrieval.postprocessors import SimilarityPostprocessor as SimilarityPostprocessor
    from treadle.retrieval.qa_summary import (
        QASummaryQueryEngineBuilder as QASummaryQueryEngineBuilder,
    )
    from treadle.retrieval.readers.base import BaseReader as BaseReader
    from treadle.retrieval.readers.directory import SimpleDirectoryReader as SimpleDirectoryReader
    from treadle.retrieval.rerank import LLMRerank as LLMRerank
    from treadle.retrieval.rerank import SentenceTransformerRerank as SentenceTransformerRerank
    from treadle.retrieval.responses import Response as Response
    from treadle.retrieval.responses import StreamingResponse as StreamingResponse
    from treadle.retrieval.retrievers import BaseRetriever as BaseRetriever
    from treadle.retrieval.retrievers import VectorIndexRetriever as VectorIndexRetriever
    from treadle.retrieval.retrievers import VectorStoreQueryMode as VectorStoreQueryMode
    from treadle.retrieval.router import RouterQueryEngine as RouterQueryEngine
    from treadle.retrieval.selectors import LLMMultiSelector as LLMMultiSelector
    from treadle.retrieval.selectors import LLMSingleSelector as LLMSingleSelector
    from treadle.retrieval.splitter import SentenceSplitter as SentenceSplitter
    from treadle.retrieval.storage import StorageContext as StorageContext
    from treadle.retrieval.summary import SummaryIndex as SummaryIndex
    from treadle.retrieval.synthesis import BaseSynthesizer as BaseSynthesizer
    from treadle.retrieval.synthesis import CompactAndRefine as CompactAndRefine
    from treadle.retrieval.synthesis import Refine as Refine
    from treadle.retrieval.synthesis import ResponseMode as ResponseMode
    from treadle.retrieval.synthesis import TreeSummarize as TreeSummarize
    from treadle.retrieval.synthesis import get_response_synthesizer as get_response_synthesizer
    from treadle.retrieval.vector_store import VectorStore as VectorStore
    from treadle.retrieval.vector_store import VectorStoreQuery as VectorStoreQuery
    from treadle.retrieval.vector_store import VectorStoreQueryResult as VectorStoreQueryResult
    from treadle.retrieval.wording import Wording as Wording
    from treadle.server.client import RemoteHandler as RemoteHandler
    from treadle.server.client import WorkflowClient as WorkflowClient
    from treadle.server.server import WorkflowServer as WorkflowServer
    from treadle.server.shapes import ServedRun as ServedRun
    from treadle.support.callbacks import BaseCallbackHandler as BaseCallbackHandler
    from treadle.support.callbacks import CallbackManager as CallbackManager
    from treadle.support.callbacks import CBEventType as CBEventType
    from treadle.support.callbacks import EventPayload as EventPayload
    from treadle.support.concurrency import Thread as Thread
    from treadle.support.concurrency import asyncio_run as asyncio_run
    from treadle.support.errors import ContextOverflowError as ContextOverflowError
    from treadle.support.errors import ContextSerdeError as ContextSerdeError
    from treadle.support.errors import ContextStateError as ContextStateError
    from treadle.support.errors import InputError as InputError
    from treadle.support.errors import InstallError as InstallError
    from treadle.support.errors import JournalError as JournalError
    from treadle.support.errors import MissingExtraError as MissingExtraError
    from treadle.support.errors import ModelAuthError as ModelAuthError
    from treadle.support.errors import ModelError as ModelError
    from treadle.support.errors import ModelUnavailableError as ModelUnavailableError
    from treadle.support.errors import RateLimitError as RateLimitError
    from treadle.support.errors import RefusalError as RefusalError
    from treadle.support.errors import RemoteError as RemoteError
    from treadle.support.errors import ReplayError as ReplayError
    from treadle.support.errors import ReplyCutOffError as ReplyCutOffError
    from treadle.support.errors import RunOwnedError as RunOwnedError
    from treadle.support.errors import StateConflict as StateConflict
    from treadle.support.errors import StructuredOutputError as StructuredOutputError
    from treadle.support.errors import TreadleError as TreadleError
    from treadle.support.errors import WorkflowCancelledByUser as WorkflowCancelledByUser
    from treadle.support.errors import WorkflowConfigurationError as WorkflowConfigurationError
    from treadle.support.errors import WorkflowError as WorkflowError
    from treadle.support.errors import WorkflowRuntimeError as WorkflowRuntimeError
    from treadle.support.errors import WorkflowTimeoutError as WorkflowTimeoutError
    from treadle.support.errors import WorkflowValidationError as WorkflowValidationError
    from treadle.support.jobs import batch_gather as batch_gather
    from treadle.support.jobs import run_async_tasks as run_async_tasks
    from treadle.support.jobs import run_jobs as run_jobs
    from treadle.support.otel import OpenTelemetryHandler as OpenTelemetryHandler
    from treadle.support.settings import ServiceContext as ServiceContext
    from treadle.support.settings import Settings as Settings
    from treadle.support.token_counter import TokenCountingHandler as TokenCountingHandler
    from treadle.workflow.context import Context as Context
    from treadle.workflow.context import RetryInfo as RetryInfo
    from treadle.workflow.events import Event as Event
    from treadle.workflow.events import HumanResponseEvent as HumanResponseEvent
    from treadle.workflow.events import InputRequiredEvent as InputRequiredEvent
    from treadle.workflow.events import StartEvent as StartEvent
    from treadle.workflow.events import StepFailedEvent as StepFailedEvent
    from treadle.workflow.events import StepState as StepState
    from treadle.workflow.events import StepStateChanged as StepStateChanged
    from treadle.workflow.events import StopEvent as StopEvent
    from treadle.workflow.events import WorkflowCancelledEvent as WorkflowCancelledEvent
    from treadle.workflow.events import WorkflowFailedEvent as WorkflowFailedEvent
    from treadle.workflow.events import WorkflowTimedOutEvent as WorkflowTimedOutEvent
    from treadle.workflow.handler import WorkflowHandler as WorkflowHandler
    from treadle.workflow.picture import draw_all_possible_flows as draw_all_possible_flows
    from treadle.workflow.picture import draw_most_recent_execution as draw_most_recent_execution
    from treadle.workflow.resources import Resource as Resource
    from treadle.workflow.resources import ResourceConfig as ResourceConfig
    from treadle.workflow.serializers import JsonSerializer as JsonSerializer
    from treadle.workflow.serializers import PickleSerializer as PickleSerializer
    from treadle.workflow.state import DictState as DictState
    from treadle.workflow.step import All as All
    from treadle.workflow.step import Collect as Collect
    from treadle.workflow.step import Take as Take
    from treadle.workflow.step import catch_error as catch_error
    from treadle.workflow.step import step as step
    from treadle.workflow.workflow import Workflow as Workflow

_NAMES = {
    "agents.approval": "ApprovalRequiredEvent",
    "agents.asking": "AgentTool QueryEngineTool RetrieverTool",
    "agents.events": "AgentInput AgentOutput AgentStream ToolCall ToolCallResult",
    "agents.function": "FunctionAgent",
    "agents.function_tool": "FunctionTool",
    "agents.limits": "Limits",
    "agents.mcp_client": "BasicMCPClient",
    "agents.mcp_tools": "McpToolSpec",
    "agents.memory": "ChatMemoryBuffer Memory",
    "agents.react": "ReActAgent",
    "agents.team": "AgentWorkflow",
    "agents.tools": "BaseTool ToolMetadata ToolOutput",
    "evaluation.evaluators": (
        "CorrectnessEvaluator EvaluationResult FaithfulnessEvaluator RetrieverEvaluator"
    ),
    "interop.adapt": "from_llama_index",
    "models.custom": "CustomLLM llm_completion_callback",
    "models.embeddings": "BaseEmbedding MockEmbedding",
    "models.llm": "FunctionCallingLLM LLM",
    "models.messages": (
        "ChatMessage ChatRequest ChatResponse CompletionResponse CompletionResponseGen ImageBlock "
        "LLMMetadata MessageRole ReplyChunk TextBlock ToolSelection ToolSpec Usage WebCitation"
    ),
    "models.parsers": "BaseOutputParser PydanticOutputParser",
    "models.programs": "BasePydanticProgram FunctionCallingProgram LLMTextCompletionProgram",
    "models.prompt_helper": "PromptHelper",
    "models.prompts": "BasePromptTemplate ChatPromptTemplate PromptTemplate",
    "models.providers.anthropic": "Anthropic",
    "models.providers.gemini": "GoogleGenAI",
    "models.providers.gemini_embedding": "GoogleGenAIEmbedding",
    "models.providers.local": "LocalLLM",
    "models.providers.ollama": "Ollama OllamaEmbedding",
    "models.providers.onnx": "HuggingFaceEmbedding",
    "models.providers.openai": "OpenAI OpenAIEmbedding OpenAILike",
    "packs.base": "BaseLlamaPack",
    "packs.builtin.agent_search": "AgentSearchRetriever AgentSearchRetrieverPack WebSearchError",
    "packs.builtin.llama_guard": "LlamaGuardModeratorPack",
    "packs.builtin.llava": "LlavaCompletionPack",
    "packs.builtin.research": "ResearchPack",
    "packs.download": "download_integration download_llama_pack",
    "retrieval.answers.answerer": "Answerer",
    "retrieval.answers.arithmetic": "calculate",
    "retrieval.answers.checking": "Finding",
    "retrieval.answers.engine": "ResearchEngine",
    "retrieval.answers.evidence": "EvidenceRetriever",
    "retrieval.answers.tables": "Tables",
    "retrieval.base": "BaseIndex",
    "retrieval.chat": "BaseChatEngine ChatMode",
    "retrieval.citations": "cite",
    "retrieval.docstore": "SimpleDocumentStore",
    "retrieval.engines": "BaseQueryEngine CustomQueryEngine RetrieverQueryEngine",
    "retrieval.filters": "FilterCondition FilterOperator MetadataFilter MetadataFilters",
    "retrieval.graph": "ComposableGraph",
    "retrieval.index": "VectorStoreIndex load_index_from_storage",
    "retrieval.node_parser": "NodeParser TransformComponent",
    "retrieval.nodes": "Document MetadataMode NodeRelationship NodeWithScore QueryBundle TextNode",
    "retrieval.passages": "Citation Passage",
    "retrieval.pipeline": "IngestionPipeline",
    "retrieval.postprocessors": "BaseNodePostprocessor SimilarityPostprocessor",
    "retrieval.qa_summary": "QASummaryQueryEngineBuilder",
    "retrieval.readers.base": "BaseReader",
    "retrieval.readers.directory": "SimpleDirectoryReader",
    "retrieval.rerank": "LLMRerank SentenceTransformerRerank",
    "retrieval.responses": "Response StreamingResponse",
    "retrieval.retrievers": "BaseRetriever VectorIndexRetriever VectorStoreQueryMode",
    "retrieval.router": "RouterQueryEngine",
    "retrieval.selectors": "LLMMultiSelector LLMSingleSelector",
    "retrieval.splitter": "SentenceSplitter",
    "retrieval.storage": "StorageContext",
    "retrieval.summary": "SummaryIndex",
    "retrieval.synthesis": (
        "BaseSynthesizer CompactAndRefine Refine ResponseMode TreeSummarize "
        "get_response_synthesizer"
    ),
    "retrieval.vector_store": "VectorStore VectorStoreQuery VectorStoreQueryResult",
    "retrieval.wording": "Wording",
    "server.client": "RemoteHandler WorkflowClient",
    "server.server": "WorkflowServer",
    "server.shapes": "ServedRun",
    "support.callbacks": "BaseCallbackHandler CBEventType CallbackManager EventPayload",
    "support.concurrency": "Thread asyncio_run",
    "support.errors": (
        "ContextOverflowError ContextSerdeError ContextStateError InputError InstallError "
        "JournalError MissingExtraError ModelAuthError ModelError ModelUnavailableError "
        "RateLimitError RefusalError RemoteError ReplayError ReplyCutOffError RunOwnedError "
        "StateConflict StructuredOutputError TreadleError WorkflowCancelledByUser "
        "WorkflowConfigurationError WorkflowError WorkflowRuntimeError WorkflowTimeoutError "
        "WorkflowValidationError"
    ),
    "support.jobs": "batch_gather run_async_tasks run_jobs",
    "support.otel": "OpenTelemetryHandler",
    "support.settings": "ServiceContext Settings",
    "support.token_counter": "TokenCountingHandler",
    "workflow.context": "Context RetryInfo",
    "workflow.events": (
        "Event HumanResponseEvent InputRequiredEvent StartEvent StepFailedEvent StepState "
        "StepStateChanged StopEvent WorkflowCancelledEvent WorkflowFailedEvent "
        "WorkflowTimedOutEvent"
    ),
    "workflow.handler": "WorkflowHandler",
    "workflow.picture": "draw_all_possible_flows draw_most_recent_execution",
    "workflow.resources": "Resource ResourceConfig",
    "workflow.serializers": "JsonSerializer PickleSerializer",
    "workflow.state": "DictState",
    "workflow.step": "All Collect Take catch_error step",
    "workflow.workflow": "Workflow",
}
_HOMES = {name: module for module, names in _NAMES.items() for name in names.split()}

# Type checkers go by the imports above alone, so they flag a misspelled name and can follow `*`.
if not TYPE_CHECKING:
    __all__ = sorted(_HOMES)

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module 'treadle' has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"treadle.{_HOMES[name]}"), name)
        return value


def __dir__() -> list[str]:
    return sorted(_HOMES)

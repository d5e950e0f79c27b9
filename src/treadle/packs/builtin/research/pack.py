"""The research pack: two agents, one library, and a report."""

import os
from collections.abc import Sequence
from functools import partial
from typing import Any

from treadle import (
    LLM,
    AgentWorkflow,
    Answerer,
    BaseLlamaPack,
    BaseRetriever,
    ChatMessage,
    InputError,
    VectorStoreIndex,
    WorkflowHandler,
    asyncio_run,
)

from .citing import report
from .report import ResearchReport
from .researcher import research_agent
from .web import web_retriever, web_search
from .writer import write_agent

_LONGEST_QUESTION = 2000  # characters


class ResearchPack(BaseLlamaPack):
    """Answers questions from documents, with citations that are assigned and checked in code.

    `index_or_path` is an index, or a folder or file, which is indexed now. `llm` is a model or its
    name, by default `Settings.llm`. With a `journal`, a run continues after a crash. With `review`,
    a run streams a `ReviewRequest` and waits for the reply before it writes.

    A `guided` team gives the model one small task at a time, which a small model does
    dependably; otherwise the model searches as it likes and writes a longer report. By default, a
    `LocalLLM` is guided and no other is.

    With `web`, the team also searches the web and cites URLs. `search`, which implies `web`, is
    a provider as `AgentSearchRetriever` names one, or a retriever whose hits have a `url`. Without
    it, a `GoogleGenAI` model uses Google Search, and any other the provider in `TREADLE_SEARCH`.
    """

    def __init__(
        self,
        index_or_path: VectorStoreIndex | str | os.PathLike[str],
        llm: LLM | str | None = None,
        journal: str | os.PathLike[str] | None = None,
        review: bool = False,
        *,
        guided: bool | None = None,
        web: bool = False,
        search: BaseRetriever | str | None = None,
    ) -> None:
        model = Answerer(llm, guided=guided)  # a wrong name is refused before any indexing
        self.llm: LLM = model.llm
        web = web or search is not None
        retriever = web_retriever(self.llm, search, model.guided) if web else None
        source = index_or_path
        self.index = _indexed(source) if isinstance(source, str | os.PathLike) else source
        if not isinstance(self.index, VectorStoreIndex):
            raise InputError(
                "index_or_path is a folder, a file or treadle's VectorStoreIndex, not this "
                f"{type(source).__name__}."
            )
        self._review, self._web = review, web
        answerer = Answerer(self.llm, self.index, guided=guided)
        online = web_search(self.llm, retriever, answerer.guided) if web else None
        self._researcher = research_agent(answerer, self.index, online)
        self._writer = write_agent(answerer, self.index, review)
        self.workflow = AgentWorkflow[ResearchReport](
            [self._researcher, self._writer],
            root_agent=self._researcher.name,
            finish=partial(report, answerer),
            journal=journal,
            workflow_name="ResearchPack",
        )

    def get_modules(self) -> dict[str, Any]:
        """The `llm`, the `index`, the `workflow`, and its `research_agent` and `write_agent`."""
        return {
            "llm": self.llm,
            "index": self.index,
            "workflow": self.workflow,
            "research_agent": self._researcher,
            "write_agent": self._writer,
        }

    def start(
        self,
        question: str,
        run_id: str | None = None,
        *,
        chat_history: Sequence[ChatMessage] | None = None,
    ) -> WorkflowHandler[ResearchReport]:
        """Start a run, or continue the one with this id. Stream it, or await its report.

        An id belongs to its question, folder, `review` and `web`: with others, it is an error.
        With `chat_history`, the question may be a follow-up to those messages.
        """
        # Part of the run's input, which the journal compares. No model is sent it.
        scope = {"research": {"folder": str(self.index.folder), "review": self._review}}
        if self._web:
            scope["research"]["web"] = True
        message = ChatMessage(checked_question(question), additional_kwargs=scope)
        return self.workflow.run(
            message, chat_history=list(chat_history or ()) or None, run_id=run_id
        )

    async def arun(
        self,
        question: str,
        run_id: str | None = None,
        *,
        chat_history: Sequence[ChatMessage] | None = None,
    ) -> ResearchReport:
        """The report, with its `status`, `answer` and `citations`; `markdown()` makes it a page."""
        if self._review:
            raise InputError("A review needs its reply: use start(), and answer the ReviewRequest.")
        return await self.start(question, run_id, chat_history=chat_history)

    def run(
        self,
        question: str,
        run_id: str | None = None,
        *,
        chat_history: Sequence[ChatMessage] | None = None,
    ) -> ResearchReport:
        """`arun`, blocking."""
        return asyncio_run(self.arun(question, run_id, chat_history=chat_history))


def checked_question(question: str) -> str:
    """The question without white space around it. An empty or very long one is refused."""
    question = question.strip()
    if not 0 < len(question) <= _LONGEST_QUESTION:
        raise InputError(
            f"The question has {len(question)} characters. Ask one of 1 to {_LONGEST_QUESTION}."
        )
    return question


def _indexed(path: str | os.PathLike[str]) -> VectorStoreIndex:
    index = VectorStoreIndex.for_folder(path)
    files = index.sync(path)
    if not (files.added or files.updated or files.unchanged):
        raise InputError(f"{os.fspath(path)} holds no readable document. Name a folder that does.")
    return index

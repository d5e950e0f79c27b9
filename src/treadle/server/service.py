"""The served runs of one journal: finding, describing, starting and waiting for them."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import aclosing, asynccontextmanager, suppress
from typing import Any

import anyio
from fastapi import HTTPException

from treadle.journal.classes import find_class, former_names
from treadle.journal.family import ancestors
from treadle.journal.protocol import (
    ENDED,
    Journal,
    RunInfo,
    SessionInfo,
    UnknownRunError,
    already_ended,
)
from treadle.runs import answers, history
from treadle.runs.api import Runs
from treadle.runs.follow import Streamed, follow
from treadle.runs.questions import UNASKED, Question, open_questions
from treadle.runs.serving import hosting
from treadle.runs.serving.upkeep import Upkeep
from treadle.server import shapes
from treadle.server.contract import Contract, checking, schema_of, taken_by
from treadle.server.forking import check_values
from treadle.server.guard import invalid
from treadle.server.inspector.details import Details
from treadle.server.screening import screen
from treadle.support.concurrency import in_thread, on_loop
from treadle.support.errors import InputError, RunOwnedError, did_you_mean
from treadle.workflow.definition.base import goes_by
from treadle.workflow.definition.caller import Caller
from treadle.workflow.definition.events import Event, StartEvent
from treadle.workflow.effects.questions import is_question_id
from treadle.workflow.runtime import sessions

RETRY_AFTER = {"Retry-After": "1"}
_POLL_SECONDS = 0.5


class Service:
    """What the routes act on, from a server's start to its stop. Plain methods block."""

    def __init__(
        self,
        journal: Journal,
        contracts: Mapping[str, Contract],
        dispatcher: hosting.Dispatcher,
        upkeep: Upkeep,
        max_runs: int,
    ) -> None:
        self.runs, self._upkeep = Runs(journal), upkeep
        self.journal, self.contracts, self.dispatcher = journal, contracts, dispatcher
        self.max_runs, self.details = max_runs, Details(journal)
        self.loop = asyncio.get_running_loop()
        self.is_stopping, self._entering = False, 0
        self.knows_all_sessions = False
        self.stopped: asyncio.Future[None] = self.loop.create_future()

    async def stop(self, grace: float) -> None:
        """Let running steps finish, then let go of the callers who wait."""
        if not self.is_stopping:
            self.is_stopping = True
            try:
                await asyncio.gather(self._upkeep.stop(), self.dispatcher.stop(grace))
            finally:
                self.stopped.set_result(None)

    def contract(self, name: str) -> Contract:
        if name not in self.contracts:
            hint = did_you_mean(name[:200], self.contracts) or " Check its name."
            raise HTTPException(404, f"No workflow is served as {name!r:.200}.{hint}")
        return self.contracts[name]

    def find(self, run_id: str) -> tuple[RunInfo, RunInfo] | None:
        """A run, and the top-level run that it is or descends from, if that one is served here."""
        try:
            run = self.journal.info(shapes.addressable(run_id))
            *_, top = run, *ancestors(self.journal, run)
        except (UnknownRunError, ValueError):
            return None
        return (run, top) if top.served in self.contracts else None

    def is_discreet(self, top: RunInfo) -> bool:
        return self.contract(top.served or "").workflow.is_discreet

    def questions(self, run_id: str, top: RunInfo) -> list[Question]:
        """What the run waits for, as its callers may know it."""
        asked = open_questions(self.journal, run_id)
        return [q for q in asked if q.run_id == run_id] if self.is_discreet(top) else asked

    def serves(self, session: SessionInfo) -> bool:
        """A session that a script began can go on wherever its workflow is served."""
        if session.served:
            return session.served in self.contracts
        return any(goes_by(c.workflow, session.workflow) for c in self.contracts.values())

    def find_session(self, id_: str) -> tuple[SessionInfo | None, shapes.ServedRun]:
        """A session that is served here, and its latest run as `authorize` is shown it."""
        try:
            session = sessions.find_session(self.journal, sessions.check_session_id(id_))
        except InputError:
            session = None
        if session is None or not self.serves(session):
            return None, shapes.ServedRun(run_id=f"{id_}@", workflow="", session_id=id_)
        about = {"caller": session.caller, "session_id": id_}
        for run in self.journal.list(session=id_, limit=1):
            return session, listed(run).model_copy(update=about)
        return session, shapes.ServedRun(
            run_id=f"{id_}@", workflow=session.served or "", caller=session.caller, session_id=id_
        )

    def open_session(self, contract: Contract, id_: str, caller: str | None) -> SessionInfo | None:
        """The session with this id, or a new one. None if it is some other server's."""
        name = contract.workflow.workflow_name
        session = sessions.open_session(self.journal, id_, name, contract.name, caller)
        return session if self.serves(session) else None

    def check_room_in(self, session: SessionInfo, contract: Contract) -> None:
        """Refuse a message that the session can't take now."""
        whose = session.served or session.workflow
        if whose != contract.name and (session.served or not goes_by(contract.workflow, whose)):
            raise HTTPException(
                409, f"Session {session.id!r} is with {whose!r}. Choose another id."
            )
        sessions.check_length(self.journal, session)
        turns = sessions.open_turns(self.journal, session)
        for run in turns[:1]:
            asked = (
                self.questions(run.run_id, run)
                if run.served
                else open_questions(self.journal, run.run_id)
            )
            for question in (q for q in asked if q.is_for_a_person and not q.is_answered):
                raise HTTPException(
                    409,
                    f"Run {run.run_id!r} of this session waits for an answer to its question "
                    f"{question.id}: {question.text:.300} Answer it, or cancel that run.",
                )
        if len(turns) > sessions.MAX_QUEUED:
            detail = f"{sessions.MAX_QUEUED} messages already wait in this session."
            raise HTTPException(429, f"{detail} Try again shortly.", RETRY_AFTER)

    async def describe(self, run_id: str, top: RunInfo) -> dict[str, Any]:
        """A run as `shapes.Run` has it."""
        described: dict[str, Any] = await in_thread(self._describe, run_id, top)
        return described

    def _describe(self, run_id: str, top: RunInfo) -> dict[str, Any]:
        run = self.journal.info(run_id)
        outcome, questions = dict.fromkeys(("result", "result_type", "error")), []
        if run.status in ENDED:
            outcome = history.outcome(history.progress_of(self.journal, run_id))
        elif questions := self.questions(run_id, top):
            kinds = self._kinds(top, questions)
        asked = [
            {**q.to_json(), "schemas": {n: schema_of(kinds[n]) for n in q.answers if n in kinds}}
            for q in questions
        ]
        return {
            **listed(run).model_dump(),
            **outcome,
            "questions": asked,
        }

    def _kinds(self, top: RunInfo, questions: list[Question]) -> dict[str, type[Event]]:
        """The types that the workflow always takes, and those that these questions wait for."""
        contract = self.contract(top.served or "")
        kinds = dict(contract.events)
        for question in questions:
            found = [find_class(name, contract.graph.classes) for name in question.classes]
            if not found and question.run_id != top.run_id:
                found += taken_by(self.journal.info(question.run_id).workflow, question.answers)
            kinds |= {kind.__name__: kind for kind in found if kind and issubclass(kind, Event)}
        return {old: kind for kind in kinds.values() for old in former_names(kind)} | kinds

    def has_streamed_all(self, run: RunInfo, seen: int) -> bool:
        return (
            run.status in ENDED and history.progress_of(self.journal, run.run_id).streamed <= seen
        )

    @asynccontextmanager
    async def room(self) -> AsyncIterator[None]:
        """A place for one more run. Those still being stored count, so a burst can't overshoot."""
        ahead, self._entering = self._entering, self._entering + 1
        try:
            due = await in_thread(self.journal.backlog, list(self.contracts), time.time())
            if due + ahead >= self.max_runs:
                detail = f"The limit of {self.max_runs:,} running or queued runs is reached."
                raise HTTPException(429, f"{detail} Try again shortly.", RETRY_AFTER)
            yield
        finally:
            self._entering -= 1

    async def start(
        self,
        contract: Contract,
        run_id: str,
        event: StartEvent,
        caller: Caller | None,
        session: str | None,
        terms: hosting.Terms,
    ) -> RunInfo:
        workflow, name = contract.workflow, contract.name
        await hosting.accept(
            self.journal, workflow, name, event, run_id, caller=caller, session=session, terms=terms
        )
        return await self._woken(run_id)

    async def _woken(self, run_id: str) -> RunInfo:
        await self.dispatcher.wake(run_id)
        run: RunInfo = await in_thread(self.journal.info, run_id)
        return run

    async def send(self, run: RunInfo, top: RunInfo, sent: shapes.Send, caller: str | None) -> None:
        if due := await in_thread(self._send, run, top, sent, caller):
            await self.dispatcher.wake(due)

    def _send(
        self, run: RunInfo, top: RunInfo, sent: shapes.Send, caller: str | None
    ) -> str | None:
        data = sent.data | ({"question_id": sent.question_id} if sent.question_id else {})
        questions = self.questions(run.run_id, top)
        kinds, asked = self._kinds(top, questions), None
        if is_question_id(named := data.get("question_id")):
            asked = answers.named_question(self.journal, run.run_id, questions, str(named))
        elif sent.question_id in {question.id for question in questions}:
            del data["question_id"]  # the run has asked nothing, and only takes events
        elif sent.question_id == UNASKED:
            raise HTTPException(409, f"Run {run.run_id!r} no longer waits for an answer.")
        elif sent.question_id:
            raise invalid("This is not the id of a question.", "body", "question_id")
        if run.status in ENDED:
            raise already_ended(run.run_id, run.status)
        if (kind := kinds.get(sent.type)) is None:
            if not questions and history.progress_of(self.journal, run.run_id).has_waited:
                raise HTTPException(409, f"Run {run.run_id!r} no longer waits for an answer.")
            takes = " or ".join(kinds) or "no event"
            raise invalid(f"This run takes {takes} from outside now.", "body", "type")
        with checking(kind, data, "body", "data"):
            screen(kind, data)
            return answers.send(
                self.journal, run.run_id, kind, data, questions, asked, caller=caller
            )

    async def cancel(self, run: RunInfo, top: RunInfo) -> dict[str, Any]:
        with suppress(RunOwnedError):  # its owner is slow to react, and will find the request
            if due := await hosting.cancel(self.journal, run.run_id):
                await self.dispatcher.wake(due)
        return await self.describe(run.run_id, top)

    async def resume(self, run: RunInfo) -> RunInfo:
        if run.status != "failed" or run.parent:
            raise HTTPException(409, "Only a top-level run that has failed can be resumed.")
        if (
            run.session
            and (await in_thread(self.journal.list, session=run.session, limit=1))[0].number
            != run.number
        ):
            raise HTTPException(409, "Its session has gone on without it. Send the message again.")
        async with self.room():
            await hosting.reopen(self.journal, run.run_id)
        return await self._woken(run.run_id)

    async def fork(self, run: RunInfo, new_id: str, how: shapes.Fork) -> RunInfo:
        async with self.room():
            await in_thread(self._fork, run, new_id, how)
        return await self._woken(new_id)

    def _fork(self, run: RunInfo, new_id: str, how: shapes.Fork) -> None:
        if run.parent:
            raise HTTPException(409, "A child run can't be forked. Fork its top-level run.")
        with suppress(UnknownRunError):
            self.journal.info(new_id)
            raise HTTPException(409, f"There is already a run {new_id!r}. Choose another id.")
        check_values(self.journal, run.run_id, how)
        contract = self.contract(run.served or "")
        with checking(shapes.Fork, {}, "body", "values"):
            step: dict[str, Any] = {"before" if how.before else "after": how.step}
            self.runs.fork(run.run_id, contract.workflow, values=how.values, new_id=new_id, **step)

    async def settled(
        self, run_id: str, top: RunInfo, seconds: float | None, *, or_stuck: bool = False
    ) -> dict[str, Any]:
        """The run once it has ended or, with `or_stuck`, can't go on unless a person acts.

        When `seconds` have passed or the server stops, it is given as it stands.
        """

        def is_settled() -> bool:
            run = self.journal.info(run_id)
            return run.status in ENDED or (or_stuck and self._is_stuck(run, top))

        news = asyncio.Event()
        with (
            self.journal.subscribe(run_id, lambda _: on_loop(self.loop, news.set)),
            suppress(TimeoutError),
        ):
            async with asyncio.timeout(seconds):
                while not (self.stopped.done() or await in_thread(is_settled)):
                    await asyncio.sleep(0.01)  # one look serves a burst of tokens
                    with suppress(TimeoutError):
                        await asyncio.wait_for(news.wait(), _POLL_SECONDS)
                    news.clear()
        return await self.describe(run_id, top)

    def _is_stuck(self, run: RunInfo, top: RunInfo) -> bool:
        """Whether the run can't go on unless a person acts."""
        asks = self.questions(run.run_id, top) if run.status == "waiting" else []
        return bool(run.problem) or (
            any(a.is_for_a_person for a in asks) and not any(a.is_answered for a in asks)
        )

    async def follow(
        self,
        run: RunInfo,
        top: RunInfo,
        after: int,
        *,
        children: bool = True,
        or_stuck: bool = False,
    ) -> AsyncGenerator[Streamed, None]:
        """The run's stream, until it ends, the server stops or, with `or_stuck`, it needs a
        person."""
        stream = follow(
            self.journal,
            run.run_id,
            after,
            children=children,
            is_discreet=self.is_discreet(top),
            silent=self.contract(top.served or "").silent_agents,
            until=(lambda: self._is_stuck(self.journal.info(run.run_id), top))
            if or_stuck
            else None,
        )
        async with aclosing(stream) as events:
            while not self.stopped.done():
                coming: asyncio.Future[Any] = asyncio.ensure_future(anext(events, None))
                try:
                    await asyncio.wait([coming, self.stopped], return_when=asyncio.FIRST_COMPLETED)
                finally:
                    if coming.cancel():
                        with anyio.CancelScope(shield=True):
                            await asyncio.wait([coming])
                if coming.cancelled() or (event := coming.result()) is None:
                    return
                yield event


def listed(run: RunInfo) -> shapes.ServedRun:
    return shapes.ServedRun(
        run_id=run.run_id,
        workflow=run.served or run.workflow,
        status=run.status,
        parent=run.parent,
        created=run.created,
        updated=run.updated,
        caller=run.caller,
        session_id=run.session,
        problem=run.problem,
        tags=list(run.tags),
        priority=run.priority,
        starts=run.starts,
        origin=run.origin,
    )

"""A journal that lasts as long as its process, for testing recovery with no file."""

import threading
import time
from collections.abc import Collection
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

from treadle.journal import protocol
from treadle.journal.audience import Audience
from treadle.journal.protocol import Claim, History, RunInfo, Status


@dataclass
class _Run:
    info: RunInfo
    commits: list[bytes]
    claim: Claim | None = None
    snapshot: bytes | None = None
    snapshot_at: int = 0
    inbox: list[tuple[int, bytes]] = field(default_factory=list)

    def wake(self, **changes: Any) -> None:
        info, now = replace(self.info, **changes), time.time()
        is_due = info.served and info.status not in protocol.ENDED
        self.info = replace(info, due=min(info.due or now, now) if is_due else None)


class MemoryJournal(Audience):
    def __init__(self) -> None:
        super().__init__()
        self._runs: dict[str, _Run] = {}
        self._counter = count(1)
        self._lock = threading.RLock()

    def __str__(self) -> str:
        return "the memory journal"

    def _run(self, run_id: str) -> _Run:
        if run_id not in self._runs:
            raise protocol.no_such_run(run_id, self)
        return self._runs[run_id]

    def _owned(self, claim: Claim) -> _Run:
        run = self._run(claim.run_id)
        if run.claim is not claim:
            raise protocol.taken_over(claim.run_id)
        return run

    def hold(self) -> AbstractContextManager[object]:
        return nullcontext()

    def create(self, run: RunInfo, first_commit: bytes) -> Claim | None:
        with self._lock:
            return self.claim(run.run_id)[0] if self.enqueue(run, first_commit) else None

    def enqueue(self, run: RunInfo, first_commit: bytes) -> bool:
        with self._lock:
            if run.run_id in self._runs:
                return False
            now, self._runs[run.run_id] = time.time(), _Run(run, [first_commit])
            self._runs[run.run_id].wake(created=now, updated=now, number=next(self._counter))
            return True

    def claim(self, run_id: str, *, force: bool = False) -> tuple[Claim, History]:
        with self._lock:
            run = self._run(run_id)
            if run.claim and not force:
                raise protocol.owned(run_id, "this process")
            run.wake(problem=None)
            run.claim = Claim(run_id, 0, next(self._counter), len(run.commits))
            return run.claim, self.read(run_id)

    def append(
        self,
        claim: Claim,
        commit: bytes,
        status: Status | None = None,
        snapshot: bytes | None = None,
        read_mail: int | None = None,
    ) -> None:
        with self._lock:
            run = self._owned(claim)
            run.commits.append(commit)
            claim.commits += 1
            if status:
                run.wake(status=status, updated=time.time())
            if snapshot:
                run.snapshot, run.snapshot_at = snapshot, len(run.commits)
            if read_mail:
                run.inbox = [mail for mail in run.inbox if mail[0] > read_mail]

    def sync(self) -> Future[None]:
        done: Future[None] = Future()
        done.set_result(None)
        return done

    def release(self, claim: Claim) -> None:
        with self._lock:
            run = self._runs.get(claim.run_id)
            if run and run.claim is claim:
                run.claim = None

    def park(self, claim: Claim, until: float | None, letters: int) -> bool:
        with self._lock:
            run = self._owned(claim)
            if run.info.letters == letters:
                run.info = replace(run.info, due=until)
            return run.info.letters == letters

    def postpone(
        self, run_id: str, until: float, problem: str | None = None, *, seen: RunInfo | None = None
    ) -> bool:
        with self._lock:
            run = self._runs.get(run_id)
            if run is None or run.info.due is None:
                return False
            if seen and (seen.due, seen.letters) != (run.info.due, run.info.letters):
                return False
            run.info = replace(run.info, due=until, problem=problem or run.info.problem)
            return True

    def _due(self, names: Collection[str], now: float) -> list[RunInfo]:
        runs = (run for run in self.list(served=names) if run.due is not None and run.due <= now)
        return sorted(runs, key=lambda run: (run.due, run.number))

    def due(self, names: Collection[str], now: float, limit: int) -> list[RunInfo]:
        return [run for run in self._due(names, now) if not run.owner][:limit]

    def backlog(self, names: Collection[str], now: float) -> int:
        return sum(not (run.status == "waiting" and run.owner) for run in self._due(names, now))

    def deliver(self, run_id: str, message: bytes, *, sync: bool = True) -> str | None:
        with self._lock:
            run = self._run(run_id)
            if run.info.status in protocol.FINAL:
                raise protocol.already_ended(run_id, run.info.status)
            run.inbox.append((next(self._counter), message))
            notify = run.claim and run.claim.on_mail
            while run.info.parent and not run.info.served:
                run = self._run(run.info.parent)
            is_woken = run.info.served and run.info.status not in protocol.ENDED
            if is_woken:
                run.wake(letters=run.info.letters + 1)
        if notify:
            notify()
        return run.info.run_id if is_woken else None

    def inbox(self, run_id: str) -> list[tuple[int, bytes]]:
        return self._run(run_id).inbox.copy()

    def read(self, run_id: str, *, whole: bool = False) -> History:
        with self._lock:
            run = self._run(run_id)
            if whole:
                return History(None, run.commits.copy())
            return History(run.snapshot, run.commits[run.snapshot_at :])

    def tail(self, run_id: str, start: int) -> list[bytes]:
        return self._run(run_id).commits[start:]

    def info(self, run_id: str) -> RunInfo:
        run = self._run(run_id)
        return replace(run.info, owner="this process" if run.claim else None)

    def list(
        self,
        *,
        status: Status | None = None,
        parent: str | None = None,
        prefix: str = "",
        served: Collection[str] | None = None,
        top: bool = False,
        before: int | None = None,
        limit: int | None = None,
    ) -> list[RunInfo]:
        with self._lock:
            runs = [self.info(each) for each in reversed(self._runs) if each.startswith(prefix)]
        return [
            run
            for run in runs
            if status in (None, run.status) and parent in (None, run.parent)
            if (served is None or run.served in served) and not (top and run.parent)
            if before is None or run.number < before
        ][:limit]

    def erase(self, run_ids: Collection[str]) -> None:
        with self._lock:
            for run_id in run_ids:
                if self._run(run_id).claim:
                    raise protocol.owned(run_id, "this process")
            for run_id in set(run_ids):
                del self._runs[run_id]

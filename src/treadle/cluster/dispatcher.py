"""Telling Temporal which runs need driving.

A commit and the call to Temporal after it are not atomic. So the commit only makes the run due, and
every server and worker sends what is due until Temporal has acknowledged it.
"""

import asyncio
import hashlib
import logging
from collections.abc import Collection
from contextlib import ExitStack, suppress
from datetime import timedelta

from temporalio.client import Client
from temporalio.envconfig import ClientConfig, ClientConnectConfig
from temporalio.runtime import LoggingConfig, Runtime, TelemetryConfig
from temporalio.service import RPCError

from treadle.cluster import temporal_workflow
from treadle.journal.postgres.journal import PostgresJournal
from treadle.journal.protocol import Journal
from treadle.support.concurrency import in_thread
from treadle.support.errors import InputError, JournalError, RemoteError

_POLL_SECONDS = 0.5
_BATCH = 25
_AHEAD = 25
"""How many of a name's runs Temporal holds that have yet to begin. Moving a dead worker's run takes
a workflow task, which waits behind every start that was sent before it."""
_PATIENCE = timedelta(seconds=10)
"""For one call to Temporal. Any process may then send the run again."""
_TRUST_SECONDS = 120.0
"""A run that is still due this long after it was acknowledged is sent again: Temporal may have lost
its data."""

_log = logging.getLogger("treadle")


class TemporalDispatcher:
    """Has the workers drive the runs of these names. `address` is `HOST:PORT[/NAMESPACE]`.

    TLS and the API key come from the variables that Temporal's own tools read.
    """

    client: Client

    def __init__(self, journal: Journal, names: Collection[str], address: str) -> None:
        if not isinstance(journal, PostgresJournal):
            raise InputError(
                f"A cluster needs a journal that all its machines share, and {journal} is not one. "
                "Give --journal postgresql://USER@HOST/DATABASE."
            )
        self.journal, self._names = journal, list(names)
        self._address, _, self._namespace = address.partition("/")
        host, _, port = self._address.rpartition(":")
        if not (host and port.isdecimal()):
            raise InputError(
                f"Temporal's address is HOST:PORT, such as localhost:7233, not {address!r}."
            )
        self.problem: str | None = None
        """Why runs can't be sent at the moment."""
        self._woken, self._held = asyncio.Event(), ExitStack()

    async def start(self) -> None:
        self.client = await self._connect()
        await in_thread(self._held.enter_context, self.journal.hold())
        self._cluster: str = await in_thread(self.journal.identity)
        self._sending = asyncio.create_task(self._keep_sending())

    def _settings(self) -> ClientConnectConfig:
        try:  # not the profile in Temporal's own file, whose key may be for another address
            settings = ClientConfig.load_client_connect_config(disable_file=True)
        except (RuntimeError, OSError) as error:
            raise InputError(f"A TEMPORAL_ variable is wrong: {error}") from error
        settings["target_host"] = self._address
        if self._namespace:
            settings["namespace"] = self._namespace
        return settings

    async def _connect(self) -> Client:
        settings = self._settings()
        # Its warnings come for each heartbeat of each run while Temporal is away.
        runtime = Runtime(telemetry=TelemetryConfig(logging=LoggingConfig(filter="ERROR")))
        try:
            async with asyncio.timeout(_PATIENCE.total_seconds()):
                client = await Client.connect(**settings, runtime=runtime)
                await client.count_workflows("WorkflowId = ''")  # is there such a namespace?
        except RPCError as error:
            raise RemoteError(f"Temporal at {self._address} refused: {error}") from error
        except (RuntimeError, ValueError, TimeoutError) as error:
            advice = (
                " over TLS. Check the address, and the variables TEMPORAL_API_KEY and TEMPORAL_TLS*"
                if settings.get("tls")
                else ". Check the address, set TEMPORAL_TLS=true if it needs TLS, or start it with "
                "`temporal server start-dev`"
            )
            raise RemoteError(f"Temporal can't be reached at {self._address}{advice}.") from error
        return client

    def queue(self, name: str) -> str:
        """One for each journal and name, so that a worker is offered only what it can drive."""
        return f"treadle-{self._cluster}-{name}"

    async def wake(self, run_id: str) -> None:
        self.hurry()

    def hurry(self) -> None:
        """Something has become due: send it now."""
        self._woken.set()

    async def stop(self, grace: float) -> None:
        """What has not been sent stays due."""
        self._sending.cancel()
        await asyncio.wait([self._sending])
        await in_thread(self._held.close)

    async def _keep_sending(self) -> None:
        while True:
            self._woken.clear()
            problem = None
            try:
                while await self._send_batch():
                    pass
            except JournalError as error:
                problem = str(error)
            except RPCError as error:
                problem = f"Temporal at {self._address} takes no runs: {error}."
            if problem and not self.problem:
                _log.warning("%s Runs wait until it is back.", problem)
            self.problem = problem
            with suppress(TimeoutError):
                await asyncio.wait_for(self._woken.wait(), _POLL_SECONDS)

    async def _send_batch(self) -> bool:
        lease = _PATIENCE.total_seconds()
        runs = await in_thread(self.journal.take_unsent, self._names, _BATCH, lease, _AHEAD)
        if runs:
            await asyncio.gather(*(self._send(run_id, name) for run_id, name in runs))
            await in_thread(self.journal.acknowledge, [run[0] for run in runs], _TRUST_SECONDS)
        return len(runs) == _BATCH

    async def _send(self, run_id: str, name: str) -> None:
        """Signal the run's Temporal workflow, and start it if there is none."""
        # Temporal's limit on an id is in bytes. The name counts, as an erased run's id is free.
        digest = hashlib.sha256(f"{name} {run_id}".encode()).hexdigest()[:16]
        await self.client.start_workflow(
            temporal_workflow.NAME,
            run_id,
            id=f"{run_id[:40]}-{digest}-{self._cluster}",
            task_queue=self.queue(name),
            start_signal=temporal_workflow.WAKE,
            task_timeout=temporal_workflow.SILENCE,
            rpc_timeout=_PATIENCE,
        )

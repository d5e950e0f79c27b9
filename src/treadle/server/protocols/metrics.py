"""Prometheus's metrics. Those of runs are read from the journal, so they cover all its
processes."""

import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import get_args

from fastapi import APIRouter, HTTPException, Response
from prometheus_client import ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.exposition import choose_encoder

from treadle.journal.protocol import Status
from treadle.server.calls import Call
from treadle.server.service import Service
from treadle.support import tracing
from treadle.support.concurrency import in_thread

router = APIRouter(include_in_schema=False)

_OF_MODELS = {
    "model_prompt_tokens": "Tokens that this process has sent to a model.",
    "model_completion_tokens": "Tokens that a model has written for this process.",
    "model_rate_limited": "Requests of this process that a model's service refused with 429.",
}


@router.get("/metrics")
async def metrics(call: Call) -> Response:
    if (await call.who("list")).is_confined:
        raise HTTPException(403, "Only an operator may read the metrics.")
    encode, kind = choose_encoder(call.request.headers.get("accept", ""))
    body = await in_thread(encode, _Collector(call.service))
    return Response(body, headers={"Content-Type": kind})


@dataclass
class _Collector:
    service: Service

    def collect(self) -> Iterator[Metric]:
        journal, names, now = self.service.journal, list(self.service.contracts), time.time()
        counts = {(name, status): count for name, status, count in journal.counts()}
        runs = GaugeMetricFamily("treadle_runs", "Stored runs.", labels=["workflow", "status"])
        for key in ((name, status) for name in names for status in get_args(Status)):
            runs.add_metric(key, counts.get(key, 0))
        yield runs

        stuck = Counter(run.served for run in journal.list(served=names, stuck=True))
        first = {name: journal.due([name], now, 1) for name in names}
        for name, about, values in (
            ("runs_stuck", "Runs that have a problem.", [stuck[each] for each in names]),
            ("runs_due", "Runs at work or queued.", [journal.backlog([n], now) for n in names]),
            (
                "queue_delay_seconds",
                "How long the next run in the queue has been due.",
                [sum(now - (run.due or now) for run in first[each]) for each in names],
            ),
        ):
            gauge = GaugeMetricFamily(f"treadle_{name}", about, labels=["workflow"])
            for workflow, value in zip(names, values, strict=True):
                gauge.add_metric([workflow], value)
            yield gauge

        about = "How long a schedule's next run has been due."
        late = GaugeMetricFamily("treadle_schedule_delay_seconds", about, labels=["schedule"])
        for schedule in (each for each in journal.schedules() if each.served in names):
            late.add_metric([schedule.name], max(0.0, now - schedule.next))
        yield late

        for name, about in _OF_MODELS.items():
            counter = CounterMetricFamily(f"treadle_{name}", about, labels=["model"])
            for (counted, model), count in tracing.counts.copy().items():
                if counted == name:
                    counter.add_metric([model], count)
            yield counter
        yield from ProcessCollector(registry=None).collect()

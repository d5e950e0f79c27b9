"""llama-index-workflows, which keeps runs in memory."""

from types import SimpleNamespace

from workflows import Context, Workflow, events, step

from engines.events import define

api = SimpleNamespace(**vars(events), Context=Context, Workflow=Workflow, step=step)
loop, three_steps, fan_out, send_and_collect, waiting = define(api)

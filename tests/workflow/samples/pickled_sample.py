"""Wrote `pickled-1.json`, with the first release: a pickle that names a class of treadle's."""

import json
from pathlib import Path
from types import SimpleNamespace

from treadle import Context, PickleSerializer, StartEvent, StopEvent, Workflow, step


class Idle(Workflow):
    @step
    async def only(self, ev: StartEvent) -> StopEvent:
        return StopEvent()


if __name__ == "__main__":
    ctx = Context(Idle())
    ctx.store["held"] = SimpleNamespace(event=StopEvent(result="kept"))
    saved = ctx.to_dict(serializer=PickleSerializer())
    Path(__file__).with_name("pickled-1.json").write_text(json.dumps(saved) + "\n")

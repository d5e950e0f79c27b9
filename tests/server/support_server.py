"""Serves the support example on a scripted model, which stalls in a reply while told to."""

import asyncio
import sys
from pathlib import Path

from examples.support import make_server
from treadle import MockEmbedding, Settings
from treadle.testing import ScriptedLLM, call


def script(messages):
    last = messages[-1]
    if last.role == "tool":
        return f"Well now: {last.content.splitlines()[-1]}"
    if "refund order" in last.content:
        return call("refund", order=last.content.split()[-1])
    return call("search", input="refunds of anvils and hammocks")


class Stalling(ScriptedLLM):
    async def generate(self, request):
        async for chunk in super().generate(request):
            yield chunk
            while chunk.text == "now: " and Path("stall").exists():
                Path("stalled").touch()
                await asyncio.sleep(0.02)


Settings.embed_model = MockEmbedding(8)
asyncio.run(make_server(Stalling(script), sys.argv[1]).serve(port=int(sys.argv[2])))

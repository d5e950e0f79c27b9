"""With no argument, lists the extras. With one, uses that extra in an install that has no other."""

import sys
from importlib import import_module
from importlib.metadata import metadata

import treadle

USES = {
    "anthropic": lambda: treadle.Anthropic("unused", api_key="unused"),
    "cluster": lambda: (import_module("treadle.cluster.worker"), import_module("psycopg")),
    "gemini": lambda: treadle.GoogleGenAI(api_key="unused"),
    "mcp": lambda: (treadle.BasicMCPClient("unused"), import_module("mcp")),
    "migrate": lambda: import_module("treadle.interop.migrate.program"),
    "ollama": lambda: (treadle.Ollama("unused"), import_module("ollama")),
    "openai": lambda: treadle.OpenAI(api_key="unused"),
    "otel": lambda: treadle.OpenTelemetryHandler(),
    "serve": lambda: treadle.WorkflowServer().app.openapi(),
}

if len(sys.argv) == 1:
    print(*metadata("treadle").get_all("Provides-Extra"))
else:
    USES[sys.argv[1]]()
    for name in treadle.__all__:  # another extra's names load too, and complain only when used
        getattr(treadle, name)
    print(f"treadle[{sys.argv[1]}] works alone")

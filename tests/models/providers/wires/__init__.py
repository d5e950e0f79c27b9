"""Each provider's protocol, as the contract suite scripts it. A new provider adds a module here."""

import io
import json
import pkgutil
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib import import_module

from PIL import Image


@dataclass
class Reply:
    """An HTTP reply. `missing` bytes are promised and never sent; `silent` sends nothing at all."""

    body: bytes = b""
    status: int = 200
    headers: dict = field(default_factory=dict)
    missing: int = 0
    silent: bool = False


@dataclass
class Heard:
    """What a request said, in no provider's terms."""

    texts: list = field(default_factory=list)  # of system, user and assistant messages, in order
    images: list = field(default_factory=list)  # bytes
    calls: list = field(default_factory=list)  # (name, arguments)
    results: list = field(default_factory=list)  # (the name of the call answered, text)
    tools: list = field(default_factory=list)  # the names of those that may be called
    schema: dict | None = None
    max_tokens: int | None = None
    temperature: float | None = None


def json_reply(data, status=200):
    return Reply(json.dumps(data).encode(), status, {"Content-Type": "application/json"})


class Wire:
    """One provider's protocol. Every subclass in this folder goes through the contract suite."""

    content_type = "text/event-stream"
    sends_arguments_as_text = True  # so that they can be malformed
    llama_cpp_speaks_it = False

    def llm(self, url, *, timeout=30, **options):
        """The provider's model at `url`, with the key `KEY`."""
        raise NotImplementedError

    def events(self, texts, calls, truncated):
        """A whole reply as a list of bytes, which is not whole without its last two.

        `calls` are (name, JSON text). It used 9 prompt tokens and 2 for the reply.
        """
        raise NotImplementedError

    def error(self, status, message):
        """The JSON body of an error."""
        raise NotImplementedError

    def heard(self, body):
        """The `Heard` of a request's JSON body."""
        raise NotImplementedError

    def says(self, *texts, calls=(), truncated=False):
        return self.streams(self.events(texts, calls, truncated))

    def streams(self, events, **more):
        return Reply(b"".join(events), headers={"Content-Type": self.content_type}, **more)

    def fails(self, status, message, retry_after="0"):
        headers = {"Content-Type": "application/json", "Retry-After": retry_after}
        return Reply(json.dumps(self.error(status, message)).encode(), status, headers)


KEY = "sk-test-123"


def wires():
    for module in pkgutil.iter_modules(__path__):
        import_module(f"{__name__}.{module.name}")
    return [wire() for wire in sorted(Wire.__subclasses__(), key=lambda wire: wire.__name__)]


def red_square():
    file = io.BytesIO()
    Image.new("RGB", (64, 64), "red").save(file, "PNG")
    return file.getvalue()


def sse(data, named=False):
    name = f"event: {data['type']}\n" if named else ""
    return f"{name}data: {json.dumps(data)}\n\n".encode()


class Server(ThreadingHTTPServer):
    """Gives out `replies` in order on loopback, and keeps each request's path, headers and body."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.replies, self.paths, self.headers, self.bodies = [], [], [], []
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.bodies.append(
            body if "form" in self.headers["Content-Type"] else json.loads(body)
        )
        self.do_GET()

    def do_GET(self):
        self.server.paths.append(self.path)
        self.server.headers.append(self.headers)
        reply = self.server.replies.pop(0)
        self.close_connection = bool(reply.silent or reply.missing)
        if reply.silent:
            self.rfile.read(1)
            return
        self.send_response(reply.status)
        for header in {"Content-Length": len(reply.body) + reply.missing, **reply.headers}.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(reply.body)

    def log_message(self, *args):
        pass

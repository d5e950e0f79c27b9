"""An OpenAI-compatible server on loopback that limits the rate of its requests."""

import json
import threading
import time
from collections import deque
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from treadle import ChatMessage


class Provider(ThreadingHTTPServer):
    """It serves `rate` requests in any second, and refuses the rest with 429.

    `reply(messages)` gives the pieces of a reply: texts, or `call(...)`s.
    """

    request_queue_size = 1024

    def __init__(self, rate=1000, retry_after="1", code="rate_limit_exceeded", reply=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.rate, self.retry_after, self.code = rate, retry_after, code
        self.reply = reply or (lambda _: ["Hello."])
        self.served, self.refused = [], 0
        self._recent, self._lock = deque(), threading.Lock()
        self.url = f"http://127.0.0.1:{self.server_port}/v1"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def admits(self):
        with self._lock:
            now = time.monotonic()
            while self._recent and self._recent[0] <= now - 1:
                self._recent.popleft()
            if len(self._recent) >= self.rate:
                self.refused += 1
                return False
            self._recent.append(now)
            self.served.append(now)
            return True


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if not self.server.admits():
            return self.refuse()
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.end_headers()
        messages = [ChatMessage(m.get("content") or "", m["role"]) for m in asked["messages"]]
        for number, piece in enumerate(self.server.reply(messages)):
            if isinstance(piece, str):
                self.send({"content": piece})
            else:
                function = {"name": piece.tool_name, "arguments": json.dumps(piece.tool_kwargs)}
                id_ = f"call-{len(messages)}-{number}"
                self.send({"tool_calls": [{"index": number, "id": id_, "function": function}]})
        self.send({}, "stop")
        self.wfile.write(b"data: [DONE]\n\n")

    def send(self, delta, reason=None):
        choice = {"index": 0, "delta": delta, "finish_reason": reason}
        self.wfile.write(f"data: {json.dumps({'choices': [choice]})}\n\n".encode())

    def refuse(self):
        self.send_response(429)
        if self.server.retry_after:
            self.send_header("retry-after", self.server.retry_after)
        self.end_headers()
        error = {"message": "Slow down.", "code": self.server.code}
        self.wfile.write(json.dumps({"error": error}).encode())

    def log_message(self, *_):
        pass

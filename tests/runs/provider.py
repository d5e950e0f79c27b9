"""An OpenAI-compatible server on loopback that limits the rate of its requests."""

import json
import threading
import time
from collections import deque
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Provider(ThreadingHTTPServer):
    """It serves `rate` requests in any second, and refuses the rest with 429."""

    request_queue_size = 1024

    def __init__(self, rate, retry_after="1", code="rate_limit_exceeded"):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.rate, self.retry_after, self.code = rate, retry_after, code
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
        self.rfile.read(int(self.headers["content-length"]))
        if self.server.admits():
            choice = {"index": 0, "delta": {"content": "Hello."}, "finish_reason": "stop"}
            body = f"data: {json.dumps({'choices': [choice]})}\n\ndata: [DONE]\n\n"
            self.send_response(200)
            self.send_header("content-type", "text/event-stream")
        else:
            body = json.dumps({"error": {"message": "Slow down.", "code": self.server.code}})
            self.send_response(429)
            if self.server.retry_after:
                self.send_header("retry-after", self.server.retry_after)
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *_):
        pass

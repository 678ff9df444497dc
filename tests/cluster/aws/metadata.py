"""EC2's instance metadata service (IMDSv2), on loopback."""

import contextlib
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

NOTICE = '{"action": "terminate", "time": "2027-01-05T08:22:00Z"}'


class Handler(BaseHTTPRequestHandler):
    def do_PUT(self):
        if self.path != "/latest/api/token" or "X-aws-ec2-metadata-token-ttl-seconds" not in self.headers:
            return self.answer(400)
        self.server.tokens.add(token := uuid.uuid4().hex)
        self.answer(200, token)

    def do_GET(self):
        if self.headers["X-aws-ec2-metadata-token"] not in self.server.tokens:
            return self.answer(401)
        self.server.polls += 1
        if self.server.faults:
            return self.answer(self.server.faults.pop())
        if self.path == "/latest/meta-data/spot/instance-action" and self.server.reclaiming:
            return self.answer(200, NOTICE)
        self.answer(404)

    def answer(self, status, body=""):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def metadata_service():
    """Set `reclaiming` to give notice. `faults` holds the HTTP statuses of the next answers."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.tokens, server.polls, server.faults, server.reclaiming = set(), 0, [], False
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()

"""A proxy before the S3 server that counts, delays, drops or refuses requests, and a stand-in metadata service."""

import http.client
import itertools
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

CODES = {400: "ExpiredToken", 403: "InvalidAccessKeyId", 429: "Busy", 503: "SlowDown"}


class _Server(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class Proxy(_Server):
    """`fault(number)` gives "drop", an HTTP status or None for each request for a shard.

    `refuse(authorization header)` gives a status or None for every request.
    """

    def __init__(self, upstream, fault=lambda number: None, delay=0.0, refuse=lambda authorization: None):
        self.upstream, self.fault, self.delay, self.refuse = upstream.removeprefix("http://"), fault, delay, refuse
        self.numbers, self.sent, self.faults = itertools.count(), [], []
        super().__init__(_Forwarder)


class MetadataService(_Server):
    """EC2's, for a role. Lookup n gives the key "KEYn", or fails if `missed(n)`."""

    def __init__(self, missed=lambda number: False):
        self.missed, self.lookups = missed, 0
        super().__init__(_Metadata)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def begin_reply(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            if name.lower() not in ("connection", "server", "date"):
                self.send_header(name, value)
        self.end_headers()

    def log_message(self, *_):
        pass


class _Forwarder(_Handler):
    def do_GET(self):
        proxy, is_shard = self.server, self.path.endswith(".tar")
        content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        fault = proxy.refuse(self.headers.get("Authorization", ""))
        fault = fault or (proxy.fault(next(proxy.numbers)) if is_shard else None)
        proxy.faults += [fault] * bool(fault)
        time.sleep(proxy.delay)
        if isinstance(fault, int):
            status, headers = fault, {}
            body = f"<Error><Code>{CODES.get(fault, 'InternalError')}</Code></Error>".encode() * (
                self.command != "HEAD"
            )
        else:
            upstream = http.client.HTTPConnection(proxy.upstream)
            upstream.request(self.command, self.path, content or None, dict(self.headers))
            reply = upstream.getresponse()
            status, headers, body = reply.status, dict(reply.headers), reply.read()
            upstream.close()
        self.begin_reply(status, {"Content-Length": len(body)} | headers)
        self.close_connection = fault == "drop"
        body = body[: len(body) // 2] if fault == "drop" else body
        proxy.sent += [len(body)] * is_shard
        self.wfile.write(body)

    do_PUT = do_HEAD = do_DELETE = do_POST = do_GET


class _Metadata(_Handler):
    def do_GET(self):
        service, status, body = self.server, 200, "token"
        if self.path.endswith("/security-credentials/"):
            service.lookups += 1
            status, body = 503 if service.missed(service.lookups) else 200, "role"
        elif self.path.endswith("/role"):
            secrets = {"SecretAccessKey": "secret", "Token": "token", "Expiration": "2999-01-01T00:00:00Z"}
            body = json.dumps({"AccessKeyId": f"KEY{service.lookups}", **secrets})
        self.begin_reply(status, {"Content-Length": len(body)})
        self.wfile.write(body.encode())

    do_PUT = do_GET

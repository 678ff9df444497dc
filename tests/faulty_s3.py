"""A proxy before the S3 server that counts reads, and delays, drops or refuses them."""

import http.client
import itertools
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Proxy(ThreadingHTTPServer):
    """`fault(number)` gives "drop", an HTTP status or None for each read of a shard."""

    request_queue_size = 256

    def __init__(self, upstream, fault=lambda number: None, delay=0.0):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream, self.fault, self.delay = upstream.removeprefix("http://"), fault, delay
        self.numbers, self.sent, self.faults = itertools.count(), [], []
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        proxy, is_shard = self.server, self.path.endswith(".tar")
        fault = proxy.fault(next(proxy.numbers)) if is_shard else None
        proxy.faults += [fault] * bool(fault)
        time.sleep(proxy.delay)
        if isinstance(fault, int):
            status, headers = fault, {}
            body = b"<Error><Code>%s</Code></Error>" % (b"SlowDown" if fault == 503 else b"InvalidAccessKeyId")
        else:
            upstream = http.client.HTTPConnection(proxy.upstream)
            upstream.request("GET", self.path, headers=dict(self.headers))
            reply = upstream.getresponse()
            status, headers, body = reply.status, dict(reply.headers), reply.read()
            upstream.close()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            if name.lower() not in ("connection", "server", "date"):
                self.send_header(name, value)
        self.end_headers()
        self.close_connection = fault == "drop"
        body = body[: len(body) // 2] if fault == "drop" else body
        proxy.sent += [len(body)] * is_shard
        self.wfile.write(body)

    def log_message(self, *_):
        pass

"""Servers on loopback: a scripted JSON server, a scripted DNS server, and `verl-like serve` itself."""

import json
import os
import re
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from functools import cached_property
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from socketserver import BaseRequestHandler, UDPServer
from types import SimpleNamespace


@contextmanager
def json_server(respond):
    """Run an HTTP server for JSON POSTs. `respond` takes a request, and returns a status, headers and a body."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.requests.append(
                request := SimpleNamespace(path=self.path, headers=self.headers, body=body, at=time.monotonic())
            )
            status, headers, content = respond(request)
            with suppress(OSError):  # The client has given up.
                self.send_response(status)
                for name, value in headers.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write((content if isinstance(content, str) else json.dumps(content)).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler, bind_and_activate=False) as server:
        server.request_queue_size, server.requests = 128, []
        server.server_bind()
        server.server_activate()
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


class ServerProcess:
    """A real `verl-like serve`, in a subprocess. With `record_to`, its engine's weights go there after each load."""

    def __init__(self, model, log, *settings, token="", record_to=None):
        overrides = [f"model.path={model}", "model.dtype=float32", "trainer.launcher=local", "serve.port=0", *settings]
        self.record_to = record_to
        self.log, environment = log, os.environ | {"VERL_LIKE_TOKEN": token}
        with log.open("w") as output:
            command = [Path(sys.executable).with_name("verl-like"), "serve", *overrides]
            if record_to:
                command = [sys.executable, "-P", Path(__file__).with_name("recording_server.py"), record_to, *overrides]
            self.process = subprocess.Popen(command, stdout=output, stderr=output, env=environment, cwd=log.parent)

    @cached_property
    def url(self):
        while not (found := re.search(r"Serving .* at (http\S+)\n", self.log.read_text())):
            assert self.process.poll() is None, self.log.read_text()
            time.sleep(0.05)
        return found[1]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        try:
            self.process.wait(20)
        finally:
            self.process.kill()


@contextmanager
def dns_server(addresses):
    """Run a DNS server that resolves every name to the current IPv4 `addresses`, and yield its own address."""
    import dns.message
    import dns.rrset

    class Handler(BaseRequestHandler):
        def handle(self):
            response = dns.message.make_response(query := dns.message.from_wire(self.request[0]))
            if addresses and query.question[0].rdtype == dns.rdatatype.A:
                response.answer.append(dns.rrset.from_text(query.question[0].name, 0, "IN", "A", *addresses))
            self.request[1].sendto(response.to_wire(), self.client_address)

    with UDPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_address[1]}"
        finally:
            server.shutdown()

"""An HTTP endpoint for Prometheus, and for probes of liveness and readiness."""

import logging
import threading
import time
from collections.abc import Iterator
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from socketserver import TCPServer
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric

from verl_like.config.schema import MonitorConfig
from verl_like.errors import ConfigError

logger = logging.getLogger(__name__)


class Monitor:
    """It answers from threads of its own, also while the driver is stuck, and it outlives a restart."""

    def __init__(self, config: MonitorConfig) -> None:
        self._config, self._step, self._numbers = config, 0, dict[str, float]()
        self._progressed_at: float | None = None  # None while models load, which has deadlines of its own.
        try:
            self._server = _Server((config.host, config.port or 0), _Handler)
        except OSError as error:
            raise ConfigError(
                f"trainer.monitor cannot listen on {config.host}:{config.port}: {error.strerror}. Choose another port."
            ) from None
        self._server.monitor = self
        threading.Thread(target=self._server.serve_forever, args=[0.05], daemon=True).start()
        logger.info("Serving /metrics, /healthz and /readyz at http://%s:%d", config.host, self._server.server_port)

    def begin(self, step: int) -> None:
        self._step, self._progressed_at = step, time.monotonic()

    def end(self) -> None:
        self._progressed_at = None

    def see(self, step: int, numbers: dict[str, float]) -> None:
        """A validation's numbers stay until the next."""
        self._numbers = self._numbers | numbers
        self.begin(step)

    def answer(self, path: str) -> tuple[HTTPStatus, str]:
        if path == "/metrics":
            return HTTPStatus.OK, generate_latest(self).decode()
        if path not in ("/healthz", "/readyz"):
            return HTTPStatus.NOT_FOUND, "There is /metrics, /healthz and /readyz.\n"
        if (quiet := self._quiet_seconds()) is None:
            return HTTPStatus.OK if path == "/healthz" else HTTPStatus.SERVICE_UNAVAILABLE, "Not training.\n"
        if quiet > self._config.stall_timeout:
            return HTTPStatus.SERVICE_UNAVAILABLE, f"Step {self._step + 1} has stalled, for {quiet:.0f} s.\n"
        return HTTPStatus.OK, f"At step {self._step + 1}.\n"

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily("verl_like_step", "The last step that ended.", self._step)
        yield GaugeMetricFamily("verl_like_seconds_since_step", "0 while models load.", self._quiet_seconds() or 0)
        latest = GaugeMetricFamily("verl_like_metric", "The latest value in metrics.jsonl.", labels=["name"])
        for name, value in self._numbers.items():
            latest.add_metric([name], value)
        yield latest

    def _quiet_seconds(self) -> float | None:
        return None if (then := self._progressed_at) is None else time.monotonic() - then

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()


class _Server(ThreadingHTTPServer):
    monitor: Monitor

    def server_bind(self) -> None:
        """The usual one asks a name server what this address is called."""
        TCPServer.server_bind(self)
        self.server_port = self.server_address[1]

    def handle_error(self, *_: Any) -> None:
        """A client that hangs up is no news."""


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    timeout = 10

    def do_GET(self) -> None:
        status, text = self.server.monitor.answer(path := self.path.partition("?")[0])
        self.send_response(status)
        self.send_header("Content-Type", CONTENT_TYPE_LATEST if path == "/metrics" else "text/plain")
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_: Any) -> None:
        """Nor is a request."""

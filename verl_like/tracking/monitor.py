"""The run's HTTP endpoint: Prometheus metrics, and liveness and readiness probes."""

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

from verl_like.config.sections.trainer import MonitorConfig
from verl_like.errors import ConfigError

logger = logging.getLogger(__name__)


class Monitor:
    """The server of /metrics, /healthz and /readyz.

    It runs on threads of its own, so it also responds while the driver is stuck. It outlives a restart of the job.
    """

    def __init__(self, config: MonitorConfig) -> None:
        self._config = config
        self._step = 0
        self._scalars: dict[str, float] = {}
        self._last_step_time: float | None = None  # None while models load, which has deadlines of its own.
        try:
            self._server = _Server((config.host, config.port or 0), self)
        except OSError as error:
            raise ConfigError(
                f"trainer.monitor cannot listen on {config.host}:{config.port}: {error.strerror}. Choose another port."
            ) from None
        threading.Thread(target=self._server.serve_forever, args=[0.05], daemon=True).start()
        logger.info("Serving /metrics, /healthz and /readyz at http://%s:%d", config.host, self._server.server_port)

    def begin(self, step: int) -> None:
        """Mark the run as training, with `step` steps done, and restart the stall timer."""
        self._step = step
        self._last_step_time = time.monotonic()

    def end(self) -> None:
        """Mark the run as not training: alive, but not ready."""
        self._last_step_time = None

    def observe(self, step: int, scalars: dict[str, float]) -> None:
        """Publish a finished step's metrics. One that this step lacks, such as a validation score, keeps its value."""
        self._scalars = self._scalars | scalars
        self.begin(step)

    def respond(self, path: str) -> tuple[HTTPStatus, str]:
        """Return the status and the body of the response to a GET of `path`."""
        if path == "/metrics":
            return HTTPStatus.OK, generate_latest(self).decode()
        if path not in ("/healthz", "/readyz"):
            return HTTPStatus.NOT_FOUND, "There is /metrics, /healthz and /readyz.\n"
        seconds = self._seconds_since_step()
        if seconds is None:
            return HTTPStatus.OK if path == "/healthz" else HTTPStatus.SERVICE_UNAVAILABLE, "Not training.\n"
        if seconds > self._config.stall_timeout:
            return HTTPStatus.SERVICE_UNAVAILABLE, f"Step {self._step + 1} has stalled, for {seconds:.0f} s.\n"
        return HTTPStatus.OK, f"At step {self._step + 1}.\n"

    def collect(self) -> Iterator[Metric]:
        """Yield the gauges. This is the collector interface of prometheus_client."""
        yield GaugeMetricFamily("verl_like_step", "The last step that ended.", self._step)
        yield GaugeMetricFamily(
            "verl_like_seconds_since_step",
            "Seconds since the last step ended, or 0 while models load.",
            self._seconds_since_step() or 0,
        )
        latest = GaugeMetricFamily("verl_like_metric", "The latest value in metrics.jsonl.", labels=["name"])
        for name, value in self._scalars.items():
            latest.add_metric([name], value)
        yield latest

    def _seconds_since_step(self) -> float | None:
        last_step_time = self._last_step_time  # Read once, since the driver's thread may reset it.
        return None if last_step_time is None else time.monotonic() - last_step_time

    def close(self) -> None:
        """Stop the server, and free its port."""
        self._server.shutdown()
        self._server.server_close()


class _Server(ThreadingHTTPServer):
    """An HTTP server that knows its Monitor."""

    def __init__(self, address: tuple[str, int], monitor: Monitor) -> None:
        super().__init__(address, _Handler)
        self.monitor = monitor

    def server_bind(self) -> None:
        """Bind without HTTPServer's reverse DNS lookup of the address."""
        TCPServer.server_bind(self)
        self.server_port = self.server_address[1]

    def handle_error(self, *_: Any) -> None:
        """Print no traceback when a client hangs up."""


class _Handler(BaseHTTPRequestHandler):
    """A request handler that leaves the response to the server's Monitor."""

    server: _Server
    timeout = 10

    def do_GET(self) -> None:
        """Send the monitor's response for the path, whose query string is ignored."""
        path = self.path.partition("?")[0]
        status, text = self.server.monitor.respond(path)
        self.send_response(status)
        self.send_header("Content-Type", CONTENT_TYPE_LATEST if path == "/metrics" else "text/plain")
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_: Any) -> None:
        """Keep requests out of the console."""

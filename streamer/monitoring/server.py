"""Serves /metrics, /healthz and /readyz."""

import socket
import socketserver
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from typing import Any

from prometheus_client import MetricsHandler

from streamer.errors import StreamerError
from streamer.monitoring.metrics import Metrics


@contextmanager
def serve_metrics(metrics: Metrics) -> Iterator[int]:
    """Listen on `metrics.address` from background threads. Yields the port."""
    try:
        server = _Server(metrics)
    except OSError as error:
        raise StreamerError(
            f"can't serve metrics on {metrics.settings.address}: {error.strerror}. "
            "Set another metrics.address"
        ) from None
    with server:
        threading.Thread(target=server.serve_forever, args=[0.1], name="http", daemon=True).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()


class _Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True

    def __init__(self, metrics: Metrics) -> None:
        self.metrics = metrics
        host, port = metrics.settings.host_and_port
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, port), _Handler.factory(metrics.registry))

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), ConnectionError):  # a scraper may disconnect
            super().handle_error(request, client_address)


class _Handler(MetricsHandler):
    server: _Server
    timeout = 30  # seconds until an idle client's thread is freed

    def do_GET(self) -> None:
        match self.path.partition("?")[0]:
            case "/metrics":
                super().do_GET()
            case "/healthz":
                self._send_probe(self.server.metrics.health.get_unhealthy_reason())
            case "/readyz":
                self._send_probe(self.server.metrics.get_unready_reason())
            case _:
                self._send_text(HTTPStatus.NOT_FOUND, "try /metrics, /healthz or /readyz")

    def _send_probe(self, reason: str | None) -> None:
        self._send_text(HTTPStatus.SERVICE_UNAVAILABLE if reason else HTTPStatus.OK, reason or "ok")

    def _send_text(self, status: HTTPStatus, text: str) -> None:
        body = f"{text}\n".encode()
        self.send_response(status)
        self.send_header("Content-Type", "text/plain; charset=utf-8")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

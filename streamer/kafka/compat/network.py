"""The network layer of every client, patched to keep errors and requests that it would drop."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from kafka.errors import KafkaConnectionError, KafkaError
from kafka.net.compat import KafkaNetClient
from kafka.net.manager import KafkaConnectionManager
from kafka.net.selector import NetworkSelector

from streamer.kafka.errors import KafkaRefusedError, translate_error

T = TypeVar("T")

_COORDINATOR_RETRY_MS = 100


def connect_client(
    factory: Callable[..., T], build_error: Callable[[BaseException], Exception], **options: Any
) -> T:
    """Return `factory(**options)`, or raise `build_error(cause)` if it can't connect."""
    networks: list[KafkaNetClient] = []

    def create_network(**config: Any) -> KafkaNetClient:
        selector = NetworkSelector(**config)
        networks.append(_NetClient(selector, _ConnectionManager(selector, **config)))
        return networks[0]

    try:
        return factory(kafka_client=create_network, **options)
    except KafkaError as error:
        if not networks:
            raise
        cause = networks[0]._manager.failure or error
        with suppress(KafkaError):
            networks[0].close()  # A failed constructor leaves its I/O thread running.
        raise build_error(cause) from None


class _NetClient(KafkaNetClient):  # type: ignore[misc]
    def await_ready(self, node_id: Any, timeout_ms: int = 30_000) -> bool:
        """If this raised, the producer would drop its request for a dead coordinator."""
        try:
            return bool(super().await_ready(node_id, timeout_ms))
        except KafkaConnectionError:
            self.poll(timeout_ms=_COORDINATOR_RETRY_MS)
            return False


class _ConnectionManager(KafkaConnectionManager):  # type: ignore[misc]
    failure: BaseException | None = None  # of the bootstrap; the client reports only a timeout

    def get_connection(self, *args: Any, **kwargs: Any) -> Any:
        if self.bootstrapped:
            return super().get_connection(*args, **kwargs)
        if self.failure and isinstance(translate_error(self.failure, "connect"), KafkaRefusedError):
            raise self.failure  # Retrying a wrong password can lock the account.
        connection = super().get_connection(*args, **kwargs)
        connection.init_future.add_errback(self._record_failure)
        return connection

    async def _build_transport(self, *args: Any, **kwargs: Any) -> Any:
        """The client drops a response that arrives with a disconnect, as a refusal does."""
        transport = await super()._build_transport(*args, **kwargs)
        receive = transport._sock_recv

        def receive_data_first() -> tuple[bytes, Exception | None]:
            data, error = receive()
            return data, None if data else error  # The next read reports the disconnect.

        transport._sock_recv = receive_data_first
        return transport

    def _record_failure(self, error: BaseException) -> None:
        # The last attempt always times out, which hides the cause.
        if self.failure is None or "time" not in str(error).lower():
            self.failure = error

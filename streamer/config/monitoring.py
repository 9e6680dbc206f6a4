"""The `[metrics]` table."""

from pydantic import Field, PositiveFloat, field_validator

from streamer.config.section import Section


class MetricsSettings(Section):
    address: str = "127.0.0.1:9464"
    max_types: int = Field(default=1_000, ge=1, le=100_000)  # (type, label) pairs per shard
    stall_seconds: PositiveFloat = 300.0  # /healthz fails if the loop stalls for this long
    busy_seconds: PositiveFloat = 3_600.0  # the same, inside one step or one recovery

    @property
    def host_and_port(self) -> tuple[str, int]:
        return _parse_address(self.address)

    @field_validator("address")
    @classmethod
    def _check_address(cls, address: str) -> str:
        _parse_address(address)
        return address


def _parse_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not (host and "/" not in host and port.isdecimal() and int(port) < 2**16):
        raise ValueError("must be HOST:PORT, such as 127.0.0.1:9464, 0.0.0.0:9464 or [::]:9464")
    return host.removeprefix("[").removesuffix("]"), int(port)

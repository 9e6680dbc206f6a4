"""The `[kafka]` and `[audit]` tables."""

import re
from contextlib import suppress
from datetime import UTC, datetime
from typing import Annotated, Self

from pydantic import AfterValidator, Field, field_validator, model_validator

from streamer.config.section import Section
from streamer.config.security import SecuritySettings

_AGE_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3_600, "d": 86_400, "w": 604_800}


def parse_timestamp_ms(text: str, now_ms: int) -> int:
    """Parse an ISO 8601 time, in UTC unless it has an offset, or an age such as "7d"."""
    if age := re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?)([smhdw])", text):
        return max(0, now_ms - round(float(age[1]) * _AGE_UNIT_SECONDS[age[2]] * 1000))
    with suppress(ValueError):
        parsed = datetime.fromisoformat(text)
        return max(0, round(parsed.replace(tzinfo=parsed.tzinfo or UTC).timestamp() * 1000))
    raise ValueError("must be an ISO 8601 time such as 2026-03-01T12:00:00Z, or an age such as 7d")


def _validate_topic_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9._-]{1,220}", name) or name in (".", ".."):
        raise ValueError("takes up to 220 letters, digits, '.', '_' and '-'")
    return name


TopicName = Annotated[str, AfterValidator(_validate_topic_name)]


class KafkaSettings(SecuritySettings):
    bootstrap_servers: str = "localhost:9092"
    application: TopicName = "conformal"
    objects_topic: TopicName = "objects"
    examples_topic: TopicName = "examples"
    predictions_topic: TopicName = "predictions"
    dead_letter_topic: TopicName = "dead-letters"
    outcomes_topic: TopicName | None = None
    shards: int = Field(default=1, ge=1, le=1_000)
    predict_from: str = "earliest"
    allow_shared_outputs: bool = False
    replication_factor: int | None = Field(default=None, ge=1, le=32_767)

    connect_timeout_seconds: float = Field(default=10.0, gt=0, le=3_600)
    session_timeout_seconds: float = Field(default=6.0, ge=0.5, le=1_800)
    transaction_timeout_seconds: float = Field(default=60.0, ge=1, le=900)
    checkpoint_seconds: float = Field(default=3.0, ge=0, le=86_400)
    step_records: int = Field(default=4_000, ge=1, le=100_000)

    @property
    def input_topics(self) -> tuple[str, ...]:
        """One topic can carry both objects and examples."""
        return tuple(dict.fromkeys([self.objects_topic, self.examples_topic]))

    @property
    def output_topics(self) -> list[str]:
        return list(
            filter(None, [self.predictions_topic, self.dead_letter_topic, self.outcomes_topic])
        )

    @property
    def journal_topic(self) -> str:
        return f"{self.application}-journal"

    @property
    def checkpoints_topic(self) -> str:
        return f"{self.application}-checkpoints"

    @property
    def manifests_topic(self) -> str:
        return f"{self.application}-manifests"

    @property
    def internal_topics(self) -> tuple[str, str, str]:
        return self.journal_topic, self.checkpoints_topic, self.manifests_topic

    @property
    def workers_group(self) -> str:
        """The consumer group that assigns shards to workers."""
        return f"{self.application}-workers"

    @property
    def offsets_group(self) -> str:
        """A group without members that stores the input offsets for lag monitors."""
        return self.application

    @field_validator("bootstrap_servers")
    @classmethod
    def _check_servers(cls, servers: str) -> str:
        # The addresses are shown in messages, so they must not contain credentials.
        addresses = [address.strip() for address in servers.split(",")]
        for address in addresses:
            match = re.fullmatch(r"([\w.-]+|\[[\w:.%]+\])(:(?P<port>[0-9]{1,5}))?", address)
            if not match or int(match["port"] or 0) > 65_535:
                raise ValueError("must be HOST:PORT, or several with commas between them")
        return ",".join(addresses)

    @field_validator("predict_from", mode="before")
    @classmethod
    def _check_predict_from(cls, start: object) -> str:
        text = str(start)  # TOML has a native datetime type.
        if text not in ("earliest", "latest"):
            try:
                parse_timestamp_ms(text, 0)
            except ValueError as error:
                raise ValueError(f'{error}, or else "earliest" or "latest"') from None
        return text

    @model_validator(mode="after")
    def _check_topics(self) -> Self:
        topics = [*self.input_topics, *self.output_topics, *self.internal_topics]
        if repeated := [topic for topic in topics if topics.count(topic) > 1]:
            raise ValueError(f"the topic {repeated[0]} has two uses: each needs a separate topic")
        return self


class AuditSettings(Section):
    keep_days: float = Field(default=90.0, gt=0, le=36_500)

    @property
    def retention_ms(self) -> int:
        return max(1, round(self.keep_days * 86_400_000))

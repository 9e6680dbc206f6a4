"""Merges the configuration from its sources, and validates it."""

import json
import os
import tomllib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import PrivateAttr, ValidationError, field_validator
from pydantic_core import ErrorDetails

from conformal.decision_settings import DecisionSettings, ReviewSettings
from conformal.settings import (
    AUTOMATIC_MEASURES,
    NEIGHBOUR_KEYS,
    ModelSettings,
    check_method,
    resolve_measure,
)
from conformal.text import convert_to_text
from streamer.config.input import FieldSettings, InputSettings
from streamer.config.kafka import AuditSettings, KafkaSettings
from streamer.config.memory import scale_limits
from streamer.config.monitoring import MetricsSettings
from streamer.config.section import Section
from streamer.engine import SEMANTICS
from streamer.engine.settings import (
    BatchSettings,
    EngineSettings,
    LabelSettings,
    Limits,
    OutputSettings,
)
from streamer.errors import ConfigError

ENVIRONMENT_PREFIX = "STREAMER_"

_Override = tuple[tuple[str, ...], str]


class Config(Section):
    kafka: KafkaSettings = KafkaSettings()
    model: ModelSettings = ModelSettings()
    batch: BatchSettings = BatchSettings()
    labels: LabelSettings = LabelSettings()
    decision: DecisionSettings = DecisionSettings()
    review: ReviewSettings = ReviewSettings()
    limits: Limits = Limits()
    output: OutputSettings = OutputSettings()
    fields: FieldSettings = FieldSettings()
    input: InputSettings = InputSettings()
    audit: AuditSettings = AuditSettings()
    metrics: MetricsSettings = MetricsSettings()
    _explicit_keys: dict[str, frozenset[str]] = PrivateAttr(default_factory=dict)

    @property
    def engine(self) -> EngineSettings:
        return EngineSettings(
            self.model,
            self.batch,
            self.labels,
            self.limits,
            decision=self.decision,
            review=self.review,
            output=self.output,
            semantics=SEMANTICS,
        )

    def keep_stored_measure(self, stored: EngineSettings) -> "Config":
        """Return the configuration for a stored application: only a named measure replaces its."""
        measure = stored.model.measure
        if "measure" in self.get_explicit_keys("model") or self.model.measure != "auto":
            return self
        try:
            return self.model_copy(update={"model": replace(self.model, measure=measure)})
        except ValueError:  # The other keys don't fit it, which the check of the state reports.
            return self

    def get_explicit_keys(self, table: str) -> frozenset[str]:
        """Return the keys of `table` that the user set, even to their defaults."""
        return self._explicit_keys.get(table, frozenset())

    @field_validator("model", mode="before")
    @classmethod
    def _convert_labels(cls, model: Any) -> Any:
        if isinstance(model, dict) and isinstance(model.get("labels"), list):
            return model | {"labels": [convert_to_text(label) for label in model["labels"]]}
        return model

    @field_validator("model", mode="before")
    @classmethod
    def _resolve_measure(cls, model: Any) -> Any:
        if isinstance(model, dict):
            return model | {"measure": resolve_measure(model.get("measure"), model)}
        return model


def _add_implied_keys(keys: frozenset[str], measure: str) -> frozenset[str]:
    """A nearest-neighbour key sets the measure, and a named automatic measure resets them all."""
    if measure not in AUTOMATIC_MEASURES:
        return keys | {"measure"}
    return keys.union(NEIGHBOUR_KEYS) if "measure" in keys else keys


def load_config(file: Path | None = None, assignments: Sequence[str] = ()) -> Config:
    """Read `file`, then the environment, then `assignments` such as "model.seed=1"."""
    tables = _read_file(file) if file else {}
    for path, text in (*_read_environment(), *map(_parse_assignment, assignments)):
        table = tables
        for name in path[:-1]:
            table = table.setdefault(name, {})
            if not isinstance(table, dict):
                raise ConfigError(f"{'.'.join(path)}: {name} is not a table")
        table[path[-1]] = _parse_value(text)
    try:
        config = Config.model_validate(tables)
        check_method(config.batch.method, config.model, config.batch.size)
    except ValidationError as error:
        raise ConfigError("; ".join(map(_describe_error, error.errors()))) from None
    except ValueError as error:
        raise ConfigError(f"batch: {error}") from None
    limits = scale_limits(config.limits, tables.get("limits", ()), config.kafka.shards)
    config = config.model_copy(update={"limits": limits})
    config._explicit_keys = {name: frozenset(table) for name, table in tables.items()}
    model_keys = _add_implied_keys(config.get_explicit_keys("model"), config.model.measure)
    config._explicit_keys["model"] = model_keys
    return config


def _read_file(file: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise ConfigError(f"{file}: {error}") from None


def _read_environment() -> Iterator[_Override]:
    # Kubernetes sets names such as STREAMER_PORT, which have no double underscore.
    for name, text in sorted(os.environ.items()):
        if name.startswith(ENVIRONMENT_PREFIX) and "__" in name:
            yield tuple(name.removeprefix(ENVIRONMENT_PREFIX).lower().split("__")), text


def _parse_assignment(assignment: str) -> _Override:
    key, equals, text = assignment.partition("=")
    if not equals or "." not in key:
        raise ConfigError(f"--set takes TABLE.KEY=VALUE, such as model.seed=1, not {key!r}")
    return tuple(key.strip().split(".", 2)), text


def _parse_value(text: str) -> Any:
    """Lists and tables are TOML or JSON. Scalars stay text until pydantic converts them."""
    if not text.startswith(("[", "{")):
        return text
    with suppress(ValueError):
        return json.loads(text)
    with suppress(ValueError):
        return tomllib.loads(f"value = {text}")["value"]
    return text


def _describe_error(error: ErrorDetails) -> str:
    key = ".".join(map(str, error["loc"]))
    if error["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
        return f"{key} is not a setting"
    if error["type"] == "tuple_type":
        return f'{key} must be a list, such as ["a", "b"]'
    return f"{key}: {error['msg'].removeprefix('Value error, ')}"

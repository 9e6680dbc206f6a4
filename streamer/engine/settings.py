"""The settings that determine the Engine's output, and so belong in the journal."""

import hashlib
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any, Literal, get_args

import msgspec

from conformal.decision_settings import DecisionSettings, ReviewSettings
from conformal.label_rates import SelectionMode
from conformal.settings import Method, ModelSettings, check_method, require, require_integer

MAX_BATCH_SIZE = 100_000
MAX_SECONDS = 10**9


@dataclass(frozen=True)
class BatchSettings:
    method: Method = "bonferroni"
    size: int = 1
    timeout_seconds: float = 5.0

    def __post_init__(self) -> None:
        require_integer("size", self.size, 1, MAX_BATCH_SIZE)
        _require_duration("timeout_seconds", self.timeout_seconds)


@dataclass(frozen=True)
class LabelSettings:
    max_delay_seconds: float = 7_776_000.0  # 90 days
    selection: SelectionMode = "auto"

    def __post_init__(self) -> None:
        modes = get_args(SelectionMode)
        require(self.selection in modes, f"selection must be in {modes}, not {self.selection!r}")
        _require_duration("max_delay_seconds", self.max_delay_seconds)


@dataclass(frozen=True)
class OutputSettings:
    headers: tuple[str, ...] = ()  # copied besides the trace headers
    passthrough: tuple[str, ...] = ()
    key: Literal["batch", "input"] = "batch"
    p_values: Literal["all", "region", "none"] = "all"

    def __post_init__(self) -> None:
        for name in self.headers:
            message = f"headers has {name!r}, but the prefix 'streamer.' is reserved"
            require(not name.lower().startswith("streamer."), message)


@dataclass(frozen=True)
class Limits:
    """The size of each of the Engine's buffers."""

    open_batches: int = 50_000
    open_objects: int = 200_000
    pending_predictions: int = 200_000
    waiting_labels: int = 200_000
    remembered_ids: int = 400_000
    buffer_bytes: int = 2**30  # for each of open objects, pending predictions and waiting labels
    memory_bytes: int | None = None  # of the worker: the defaults above are scaled to it

    def __post_init__(self) -> None:
        for limit in fields(self):
            if (value := getattr(self, limit.name)) is not None:
                require_integer(limit.name, value, 1, 2**40)


@dataclass(frozen=True)
class EngineSettings:
    model: ModelSettings = field(default_factory=ModelSettings)
    batch: BatchSettings = field(default_factory=BatchSettings)
    labels: LabelSettings = field(default_factory=LabelSettings)
    limits: Limits = field(default_factory=Limits)
    decision: DecisionSettings = field(default_factory=DecisionSettings, kw_only=True)
    review: ReviewSettings = field(default_factory=ReviewSettings, kw_only=True)
    output: OutputSettings = field(default_factory=OutputSettings, kw_only=True)
    # Stored settings of semantics 1 lack this field. New settings must pass SEMANTICS.
    semantics: int = field(default=1, kw_only=True)
    # The service sets it: a fit takes effect at its ModelActivated, and not where it starts.
    deferred_training: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        check_method(self.batch.method, self.model, self.batch.size)

    @property
    def has_adaptive_levels(self) -> bool:
        return self.model.adaptive and self.semantics >= 2

    def get_tables(self) -> dict[str, Any]:
        """Return the user's tables, such as `model`, by name."""
        return {name: table for name, table in vars(self).items() if is_dataclass(table)}

    def describe_changes(self, old: "EngineSettings") -> list[str]:
        """Return "table.key: old -> new" for each key that differs."""
        return [
            f"{name}.{key}: {getattr(getattr(old, name), key)!r:.200} -> {value!r:.200}"
            for name, table in self.get_tables().items()
            for key, value in vars(table).items()
            if value != getattr(getattr(old, name), key)
        ]

    def compute_config_hash(self) -> str:
        """Return the `config` field of predictions.

        Defaults are left out, so a release that adds a key doesn't change the hash.
        """
        values = [_select_non_defaults(self.model), _select_non_defaults(self.batch)]
        values += filter(None, map(_select_non_defaults, (self.decision, self.review)))
        return hashlib.sha256(msgspec.json.encode(values, order="sorted")).hexdigest()[:8]


def _select_non_defaults(section: object) -> dict[str, object]:
    # The hash omits the measure that was the first default, so stored settings keep theirs.
    is_model = isinstance(section, ModelSettings)
    defaults = ModelSettings(measure="nearest-neighbour") if is_model else type(section)()
    return {
        key: int(value) if isinstance(value, float) and value.is_integer() else value
        for key, value in vars(section).items()
        if value != getattr(defaults, key)
    }


def _require_duration(key: str, seconds: float) -> None:
    message = f"{key} must be above 0 and at most {MAX_SECONDS:,}, not {seconds}"
    require(0 < seconds <= MAX_SECONDS, message)

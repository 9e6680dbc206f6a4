"""The settings of decisions. Reading them needs no compiled code."""

from dataclasses import dataclass, field

from conformal.settings import require, require_level

CURVE_LIMITS = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2)  # in metrics and summaries


@dataclass(frozen=True)
class DecisionSettings:
    max_error_rate: float | None = None
    max_error_rate_by_label: dict[str, float] = field(default_factory=dict)  # by decided label

    def __post_init__(self) -> None:
        if self.max_error_rate is not None:
            require_level("max_error_rate", self.max_error_rate)
        for label, limit in self.max_error_rate_by_label.items():
            require_level(f"max_error_rate_by_label[{label!r}]", limit)

    @property
    def has_limit(self) -> bool:
        return self.max_error_rate is not None or bool(self.max_error_rate_by_label)


@dataclass(frozen=True)
class ReviewSettings:
    sample_rate: float = 0.05

    def __post_init__(self) -> None:
        message = f"sample_rate must lie from 0 to 1, not {self.sample_rate!r}"
        require(0 <= self.sample_rate <= 1, message)

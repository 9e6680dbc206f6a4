"""What defines a predictor: the `[model]` keys, their defaults and their limits."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, get_args

from conformal.training.factory_strings import check_factory_string

MAX_FEATURES = 65_536
MAX_LABELS = 10_000
MAX_LABEL_INDICES = 2 * MAX_LABELS  # with the released labels, which keep their indices
MAX_TYPES = 100_000
MAX_NEIGHBOURS = 100
MAX_DELAY = 10_000
MAX_EXACT_BATCH = 256
MAX_PROBES = 4096
MAX_ERROR_BUDGET = 10**9

Mode = Literal["transductive", "inductive"]
Measure = Literal["auto", "classifier", "nearest-neighbour", "lac", "aps"]
Distance = Literal["euclidean", "cosine", "tangent", "learned"]
Method = Literal["bonferroni", "rankmax", "semi-bonferroni", "ranksum", "independent"]

EXACT_METHODS = ("rankmax", "semi-bonferroni", "ranksum")

AUTOMATIC_MEASURES = ("auto", "classifier")
# Setting any of these pins the measure "nearest-neighbour".
NEIGHBOUR_KEYS = ("mode", "distance", "neighbours", "image_shape", "fit_after", "index", "probes")

_TAXONOMY_PART = re.compile(r"label|attribute:.+|delay:[1-9][0-9]*")


def require(condition: bool, message: str) -> None:
    if not condition:
        raise ValueError(message)


def require_choice(key: str, value: str, choices: object) -> None:
    allowed = get_args(choices)
    require(value in allowed, f"{key} must be one of {', '.join(allowed)}, not {value!r}")


def require_integer(key: str, value: object, low: int, high: int) -> None:
    require(
        isinstance(value, int) and not isinstance(value, bool) and low <= value <= high,
        f"{key} must be an integer from {low:,} to {high:,}, not {value!r}",
    )


def require_level(key: str, value: object) -> None:
    require(
        isinstance(value, float) and 0 < value < 1,
        f"{key} must lie strictly between 0 and 1, not {value!r}",
    )


def resolve_measure(measure: str | None, explicit_keys: Iterable[str]) -> str:
    """Return the measure for the keys that a user set. `measure` is None if it isn't among them."""
    pinning_keys = [key for key in explicit_keys if key in NEIGHBOUR_KEYS]
    if measure is None:
        return "nearest-neighbour" if pinning_keys else "auto"
    require(
        measure not in AUTOMATIC_MEASURES or not pinning_keys,
        f"remove {', '.join(pinning_keys)}: measure {measure!r} has no nearest-neighbour keys",
    )
    return measure


@dataclass(frozen=True)
class ModelSettings:
    labels: tuple[str, ...] | None = None
    features: int | tuple[str, ...] | None = None
    significance: float = 0.05
    significance_by_type: dict[str, float] = field(default_factory=dict)
    taxonomy: tuple[str, ...] = ("label",)
    smoothed: bool = True
    seed: int = 0
    window: int = 100_000
    mode: Mode = "transductive"
    measure: Measure = "auto"
    distance: Distance = "euclidean"
    neighbours: int = 1
    image_shape: tuple[int, int] | None = None
    fit_after: int = 2000
    index: str = "auto"
    probes: int = 16
    adaptive: bool = True
    error_budget: float = 50.0

    def __post_init__(self) -> None:
        keys = [key for key in NEIGHBOUR_KEYS if getattr(self, key) != getattr(ModelSettings, key)]
        explicit_measure = None if self.measure == "auto" else self.measure
        object.__setattr__(self, "measure", resolve_measure(explicit_measure, keys))
        require_choice("mode", self.mode, Mode)
        require_choice("measure", self.measure, Measure)
        require_choice("distance", self.distance, Distance)
        require_integer("seed", self.seed, 0, 2**63 - 1)
        require_integer("neighbours", self.neighbours, 1, MAX_NEIGHBOURS)
        require_level("significance", self.significance)
        require(
            1 <= self.error_budget <= MAX_ERROR_BUDGET,
            f"error_budget must be from 1 to {MAX_ERROR_BUDGET:,}, not {self.error_budget!r}",
        )
        self._check_names()
        self._check_taxonomy()
        require_integer("window", self.window, self.delay, 2**31 - 1)
        require(
            (self.distance == "tangent") == (self.image_shape is not None),
            "distance 'tangent' and image_shape = [height, width] must be set together",
        )
        if self.image_shape is not None:
            self._check_image_shape(self.image_shape)
        if self.measure in ("lac", "aps"):
            self._check_probabilities()
        self._check_fitting()

    @property
    def delay(self) -> int:
        """The D of the taxonomy's `delay:D`, or 1 without it."""
        return next((int(part[6:]) for part in self.taxonomy if part.startswith("delay:")), 1)

    @property
    def attributes(self) -> tuple[str, ...]:
        """The attributes that the taxonomy needs of every object."""
        return tuple(part[10:] for part in self.taxonomy if part.startswith("attribute:"))

    def escape_type_part(self, text: str) -> str:
        """Escape `text` for a type name, where ("a/b", "c") must differ from ("a", "b/c")."""
        return text.replace("\\", "\\\\").replace("/", "\\/") if len(self.taxonomy) > 1 else text

    def _check_names(self) -> None:
        if self.labels is not None:
            require_integer("the number of labels", len(self.labels), 1, MAX_LABELS)
            require(len(set(self.labels)) == len(self.labels), "labels has a repeated name")
        if isinstance(self.features, tuple):
            require_integer("the number of features", len(self.features), 1, MAX_FEATURES)
            require(len(set(self.features)) == len(self.features), "features has a repeated name")
        elif self.features is not None:
            require_integer("features", self.features, 1, MAX_FEATURES)

    def _check_image_shape(self, shape: tuple[int, int]) -> None:
        require(len(shape) == 2, "image_shape must be [height, width]")
        for side in shape:
            require_integer("each side of image_shape", side, 1, MAX_FEATURES)
        pixels = shape[0] * shape[1]
        require_integer("the pixels of image_shape", pixels, 1, MAX_FEATURES)
        count = len(self.features) if isinstance(self.features, tuple) else self.features
        require(count in (None, pixels), f"image_shape has {pixels} pixels, but features {count}")

    def _require_defaults(self, keys: str, reason: str) -> None:
        for key in keys.split():
            require(getattr(self, key) == getattr(ModelSettings, key), f"remove {key}: {reason}")

    def _check_probabilities(self) -> None:
        prefix = f"measure '{self.measure}' reads the features as one probability for each label"
        labels, features = self.labels or (), self.features
        require(bool(labels), f"{prefix}: set labels, in the order of the probabilities")
        self._require_defaults("distance neighbours index probes", f"{prefix}, with no neighbours")
        count = len(features) if isinstance(features, tuple) else features
        require(count in (None, len(labels)), f"{prefix}: {len(labels)} labels, {count} features")
        if isinstance(features, tuple):
            require(
                all(
                    name == label or name not in labels
                    for name, label in zip(features, labels, strict=True)
                ),
                f"{prefix}: list features in the order of labels",
            )

    def _check_fitting(self) -> None:
        require_integer("fit_after", self.fit_after, 50, 2**31 - 1)
        require_integer("probes", self.probes, 1, MAX_PROBES)
        if self.distance != "learned":
            self._require_defaults("fit_after", "only distance 'learned' fits a metric")
        if self.mode != "inductive":
            self._require_defaults("index probes", "only mode 'inductive' has an index")
        if self.index not in ("auto", "Flat"):
            require(
                self.distance != "tangent", "remove index: tangent distance is searched exactly"
            )
            count = len(self.features) if isinstance(self.features, tuple) else self.features
            check_factory_string(self.index, count)

    def _check_taxonomy(self) -> None:
        for part in self.taxonomy:
            require(
                _TAXONOMY_PART.fullmatch(part) is not None,
                f"taxonomy takes 'label', 'attribute:NAME' and 'delay:D', not {part!r}",
            )
        kinds = ["delay" if part.startswith("delay:") else part for part in self.taxonomy]
        require(len(set(kinds)) == len(kinds), f"taxonomy {list(self.taxonomy)} repeats a part")
        require_integer("the taxonomy's delay", self.delay, 1, MAX_DELAY)
        for name, level in self.significance_by_type.items():
            require_level(f"significance_by_type[{name!r}]", level)
            require(
                self._could_name_type(name),
                f"significance_by_type names {name!r}, which is no type of this taxonomy",
            )

    def _could_name_type(self, name: str) -> bool:
        names = [self.escape_type_part(label) for label in self.labels or ()]
        labels = "|".join(map(re.escape, names)) or ".*"
        patterns = {"label": rf"(?:{labels}|\*)", "attribute": ".*", "delay": r"(?:[0-9]+|\*)"}
        pattern = "/".join(patterns[part.partition(":")[0]] for part in self.taxonomy)
        return re.fullmatch(pattern or "all", name, re.DOTALL) is not None


def check_method(method: str, settings: ModelSettings, batch_size: int) -> None:
    """Raise ValueError if `method` can't keep the levels of `settings` at `batch_size`."""
    require_choice("method", method, Method)
    require(
        method not in ("rankmax", "ranksum")
        or set(settings.significance_by_type.values()) <= {settings.significance},
        f"method '{method}' gives the whole batch one p-value, so it can't keep a level for each "
        "type: remove significance_by_type, or use 'bonferroni' or 'semi-bonferroni'",
    )
    require(
        method not in EXACT_METHODS or batch_size <= MAX_EXACT_BATCH,
        f"method '{method}' takes batches of at most {MAX_EXACT_BATCH} objects, not {batch_size:,}",
    )

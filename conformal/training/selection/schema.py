"""What the automatic model chose, and why. It is stored, and published, by field name."""

from typing import Literal

from msgspec import Struct

Reason = Literal[
    "initial", "pinned", "too_few_labels", "no_clear_gain", "clear_gain", "promising", "best"
]

_EXPLANATIONS: dict[Reason, str] = {
    "initial": "no models have been compared yet",
    "pinned": "model.measure is 'classifier'",
    "too_few_labels": "a comparison needs two labels with several examples each",
    "no_clear_gain": "no other candidate was clearly better",
    "clear_gain": "it was clearly better than the previous model",
    "promising": "a fitted candidate looked better, so a comparison on more examples follows",
    "best": "the previous model was fitted, and did no better",
}


class Candidate(Struct, frozen=True):
    """The defaults are the papers' machine. A classifier has no distance and no neighbours."""

    measure: Literal["nearest-neighbour", "classifier"] = "nearest-neighbour"
    distance: Literal["euclidean", "cosine", "learned"] = "euclidean"
    neighbours: int = 1

    @property
    def name(self) -> str:
        if self in (Candidate(), CLASSIFIER):
            return self.measure
        return f"{self.measure}:{self.distance}:{self.neighbours}"

    @property
    def is_fitted(self) -> bool:
        return self.measure == "classifier" or self.distance == "learned"


CLASSIFIER = Candidate("classifier")


class Selection(Struct, frozen=True):
    model: str  # a candidate's name
    reason: Reason
    fit: int = 0  # how many fits have been activated
    example_count: int = 0  # that the fit was trained on
    false_labels: dict[str, float] = {}  # per region, estimated, by candidate; the least first
    importances: dict[str, float] = {}  # of the leading features; those of all features sum to 1

    @property
    def explanation(self) -> str:
        return _EXPLANATIONS[self.reason]

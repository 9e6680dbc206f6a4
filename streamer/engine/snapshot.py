"""An immutable view of the Engine after a step: all that metrics and reports may read of it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict

from conformal.arrays import Floats, Ints
from conformal.decisions import LimitState
from conformal.label_rates import LabelSelection
from conformal.training.selection.schema import Selection
from conformal.type_levels import find_unmatched_keys
from streamer.engine.feature_counters import FeatureSnapshot
from streamer.engine.settings import EngineSettings
from streamer.engine.state.schema import UNTYPED_ALARM_KINDS, AlarmChange, AlarmKind


class StateSizes(Struct, frozen=True):
    """Each field is exported as the metric `streamer_<field>`."""

    examples: int
    example_bytes: int
    open_batches: int
    open_objects: int
    pending_predictions: int
    pending_share: float  # of predictions that are kept for their labels
    waiting_labels: int
    remembered_ids: int
    pending_fits: int


@dataclass(frozen=True)
class AlarmSnapshot:
    firing_types: Mapping[AlarmKind, Ints]  # an untyped kind has the single type 0
    evidence: Mapping[AlarmKind, Floats]  # by type; an alarm fires at 1
    raised_counts: Mapping[AlarmKind, int]
    history: tuple[AlarmChange, ...]  # the latest changes, oldest first
    recent_label_shares: Floats
    lifetime_label_shares: Floats

    def build_summary(self, type_names: Sequence[str], labels: Sequence[str]) -> dict[str, Any]:
        """Return the alarms with names for indices, ready for JSON."""

        def get_name(kind: AlarmKind, index: int | None) -> str | None:
            return None if index is None or kind in UNTYPED_ALARM_KINDS else type_names[index]

        shares = zip(labels, self.recent_label_shares, self.lifetime_label_shares, strict=True)
        return {
            "raised": dict(self.raised_counts),
            "firing": [
                {"kind": kind, "type": get_name(kind, index)}
                for kind, indices in self.firing_types.items()
                for index in indices
            ],
            "history": [
                asdict(each) | {"type": get_name(each.kind, each.type)} for each in self.history
            ],
            "label_shares": {
                label: {"recent": float(recent), "lifetime": float(lifetime)}
                for label, recent, lifetime in shares
            },
        }


@dataclass(frozen=True)
class DecisionSnapshot:
    limits: Mapping[str | None, LimitState]  # by decided label; None is the overall limit
    histogram: Floats  # of recent labelled proposals: see `conformal.decisions`


@dataclass(frozen=True)
class EngineSnapshot:
    shard: int
    settings: EngineSettings
    sizes: StateSizes
    labels: tuple[str, ...]
    type_names: tuple[str, ...]
    type_labels: tuple[int | None, ...]  # by type: its label, if the taxonomy has "label"
    type_sizes: Ints
    levels: Floats  # by type
    alarms: AlarmSnapshot
    features: FeatureSnapshot
    top_label_counts: Ints  # as in TopLabelCounter
    effective_levels: Floats  # by type, for its next prediction
    excess_errors: Floats  # by type; 0 with fixed levels
    peak_excess_errors: Floats  # by type: the largest after any label of the step
    selections: Mapping[int, Selection]  # of an automatic measure, by residue
    provisional_labels: Mapping[str, int]  # their counts of stored examples
    decisions: DecisionSnapshot = field(kw_only=True)
    label_selection: LabelSelection = field(kw_only=True)

    def find_unmatched_level_keys(self) -> list[str]:
        """Return the keys of `model.significance_by_type` that match no type so far."""
        model = self.settings.model
        return find_unmatched_keys(model.significance_by_type, self.type_names, len(model.taxonomy))


def find_unmatched_level_keys(snapshots: Iterable[EngineSnapshot]) -> list[str]:
    """Return the keys that match no type in any of these shards."""
    unmatched = [set(snapshot.find_unmatched_level_keys()) for snapshot in snapshots]
    return sorted(set.intersection(*unmatched)) if unmatched else []

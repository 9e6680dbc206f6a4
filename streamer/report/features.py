"""Summarises named features over shards, and describes what is probably wrong with them."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from typing import Any

from conformal.estimators.factory import takes_raw_features
from streamer.engine.snapshot import EngineSnapshot
from streamer.formats.values import quote_name

_MIN_EXAMPLES = 30
_MIN_ACCURACY_GAIN = 0.2
_MAX_LISTED_NAMES = 10

FeatureRows = dict[str, dict[str, Any]]


def summarise_features(snapshots: Collection[EngineSnapshot]) -> FeatureRows:
    """Shares are of the records that each shard accepted in its lifetime."""
    record_count = sum(snapshot.features.record_count for snapshot in snapshots)
    numbers, categories = Counter[str](), Counter[str]()
    statuses: dict[str, set[str]] = defaultdict(set)
    for snapshot in snapshots if record_count else ():
        features, is_fitted = snapshot.features, takes_raw_features(snapshot.settings.model)
        ignored = set(features.ignored_columns.tolist())
        for index, name in enumerate(features.names):
            numbers[name] += int(features.number_counts[index])
            categories[name] += int(features.category_counts[index])
            if index in ignored:
                statuses[name].add("identifier")
            elif index >= features.base_count:
                statuses[name].add("added" if is_fitted else "unused")
    return {
        name: {
            "missing_share": (record_count - numbers[name] - categories[name]) / record_count,
            "category_share": categories[name] / record_count,
            "number_share": numbers[name] / record_count,
            "status": max(statuses[name], default="used"),
        }
        for name in sorted(numbers)
    }


def describe_missing_shares(rows: FeatureRows) -> str:
    """Return the largest shares, or "" if no value is missing."""
    shares = Counter({name: row["missing_share"] for name, row in rows.items()})
    return _join_names(
        [f"{quote_name(name)} {100 * share:.3g}%" for name, share in (+shares).most_common()]
    )


def find_feature_problems(snapshots: Collection[EngineSnapshot]) -> Iterator[str]:
    rows = summarise_features(snapshots)
    if unused := [quote_name(name) for name, row in rows.items() if row["status"] == "unused"]:
        yield (
            f"The model ignores {_join_names(unused)}, which its first example lacked. "
            'With model.measure = "auto", new features are used from the next fit.'
        )
    if mixed := [
        quote_name(name)
        for name, row in rows.items()
        if 0 < row["category_share"] < row["number_share"] and row["status"] != "identifier"
    ]:
        yield (
            f"Some values of {_join_names(mixed)} are text among numbers, and were read as "
            "categories. Write numbers without units or thousands separators."
        )
    if order := _find_probability_order(snapshots):
        yield (
            "The class probabilities seem to be in another order than model.labels. They fit the "
            f"examples best as [{_join_names(list(map(quote_name, order)))}]: list model.labels in "
            "the order of your classifier's classes."
        )


def _find_probability_order(snapshots: Collection[EngineSnapshot]) -> list[str] | None:
    """Return each column's label, if that order makes the top probability far more accurate."""
    counted = [snapshot for snapshot in snapshots if snapshot.top_label_counts.any()]
    if not counted:
        return None
    from scipy.optimize import linear_sum_assignment  # It is slow to import.

    counts = sum((each.top_label_counts for each in counted[1:]), counted[0].top_label_counts)
    columns, labels = linear_sum_assignment(counts.T, maximize=True)
    gain = counts[labels, columns].sum() - counts.trace()
    if counts.sum() < _MIN_EXAMPLES or gain < _MIN_ACCURACY_GAIN * counts.sum():
        return None
    return [counted[0].labels[label] for label in labels]


def _join_names(texts: list[str]) -> str:
    more = len(texts) - _MAX_LISTED_NAMES
    return ", ".join(texts[:_MAX_LISTED_NAMES]) + f" and {more:,} more" * (more > 0)

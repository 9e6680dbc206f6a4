"""A run's summary, ready for JSON. The terminal and the report show the same figures."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from typing import Any

from streamer.engine.alarm_monitor import ALARM_KINDS
from streamer.engine.snapshot import find_unmatched_level_keys
from streamer.formats.values import quote_name
from streamer.report.binomial import NOISE_LEVEL, compute_binomial_tail, compute_confidence_interval
from streamer.report.collector import ResultCollector, TrialCounts, TrialStatistics
from streamer.report.features import (
    describe_missing_shares,
    find_feature_problems,
    summarise_features,
)
from streamer.report.models import summarise_models
from streamer.report.selection import (
    compute_effective_counts,
    estimate_rates,
    have_estimates,
    summarise_selection,
)

WITHIN_NOISE = "within noise"
TOO_FEW_TRIALS = "too few trials"
BELOW_LEVEL = "below its level"
TOO_MANY_ERRORS = "too many errors"
INCONCLUSIVE = "high, with late labels"
UNKNOWN = "unknown"

Summary = dict[str, Any]

_MIN_REGIONS_FOR_ADVICE = 100
_MIN_EXPECTED_ERRORS = 5  # With fewer, the test can't detect even a tripled error rate reliably.


def build_summary(collector: ResultCollector) -> Summary:
    alarms, batches = _summarise_alarms(collector), collector.batches
    alarmed = {
        alarm["type"]
        for alarm in (*alarms["history"], *alarms["firing"])
        if alarm["kind"] == "calibration"
    }
    # A journal of semantics 1 reproduces the statuses that it had.
    flag_small = any(settings.semantics >= 2 for settings in collector.settings)
    levels, snapshots = collector.levels.build_summary(), list(collector.snapshots.values())
    types, examples = collector.published.types.get_counts(), collector.examples.types.get_counts()
    has_estimate = have_estimates(snapshots)
    return {
        "predictions": collector.predictions,
        "objects": collector.region_sizes.total(),
        "labelled": collector.published.trial_count,
        "rejected": collector.rejections.total(),
        "types": evaluate_types(types, alarmed, flag_small, has_estimate),
        "labels": {
            name: _format_counts(counts, has_estimate)
            for name, counts in _sort_by_name(collector.published.labels.get_counts())
        },
        "batches": {
            "trials": batches["empty"] + batches["singleton"] + batches["multiple"],
            **{count: batches[count] for count in ("errors", "multiple", "empty")},
        },
        "decisions": collector.decisions.build_summary(),
        "examples": evaluate_types(examples, set(), flag_small, has_estimate),
        "selection": summarise_selection(snapshots, (types or examples).values()),
        "rejections": {
            reason: {"count": count, "first": collector.first_rejections[reason]}
            for reason, count in sorted(collector.rejections.items(), key=_get_reason_sort_key)
        },
        "counts": {name: count for name, count in sorted(collector.counts.items()) if count},
        "provisional_labels": _count_provisional_examples(collector),
        "unmatched_level_keys": find_unmatched_level_keys(collector.snapshots.values()),
        "levels": {name: levels[name] for name in sorted(levels, key=get_natural_sort_key)},
        "used_fixed_levels": collector.levels.used_fixed_levels,
        "features": summarise_features(collector.snapshots.values()),
        "models": summarise_models(collector.snapshots.values()),
        "alarms": alarms,
        "advice": _build_advice(collector),
    }


def compute_min_trial_count(level: float) -> int:
    """Return the number of trials that a test of the error rate needs at `level`."""
    return math.ceil(round(_MIN_EXPECTED_ERRORS / max(level, 1e-12), 3))


def get_natural_sort_key(name: str) -> list[str | int]:
    """Sort "2" before "10"."""
    return [int(p) if n % 2 else p for n, p in enumerate(re.split(r"([0-9]{1,30})", name))]


def _get_reason_sort_key(rejected: tuple[str, int]) -> tuple[bool, str]:
    """Sort orphaned labels last: they usually result from rejected objects."""
    return rejected[0] == "orphaned_label", rejected[0]


def _sort_by_name(counts_by_name: dict[str, TrialCounts]) -> list[tuple[str, TrialCounts]]:
    return sorted(counts_by_name.items(), key=lambda item: (get_natural_sort_key(item[0]), item[0]))


def _format_counts(counts: TrialCounts, has_estimate: bool) -> dict[str, Any]:
    row = {name: int(getattr(counts, name)) for name in ("trials", "errors", "multiple", "empty")}
    if counts.weighted_trials or not has_estimate:
        return row | estimate_rates(counts, has_estimate)
    return {**row, "interval": compute_confidence_interval(row["errors"], row["trials"])}


def evaluate_types(
    counts_by_name: dict[str, TrialCounts],
    alarmed: set[str],
    flag_small: bool = True,
    has_estimate: bool = True,
) -> dict[str, dict[str, Any]]:
    """`alarmed` names the types whose calibration alarm was raised.

    `flag_small` enables the status TOO_FEW_TRIALS. Unless `has_estimate`, every status is UNKNOWN.
    """
    types = _sort_by_name(counts_by_name)
    rows, threshold = {}, NOISE_LEVEL / 2 / max(len(types), 1)
    for name, counts in types:
        row = rows[name] = _format_counts(counts, has_estimate)
        is_known = row.setdefault("estimated_error_rate", counts.errors / counts.trials) is not None
        tested = compute_effective_counts(counts) if is_known else counts
        row |= _evaluate_type(tested, threshold, name in alarmed, flag_small)
        row |= {key: int(getattr(counts, key)) for key in ("new_labels", "new_label_errors")}
        if not is_known:
            row |= {"status": UNKNOWN, "tail": 1.0}
    return rows


def _evaluate_type(
    counts: TrialCounts, threshold: float, alarmed: bool, flag_small: bool
) -> dict[str, Any]:
    """Exclude new and provisional labels, whose errors are no evidence of miscalibration."""
    size = counts.trials - counts.new_labels
    trials, errors = round(size), round(counts.errors - counts.new_label_errors)
    # Rounded, since the last bits of a sum depend on the step boundaries.
    level = float(f"{(counts.expected_errors - counts.new_label_levels) / (size or 1):.9g}")
    tail = compute_binomial_tail(errors, trials, level) if trials else 1.0
    if tail >= threshold:
        is_small = flag_small and trials < compute_min_trial_count(level)
        status = TOO_FEW_TRIALS if is_small else WITHIN_NOISE
    elif errors < trials * level:
        status = BELOW_LEVEL
    else:
        # Predictions with late labels share a calibration set, so their errors are correlated
        # and the binomial tail is too small. The calibration alarm corrects for this.
        status = (
            INCONCLUSIVE if 10 * counts.late > counts.trials and not alarmed else TOO_MANY_ERRORS
        )
    return {
        "level": level if trials else float(f"{counts.expected_errors / counts.trials:.9g}"),
        "mean_region_size": counts.region_sizes / counts.trials,
        "tail": tail,
        "status": status,
    }


def _count_provisional_examples(collector: ResultCollector) -> dict[str, int]:
    counts = Counter[str]()
    for _, snapshot in sorted(collector.snapshots.items()):
        counts.update(snapshot.provisional_labels)
    return dict(counts.most_common())


def _summarise_alarms(collector: ResultCollector) -> dict[str, Any]:
    """Return this run's alarm changes, and the alarms firing at its end."""
    firing, history = [], []
    raised, recent, lifetime = dict.fromkeys(ALARM_KINDS, 0), Counter[str](), Counter[str]()
    for shard, first in sorted(collector.first_examples.items()):
        snapshot = collector.snapshots[shard]
        now = snapshot.alarms.build_summary(snapshot.type_names, snapshot.labels)
        firing += [{"shard": shard} | alarm for alarm in now["firing"]]
        history += [{"shard": shard} | c for c in now["history"] if c["examples"] >= first]
        for kind in ALARM_KINDS:
            raised[kind] += now["raised"][kind] - collector.earlier_alarms[shard][kind]
        for label, shares in now["label_shares"].items():
            recent[label] += shares["recent"] / len(collector.first_examples)
            lifetime[label] += shares["lifetime"] / len(collector.first_examples)
    return {
        "raised": raised,
        "firing": firing,
        "history": history,
        "label_shares": {
            label: {"recent": recent[label], "lifetime": lifetime[label]}
            for label in sorted(lifetime, key=get_natural_sort_key)
        },
    }


def _build_advice(collector: ResultCollector) -> list[str]:
    advice = list(find_feature_problems(collector.snapshots.values()))
    sizes, snapshots = collector.warm_region_sizes, collector.snapshots.values()
    multiple = sum(count for size, count in sizes.items() if size > 1)
    could_learn = any(
        settings.model.measure == "nearest-neighbour" and settings.model.distance != "learned"
        for settings in collector.settings
    )
    if could_learn and sizes.total() >= _MIN_REGIONS_FOR_ADVICE and 2 * multiple > sizes.total():
        advice.append(
            f"{multiple / sizes.total():.0%} of regions hold several labels. "
            "The automatic model may shrink them: --set model.measure=auto, without "
            "nearest-neighbour keys such as model.distance."
        )
    if missing := describe_missing_shares(summarise_features(snapshots)):
        advice.append(f"Missing values: {missing}.")
    if _is_sorted_by_label(collector.examples):
        advice.append("The examples come sorted by label. For a file, --shuffle SEED undoes that.")
    labels = [label for each in snapshots for label in each.labels]
    types = [name for each in snapshots for name in each.type_names]
    for kind, names in (("labels", labels), ("types", types)):
        if pair := _find_similar_names(names):
            first, second = (quote_name(name) for name in pair)
            if unicodedata.normalize("NFC", pair[0]) == unicodedata.normalize("NFC", pair[1]):
                first, second = ascii(pair[0]), ascii(pair[1])
            advice.append(f"{first} and {second} look alike, but count as two {kind}.")
            break
    return advice


def _is_sorted_by_label(examples: TrialStatistics) -> bool:
    sizes = [counts.trials for counts in examples.labels.get_counts().values()]
    return 1 < examples.label_runs == len(sizes) and sum(sizes) - max(sizes) >= 10 * (
        len(sizes) - 1
    )


def _find_similar_names(names: Iterable[str]) -> tuple[str, str] | None:
    spellings: dict[str, str] = {}
    for name in sorted(set(names)):
        parts = unicodedata.normalize("NFKC", name).casefold().split("/")
        normalised = "/".join(part.strip().rstrip(".\0") for part in parts)
        if spellings.setdefault(normalised, name) != name:
            return spellings[normalised], name
    return None

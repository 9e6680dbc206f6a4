from streamer.monitoring.catalogue import group_into_families
from streamer.monitoring.feature_series import MAX_FEATURE_SERIES, collect_feature_samples
from tests.streamer.engine.test_named_features import make_record
from tests.support.events import make_engine


def collect_missing_counts(*rows):
    events = [make_record(index, row, "y") for index, row in enumerate(rows)]
    samples = collect_feature_samples(make_engine().step(events).snapshot.features, {})
    families = {family.name: family.samples for family in group_into_families(samples)}
    assert families["conformal_feature_records"][0].value == len(rows)
    return {each.labels["feature"]: each.value for each in families["conformal_feature_missing"]}


def test_each_feature_has_a_count_of_missing_values():
    assert collect_missing_counts({"a": 1, "b": None}, {"a": "x"}) == {"a": 0, "b": 2}


def test_a_wide_schema_has_series_only_for_missing_features():
    row = {f"f{index}": 1 for index in range(MAX_FEATURE_SERIES + 1)}
    assert collect_missing_counts(row, row | {"f7": None}) == {"f7": 1}

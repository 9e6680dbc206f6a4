import pytest

from streamer.errors import StateMismatchError
from streamer.kafka.admin import ClusterAdmin
from streamer.kafka.errors import KafkaRefusedError
from streamer.kafka.topics import prepare_topics


def prepare_and_get_configs(app, **settings):
    config = app.load_config(settings)
    with ClusterAdmin(config.kafka) as cluster:
        prepare_topics(cluster, config)
        return {name: cluster.get_topic_config(name) for name in (app.journal, app.predictions)}


def test_missing_topics_are_created_with_the_shard_count_and_audit_retention(app):
    app.create_topics(app.objects, partitions=6)
    configs = prepare_and_get_configs(app, **{"kafka.shards": 2, "audit.keep_days": 2})
    counts = {
        name: count
        for name, count in app.get_partition_counts().items()
        if name.startswith(app.name)
    }
    assert counts == {
        app.objects: 6,
        app.examples: 6,
        app.predictions: 2,
        app.dead_letters: 2,
        app.journal: 2,
        app.checkpoints: 4,
        app.manifests: 4,
    }
    assert configs[app.predictions]["retention.ms"] == str(2 * 86_400_000)
    assert configs[app.journal].items() >= {("retention.ms", "-1"), ("cleanup.policy", "delete")}
    with pytest.raises(StateMismatchError, match=r"kafka\.shards is 3.*restore the setting"):
        prepare_and_get_configs(app, **{"kafka.shards": 3})


def test_several_shards_need_inputs_with_equal_partition_counts(app):
    app.create_topics(app.objects, partitions=3)
    app.create_topics(app.examples, partitions=2)
    with pytest.raises(StateMismatchError, match="same number of partitions"):
        prepare_and_get_configs(app, **{"kafka.shards": 2})
    assert app.journal not in app.get_partition_counts()


def test_a_compacted_journal_is_refused(app):
    app.create_topics(app.journal, config={"cleanup.policy": "compact"})
    with pytest.raises(KafkaRefusedError, match="is compacted"):
        prepare_and_get_configs(app)


def test_a_journal_with_finite_retention_logs_a_warning(app, caplog):
    app.create_topics(app.journal, config={"retention.ms": 3_600_000})
    prepare_and_get_configs(app)
    assert "retention.ms" in caplog.text

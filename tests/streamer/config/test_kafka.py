import pytest

from streamer.config.kafka import parse_timestamp_ms
from streamer.config.load import load_config
from streamer.errors import ConfigError


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("kafka.bootstrap_servers=user:hunter2@broker:9092", "HOST:PORT"),
        ("kafka.bootstrap_servers=broker:99999", "HOST:PORT"),
        ("kafka.predictions_topic=objects", "objects has two uses"),
        ("kafka.examples_topic=conformal-journal", "two uses"),
        ("kafka.application=a b", "letters, digits"),
        ("kafka.predict_from=soon", "ISO 8601"),
        ("kafka.sasl_password=hunter2", "security_protocol is PLAINTEXT"),
        ("kafka.ssl_ca_file=ca.pem", "security_protocol is PLAINTEXT"),
        ("kafka.security_protocol=SASL_SSL", "needs sasl_username and sasl_password"),
        ("kafka.shards=0", "kafka.shards"),
        ("audit.keep_days=nan", "audit.keep_days"),
    ],
)
def test_an_invalid_setting_is_refused_without_showing_secrets(assignment, message):
    with pytest.raises(ConfigError, match=message) as raised:
        load_config(None, [assignment])
    assert "hunter2" not in str(raised.value)


def test_several_brokers_can_be_listed():
    config = load_config(None, ["kafka.bootstrap_servers=a.example:1, [::1]:2,b"])
    assert config.kafka.bootstrap_servers == "a.example:1,[::1]:2,b"


def test_a_timestamp_defaults_to_utc_and_can_be_an_age():
    texts = ["1970-01-02", "1970-01-02T01:00:00+01:00", "1970-01-02T00:00:00Z", "1d", "24h"]
    assert {parse_timestamp_ms(text, now_ms=2 * 86_400_000) for text in texts} == {86_400_000}


def test_predict_from_accepts_a_toml_datetime(tmp_path):
    file = tmp_path / "streamer.toml"
    file.write_text("[kafka]\npredict_from = 1970-01-01T00:00:01Z\n")
    assert parse_timestamp_ms(load_config(file).kafka.predict_from, 0) == 1_000

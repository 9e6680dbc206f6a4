from collections.abc import Iterator

from streamer.check.finding import Finding
from streamer.check.sample import check_sample
from streamer.check.stored_state import check_stored_state
from streamer.check.topics import check_inputs, check_outputs
from streamer.config.load import Config
from streamer.engine.engine import Engine
from streamer.errors import StreamerError
from streamer.formats.decode import RecordDecoder
from streamer.kafka.admin import ClusterAdmin


def run_checks(config: Config, sample_size: int) -> Iterator[Finding]:
    """Run every check, in the order in which problems must be fixed."""
    decoder = RecordDecoder(config)
    yield Finding("ok", "configuration", f"valid, with hash {config.engine.compute_config_hash()}")
    try:
        admin = ClusterAdmin(config.kafka)
    except StreamerError as error:
        yield Finding("problem", "connection", str(error))
        return
    with admin:
        yield Finding("ok", "connection", f"connected to {config.kafka.bootstrap_servers}")
        engines: dict[int, Engine] = {}
        for subject, findings in {
            "inputs": check_inputs(admin),
            "outputs": check_outputs(admin, config),
            "state": check_stored_state(admin, config, engines),
            "sample": check_sample(admin, config, decoder, engines, sample_size),
        }.items():
            try:
                yield from findings
            except StreamerError as error:
                yield Finding("problem", subject, str(error))

import json
import logging
import subprocess
import sys

from streamer.monitoring.logs import TerminalFormatter

PROGRAM = """
import logging, warnings
from streamer.monitoring.logs import configure_logging
configure_logging()
logging.getLogger("streamer.service").info("two\\nlines", extra={"shard": 3})
logging.getLogger("kafka.producer").info("a payload")
warnings.warn("careful")
raise KeyError("a bug")
"""


def test_without_a_terminal_every_line_is_json_even_a_crash():
    result = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    info, warning, crash = map(json.loads, result.stderr.splitlines())
    assert info.pop("time").endswith("+00:00")
    assert info == {
        "level": "info",
        "logger": "streamer.service",
        "message": "two\nlines",
        "shard": 3,
    }
    assert "careful" in warning["message"]
    assert "KeyError: 'a bug'" in crash["exception"]
    assert result.returncode == 1


def test_on_a_terminal_control_characters_are_escaped():
    record = logging.makeLogRecord({"msg": "alarm", "levelname": "INFO", "type": "é\x1b[2J\n"})
    assert TerminalFormatter().format(record).endswith(r"alarm type=é\x1b[2J\n")

import os
import re
import subprocess
import sys

from confluent_kafka.admin import AdminClient

from tests.support.application import wait_until
from tests.support.files import run_cli


def parse_digit_rows(output):
    return [line.split() for line in output.splitlines() if re.match(r" +\d +\d{3} ", line)]


def test_the_demo_shows_regions_and_every_digit_within_noise_of_its_target():
    output = run_cli("demo").stdout
    rows = parse_digit_rows(output)
    assert [row[0] for row in rows] == list("0123456789")
    assert sum(int(row[1]) for row in rows) == 1_797
    assert {(row[7], *row[-2:]) for row in rows} == {("5.00%", "within", "noise")}
    assert "region {" in output
    decided, wrong = (
        int(re.search(rf"([\d,]+) {text}", output)[1].replace(",", ""))
        for text in ("were decided", "decisions were wrong")
    )
    assert decided > 900 and wrong < 0.03 * decided


def test_the_demo_needs_neither_unicode_nor_an_import_of_scikit_learn():
    command = [sys.executable, "-X", "importtime", "-m", "streamer", "demo"]
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    process = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert len(parse_digit_rows(process.stdout.replace("|", " "))) == 10
    assert "numpy" in process.stderr and "sklearn" not in process.stderr


def test_the_kafka_demo_gives_the_same_counts_and_deletes_its_topics(bootstrap_servers):
    result = run_cli("demo", "--kafka", bootstrap_servers)
    rows = parse_digit_rows(result.stdout)
    assert len(rows) == 10 and rows == parse_digit_rows(run_cli("demo").stdout)
    assert "1,797 predictions came back" in result.stdout
    name = re.search(r"demo-\w+", result.stderr)[0]
    admin = AdminClient({"bootstrap.servers": bootstrap_servers})
    wait_until(lambda: not any(name in topic for topic in admin.list_topics(timeout=60).topics))

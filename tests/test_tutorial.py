"""Runs the commands of docs/tutorial.md in one shell, and checks the output that it shows."""

import os
import re
import signal
import subprocess
import sys
from contextlib import suppress

import pytest

from deploy.kafka.broker import find_free_ports
from tests.support.application import ROOT
from tests.support.audit_helpers import wait_until_read

CODE_BLOCK = re.compile(r"```sh\n(.*?)```\n(?:```text\n(.*?)```)?", re.DOTALL)
END_MARKER = "-- the block is done --"


@pytest.fixture
def shell(tmp_path):
    """Runs commands in an empty directory, and returns what they print."""
    bin_directory, working_directory = tmp_path / "bin", tmp_path / "week"
    bin_directory.mkdir()
    working_directory.mkdir()
    for name, arguments in (("python", ""), ("streamer", "-m streamer")):
        (bin_directory / name).write_text(f'#!/bin/sh\nexec "{sys.executable}" {arguments} "$@"\n')
        (bin_directory / name).chmod(0o755)
    environment = {key: text for key, text in os.environ.items() if "STREAMER_" not in key}
    environment |= {"PATH": f"{bin_directory}:{os.environ['PATH']}", "PYTHONPATH": str(ROOT)}
    with subprocess.Popen(
        ["bash", "-e", "-o", "pipefail"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        cwd=working_directory,
        env=environment,
        start_new_session=True,
    ) as bash:

        def run_commands(commands):
            print(f"{commands}\necho\necho '{END_MARKER}'", file=bash.stdin, flush=True)
            lines = []
            while (line := bash.stdout.readline()).strip() != END_MARKER:
                assert line, f"these commands failed:\n{commands}\n{''.join(lines)}"
                lines.append(line)
            return "".join(lines)

        yield run_commands
        with suppress(ProcessLookupError):
            os.killpg(bash.pid, signal.SIGKILL)


@pytest.mark.timeout(600)
def test_the_tutorial_commands_print_the_documented_output(app, shell):
    page = (ROOT / "docs" / "tutorial.md").read_text()
    app.objects, app.examples = f"{app.name}-scans", f"{app.name}-reviews"
    replacements = {
        "pathology": app.name,
        "localhost:9092": app.settings["kafka.bootstrap_servers"],
        "127.0.0.1:9464": f"127.0.0.1:{find_free_ports(1)[0]}",
    }
    for original, replacement in replacements.items():
        page = page.replace(original, replacement)
    blocks, serving = CODE_BLOCK.findall(page), False
    assert len(blocks) == page.count("```sh") > 10
    for commands, expected_output in blocks:
        # Standard input is the script itself, which no command may consume.
        output = shell(f"{{\n{commands}}} </dev/null")
        print(commands, output)
        for line in expected_output.splitlines():
            pattern = ".*".join(re.escape(" ".join(part.split())) for part in line.split("..."))
            assert re.search(pattern, " ".join(output.split())), f"{line!r} isn't in\n{output}"
        serving = serving or "streamer run" in commands
        if serving and re.search("streamer (send|run)", commands):  # A person would pause here.
            wait_until_read(app)

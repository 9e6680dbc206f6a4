"""External programs that some tests need."""

import os
import shutil

import pytest


def require_program(name):
    """Return the program's path. If it is missing, skip the test, or fail it under CI."""
    if path := shutil.which(name):
        return path
    if os.environ.get("CI") == "true":
        pytest.fail(f"{name} is not on PATH", pytrace=False)
    pytest.skip(f"{name} is not on PATH")

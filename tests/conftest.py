import os
from pathlib import Path

import pytest

pytest_plugins = ["tests.support.broker"]


def pytest_collection_modifyitems(items):
    """Start with the longest tests, so that no worker is left with them at the end."""
    items.sort(key=lambda item: item.path.name not in ("test_tutorial.py", "test_project.py"))


@pytest.fixture(scope="session")
def data_directory():
    directory = Path(os.environ.get("DATA", "../shared/data")).resolve()
    if not (directory / "zip.train.gz").exists():
        pytest.skip(f"the papers' data sets aren't in {directory}: give their directory with DATA=")
    return directory

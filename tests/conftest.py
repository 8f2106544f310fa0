"""Fixtures shared by the tests that need transformers or a real server."""

import os
import signal
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent

# So that a run that is terminated still stops the servers that its fixtures started.
signal.signal(signal.SIGTERM, signal.default_int_handler)


@pytest.fixture(scope="session")
def plumbline():
    """The binary under test: $PLUMBLINE_BIN, or the debug build."""
    path = Path(os.environ.get("PLUMBLINE_BIN") or ROOT / "target/debug/plumbline")
    if not path.exists():
        pytest.fail(f"{path} is missing: run `cargo build` first")
    return path


@pytest.fixture(scope="session")
def test_data():
    """The folder with the corpora, the captures and the scripts that start real servers."""
    folder = os.environ.get("PLUMBLINE_TEST_DATA")
    if not folder:
        pytest.skip("needs PLUMBLINE_TEST_DATA")
    return Path(folder).resolve()

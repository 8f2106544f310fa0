"""Ten faults and three healthy servers: what `check` and the live shadow make of each."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.real, pytest.mark.slow]


def test_every_fault_is_named_and_no_healthy_server_is_convicted(plumbline, test_data, tmp_path):
    bench = Path(__file__).parents[2] / "bench/verdicts.py"

    assert subprocess.run([sys.executable, bench, tmp_path, "--binary", plumbline]).returncode == 0

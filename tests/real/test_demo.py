"""`plumbline demo`, as a new user runs it."""

import re
import subprocess

import pytest

from answers import has_loop
from servers import START_SECONDS

pytestmark = [pytest.mark.real, pytest.mark.usefixtures("test_data")]


def test_the_demo_shows_a_loop_its_rescue_and_the_culprit(plumbline):
    done = subprocess.run(
        [plumbline, "demo"], stdout=subprocess.PIPE, text=True, timeout=START_SECONDS
    )

    print(done.stdout)
    assert done.returncode == 0
    *_, fault, rescue, verdict = re.split(r"^[123]\. ", done.stdout, flags=re.MULTILINE)
    assert "and a loop from character" in fault
    assert "rescued from a loop" in rescue and not has_loop(rescue)
    found = re.search(r"finds `faulty` .* rounding explains ([\d.]+): a mismatch", verdict)
    differences = re.findall(r"([+-][\d.]+) *$", verdict[: found.start()], flags=re.MULTILINE)
    assert max(abs(float(it)) for it in differences) > float(found[1])

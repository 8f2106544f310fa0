"""`plumbline demo`, as a new user runs it."""

import re
import subprocess

import pytest

from answers import has_loop
from servers import START_SECONDS

pytestmark = [pytest.mark.real, pytest.mark.usefixtures("test_data")]


def test_the_demo_shows_a_loop_its_rescue_the_culprit_and_a_mended_call(plumbline):
    done = subprocess.run(
        [plumbline, "demo"], stdout=subprocess.PIPE, text=True, timeout=START_SECONDS
    )

    print(done.stdout)
    assert done.returncode == 0
    *_, fault, rescue, verdict, call = re.split(r"^[1-4]\. ", done.stdout, flags=re.MULTILINE)
    assert "and a loop from character" in fault
    assert "rescued from a loop" in rescue and not has_loop(rescue)
    found = re.search(r"finds `faulty` .* rounding explains ([\d.]+): a mismatch", verdict)
    differences = re.findall(r"([+-][\d.]+) *$", verdict[: found.start()], flags=re.MULTILINE)
    assert max(abs(float(it)) for it in differences) > float(found[1])
    assert re.search(r"faulty server +\| no call", call) and "was broken" in call
    assert 'the call get_weather({"city":"Paris"})' in call

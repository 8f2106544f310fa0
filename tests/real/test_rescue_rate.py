"""At least 95% of a real server's loops reach no client, with a fallback and without."""

import pytest

import rescue

pytestmark = [pytest.mark.real, pytest.mark.slow, pytest.mark.usefixtures("test_data")]


def test_nineteen_in_twenty_loops_are_rescued(plumbline):
    assert rescue.main([str(plumbline)]) == 0

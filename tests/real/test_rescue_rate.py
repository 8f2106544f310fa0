"""At least 90% of a real server's loops end as loop-free answers, with a fallback and without."""

import pytest

import rescue

pytestmark = [pytest.mark.real, pytest.mark.slow, pytest.mark.usefixtures("test_data")]


def test_nine_in_ten_loops_are_rescued(plumbline):
    assert rescue.main([str(plumbline)]) == 0

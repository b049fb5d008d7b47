import itertools

import pytest

from oscilloscope.auto._spacing import SPARSE, thinning


@pytest.mark.parametrize(("ratio", "count"), [(25, 427), (10, 185)])
def test_a_million_steps_give_few_points_and_no_wide_gap(ratio, count):
    trigger = thinning(ratio)
    steps = [step for step in itertools.chain(range(1, 10**4), range(10**4, 10**6 + 1, 10)) if trigger(step)]
    assert steps[: 2 * ratio] == list(range(1, 2 * ratio + 1)) and (len(steps), steps[-1]) == (count, 10**6)
    assert all(later - step <= max(1, step / ratio) for step, later in itertools.pairwise(steps))


def test_under_fit_a_short_run_still_has_a_curve_and_a_long_one_no_wide_gap():
    often, seldom = ([step for step in range(1, 10**4) if trigger(step)] for trigger in SPARSE)
    assert sum(step <= 50 for step in often) > 20
    assert all(later - step <= max(1, min(step / 5, 100), step / 25) for step, later in itertools.pairwise(often))
    assert [step for step in seldom if step <= 2000] == [1, 2, 3, 5, 10, 20, 50, 100, 200, 500, 1000, 2000]

import itertools

import pytest

from oscilloscope.auto._spacing import thinning


@pytest.mark.parametrize(("ratio", "count"), [(25, 427), (10, 185)])
def test_a_million_steps_give_few_points_and_no_wide_gap(ratio, count):
    trigger = thinning(ratio)
    steps = [step for step in itertools.chain(range(1, 10**4), range(10**4, 10**6 + 1, 10)) if trigger(step)]
    assert steps[: 2 * ratio] == list(range(1, 2 * ratio + 1)) and (len(steps), steps[-1]) == (count, 10**6)
    assert all(later - step <= max(1, step / ratio) for step, later in itertools.pairwise(steps))

"""Values that are recorded only if a condition on the device holds."""

import numpy as np
import pytest

import measurements
import oscilloscope as osc
from oscilloscope.arrays import Conditional
from tests.measurements.helpers import FRAMEWORKS, convert
from tests.support import Recorded


def positive(state):
    x = state["x"]
    return Conditional(x > 0, {"x": x, "large": Conditional(x > 2, x), "none": None})


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_value_is_recorded_returned_and_averaged_only_where_its_conditions_hold(framework):
    recorded = Recorded()
    recorded.add("each", osc.every(1), positive)
    recorded.add("mean", osc.every(3), measurements.window(positive))
    recorded.add("least", osc.every(3), measurements.window(positive, "min"))
    for step, x in enumerate([np.nan, 2, 4, -1, 1, -1], 1):
        returned = recorded.scope.record(step, convert(framework, {"x": np.float32(x)}))
        assert list((returned or {}).get("each", ())) == ["x", "large"][: (x > 0) + (x > 2)]
        recorded.scope.load_state_dict(recorded.scope.state_dict())
    assert (recorded.series("each/x"), recorded.series("each/large")) == ({2: 2, 3: 4, 5: 1}, {3: 4})
    assert (recorded.series("mean/x"), recorded.series("mean/large")) == ({3: 3, 6: 1}, {3: 4})
    assert recorded.series("least/x") == {3: 2, 6: 1}


def test_a_value_outlives_the_donation_of_its_arrays():
    recorded, x = Recorded(), convert("jax", np.ones(2, "float32"))
    recorded.add("x", osc.every(1), lambda state: Conditional(True, state["x"]))
    returned = recorded.scope.record(1, {"x": x})
    x.delete()
    assert returned["x"].tolist() == [1, 1]


def test_a_condition_is_one_boolean():
    recorded = Recorded()
    recorded.add("x", osc.every(1), lambda state: Conditional(np.ones(2, bool), 1.0))
    with pytest.raises(ValueError, match="The condition of 'x' must be one boolean"):
        recorded.scope.record(1, {})

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import measurements
import oscilloscope as osc
from tests.support import Clock, Recorded


def fired(trigger, steps):
    recorded = Recorded()
    recorded.add("a", trigger, lambda s: 1)
    for step in steps:
        recorded.scope.record(step, {})
    return recorded.steps("a")


@pytest.mark.parametrize(
    ("trigger", "expected"),
    [
        (osc.every(5), [0, 5, 10]),
        (osc.every(5, offset=2), [2, 7, 12]),
        (osc.every(3, offset=7), [7, 10]),
        (osc.at(9, 3), [3, 9]),
        (osc.between(3, 6), [3, 4, 5]),
        (osc.between(11), [11, 12]),
        (osc.log_spaced(3), [1, 2, 5, 10]),
        (osc.log_spaced(2, start=3), [3, 9]),
        (osc.never(), []),
        (osc.at_end() | osc.epoch_end(), []),
        (osc.every(4) | osc.at(1), [0, 1, 4, 8, 12]),
        (osc.every(2) & osc.every(3), [0, 6, 12]),
        (~osc.between(2, 12), [0, 1, 12]),
        ((lambda step: step == 7) | osc.at(1), [1, 7]),
        ((lambda step: step > 7) & osc.every(5), [10]),
    ],
    ids=repr,
)
def test_steps(trigger, expected):
    assert fired(trigger, range(13)) == expected
    assert [step for step in range(13) if trigger(step)] == expected


def test_log_spaced_reaches_large_steps():
    trigger = osc.log_spaced(1)
    assert [trigger(step) for step in (10**9 - 1, 10**9, 10**9 + 1)] == [False, True, False]


simple = st.one_of(
    st.builds(lambda n, k: (osc.every(n, k), set(range(k, 60, n))), st.integers(1, 9), st.integers(0, 20)),
    st.builds(lambda steps: (osc.at(*steps), steps), st.sets(st.integers(0, 59), min_size=1)),
    st.builds(lambda a, n: (osc.between(a, a + n), set(range(a, a + n))), st.integers(0, 40), st.integers(1, 19)),
)
combined = st.recursive(
    simple,
    lambda inner: st.one_of(
        st.builds(lambda a, b: (a[0] | b[0], a[1] | b[1]), inner, inner),
        st.builds(lambda a, b: (a[0] & b[0], a[1] & b[1]), inner, inner),
        st.builds(lambda a: (~a[0], set(range(60)) - a[1]), inner),
    ),
    max_leaves=5,
)


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(combined, st.lists(st.integers(0, 59)))
def test_combinations_act_as_sets_in_any_order_of_steps(pair, steps):
    trigger, members = pair
    assert fired(trigger, steps) == [step for step in steps if step in members]


@pytest.mark.parametrize(
    ("trigger", "expected"),
    [
        (osc.every(2) | osc.at_end(), ["step 2", "step 4", "end 4"]),
        (osc.epoch_end(), ["epoch 1", "epoch 2", "epoch 3", "epoch 4"]),
        (osc.epoch_end() & osc.every(2), ["epoch 2", "epoch 4"]),
        (osc.epoch_end() & (osc.at(1) | osc.at(3)), ["epoch 1", "epoch 3"]),
        (~osc.every(2), ["step 1", "step 3"]),
    ],
    ids=repr,
)
def test_events(trigger, expected):
    recorded = Recorded()
    recorded.add("a", trigger, lambda s: f"{s['call']} {s['step']}")
    for step in range(1, 5):
        recorded.scope.record(step, {"call": "step"})
        recorded.scope.end_epoch(step, {"call": "epoch"})
    recorded.scope.finish(4, {"call": "end"})
    assert [point["value"] for point in recorded.store["a"]] == expected


def test_every_seconds_keeps_its_time_per_registration_and_restarts_on_rewind():
    clock, trigger = Clock(), osc.every_seconds(10)
    recorded = Recorded(clock=clock)
    recorded.add("a", trigger, lambda s: 1)
    for step in range(8):
        if step == 1:
            recorded.add("b", trigger, lambda s: 1)
        clock.now = 4.0 * step
        recorded.scope.record(step, {})
    assert (recorded.steps("a"), recorded.steps("b")) == ([0, 3, 6], [1, 4, 7])
    recorded.scope.rewind(2)
    assert recorded.scope.record(3, {}) == {"a": 1, "b": 1}


def test_a_trigger_of_ones_own_has_state_per_registration():
    class Doubling(osc.Trigger):
        def start(self):
            self.next = 1

        def due(self, moment):
            return moment.step >= self.next

        def fired(self, moment):
            self.next = 2 * moment.step

    trigger = Doubling()
    assert fired(trigger, range(10)) == fired(trigger, range(10)) == [1, 2, 4, 8]


def test_budget_takes_its_share_and_does_not_count_the_first_run():
    clock, costs = Clock(), iter([500.0, *[2.0] * 100])

    def costly(state):
        clock.now += next(costs)
        return 1

    recorded = Recorded(clock=clock)
    recorded.add("a", osc.budget(0.02), costly)
    for step in range(1, 400):
        clock.now += 1
        recorded.scope.record(step, {})
    assert recorded.steps("a") == [1, 2, 100, 198, 296, 394]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: osc.every(0), "1 or more"),
        (lambda: osc.every(2.5), "must be an integer"),
        (osc.at, "at least one step"),
        (lambda: osc.between(5, 5), "holds no step"),
        (lambda: osc.every_seconds(0), "greater than 0"),
        (lambda: osc.budget(2), "0.02 for 2%"),
        (lambda: osc.every(2) or osc.at_end(), r"Combine triggers with \|"),
        (lambda: osc.every(2) | osc.at_end, "must be called"),
        (lambda: fired(lambda step: None, [1]), "must return True or False"),
    ],
)
def test_misuse(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_a_scope_runs_each_measurement_on_exactly_its_own_steps_whatever_runs_beside_it():
    by_name = {
        "always": (osc.every(1), lambda step: True),
        "sevens": (osc.every(7), lambda step: step % 7 == 0),
        "sevens_too": (osc.every(7), lambda step: step % 7 == 0),
        "some": (osc.at(2, 30, 31) | osc.at_last_step(), lambda step: step in (2, 30, 31)),
        "span": (osc.between(40, 44) & ~osc.at(42), lambda step: step in (40, 41, 43)),
    }
    for names in [*itertools.combinations(by_name, 2), by_name]:
        scope = osc.MetricCallback()
        for name in names:
            scope.add_measurement(name, by_name[name][0], lambda state: 1)
        scope.add_measurement("window", osc.at(20), measurements.window(lambda state: state["step"]))
        scope.add_measurement("cpu", osc.never(), measurements.process_cpu())
        for step in range(60):
            expected = {name: 1 for name in names if by_name[name][1](step)} | ({"window": 10} if step == 20 else {})
            assert (scope.record(step, {}) or {}) == expected
            if step == 20:
                scope.remove_measurement("window")


def test_a_users_trigger_may_have_a_key_of_its_own():
    class Doubling(osc.Trigger):
        uses_clock = False

        def start(self):
            self._key, self._next = [], 1

        def due(self, moment):
            return moment.step >= self._next

        def fired(self, moment):
            self._next *= 2

    scope = osc.MetricCallback()
    scope.add_measurement("x", Doubling(), lambda state: 1)
    assert [step for step in range(1, 20) if scope.record(step, {})] == [1, 2, 4, 8, 16]

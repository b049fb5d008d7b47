"""A scope that is saved with a checkpoint, and goes on in another."""

import collections
import dataclasses
import threading
from pathlib import Path

import numpy as np
import pytest

import measurements
import oscilloscope as osc
import reporters
from oscilloscope.adapters import Driver
from tests.measurements.helpers import FRAMEWORKS, convert
from tests.support import Recorded

RNG = np.random.default_rng(0)
LOSSES = (1 + 0.01 * RNG.random(101)).astype(np.float32)
LOSSES[60] = 9
GRADS = RNG.normal(size=(101, 2, 3)).astype(np.float32)
SAVED_AT = 57


def watching():
    recorded, tens = Recorded(), osc.every(10)
    recorded.add("loss", osc.every(50), measurements.value("loss"))
    recorded.add("mean", tens, measurements.window("loss"))
    recorded.add("most", tens, measurements.window(measurements.norm("grads", per_layer=True), "max"))
    recorded.add("average", tens, measurements.moving_average("loss", 0.9))
    recorded.add("cosine", osc.at(SAVED_AT + 1), measurements.successive_cosine())
    recorded.add("distance", tens, measurements.distance("grads"))
    recorded.add("rate", osc.at_end(), measurements.steps_per_second())
    recorded.scope.add_alarm("loss", osc.alarms.spike(), before=5, after=1, action=[])
    recorded.scope.add_alarm("loss", osc.alarms.plateau(70, min_delta=0.5), action=[])
    return recorded


def train(recorded, steps, framework="numpy"):
    for step in steps:
        state = {"loss": LOSSES[step], "grads": {"a": GRADS[step, 0], "b": GRADS[step, 1]}}
        recorded.scope.record(step, convert(framework, state))
    recorded.memory.flush()
    return recorded


def through_save_dict(tree, like):
    config = {"save_location": ".", "job_name": "job"}
    reporters.save_dict(config, {"weights": np.ones(2), "watch": tree}, "checkpoint")
    return reporters.load_dict(config, "checkpoint", like={"weights": np.ones(2), "watch": like})["watch"]


def through_orbax(tree, like):
    import orbax.checkpoint as ocp

    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(Path("orbax").absolute(), {"weights": np.ones(2), "watch": tree})
        checkpointer.wait_until_finished()
        return checkpointer.restore(Path("orbax").absolute(), {"weights": np.ones(2), "watch": like})["watch"]


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize("through", [through_save_dict, pytest.param(through_orbax, marks=pytest.mark.slow)])
def test_a_resumed_run_has_the_values_of_an_uninterrupted_one(framework, through, caplog):
    saved, resumed = train(watching(), range(SAVED_AT + 1), framework).scope.state_dict(), watching()
    resumed.scope.load_state_dict(through(saved, resumed.scope.state_dict()))
    assert resumed.scope.last_step == SAVED_AT
    train(resumed, range(SAVED_AT + 1, 101), framework)

    weights = 0.9 ** np.arange(60, -1, -1)
    first, second = GRADS[SAVED_AT].ravel(), GRADS[SAVED_AT + 1].ravel()
    assert resumed.series("mean")[60] == pytest.approx(LOSSES[51:61].mean())
    assert resumed.series("most/b")[60] == pytest.approx(np.linalg.norm(GRADS[51:61, 1], axis=1).max())
    assert resumed.series("average")[60] == pytest.approx(weights @ LOSSES[:61] / weights.sum())
    assert resumed.series("distance")[60] == pytest.approx(np.linalg.norm(GRADS[60] - GRADS[0]))
    cosine = first @ second / np.linalg.norm(first) / np.linalg.norm(second)
    assert resumed.series("cosine") == pytest.approx({SAVED_AT + 1: cosine}, rel=1e-5)
    events = [(event["step"], event["name"]) for event in resumed.memory.events]
    assert events == [(60, "alarm/loss/spike"), (70, "alarm/loss/plateau")]
    assert {step: LOSSES[step] for step in range(55, 62)}.items() <= resumed.series("loss").items()
    whole = train(watching(), range(101), framework)
    for name in ("mean", "most/a", "average", "distance"):
        assert resumed.series(name) == {step: x for step, x in whole.series(name).items() if step > SAVED_AT}
    assert not caplog.text


def test_an_adapter_goes_on_from_the_saved_step_and_later_steps_are_superseded():
    def job(steps, saved=None):
        with reporters.start_run("run", resume_from="last", mlflow=False) as run:
            scope = osc.MetricCallback(reporter=run)
            scope.add_measurement("mean", osc.every(4), measurements.window("x"))
            driver = Driver(scope)
            if saved is not None:
                scope.load_state_dict(saved)
            for x in steps:
                driver.complete({"x": x})
                saved = scope.state_dict() if driver.step == 6 else saved
        return saved

    job([70.0, 80.0], job(map(float, range(1, 14))))
    steps, means = reporters.read_run("run").series("mean")
    assert (list(steps), list(means)) == ([4, 8], [2.5, (5 + 6 + 70 + 80) / 4])


@dataclasses.dataclass(frozen=True)
class Best:
    value: float
    seen: collections.deque


class Keeps(osc.Stateful):
    def __init__(self, memory):
        self._memory = memory

    def sample(self, state):
        return None

    def update(self, memory, step, sample):
        return self._memory if memory is None else memory

    def read(self, memory):
        return repr(memory), memory


def keeping(memory):
    scope = osc.MetricCallback()
    scope.add_measurement("kept", osc.every(1), Keeps(memory))
    return scope


def test_a_users_memory_needs_no_code_of_its_own():
    memory = {3: Best(-np.inf, collections.deque([(1, "$a")], 4)), "n": [2**70, True, None, np.arange(2), {5}]}
    first, second = keeping(memory), keeping("fresh")
    first.record(1, {})
    second.load_state_dict(first.state_dict())
    assert second.record(2, {}) == {"kept": repr(memory)}


def test_a_memory_that_cannot_be_saved_names_the_cure():
    scope = keeping({"lock": threading.Lock()})
    scope.record(1, {})
    with pytest.raises(TypeError, match=r"'kept' cannot be saved: it holds a lock\. Give its Stateful the methods"):
        scope.state_dict()


def changed(packed, index, byte):
    packed = packed.copy()
    packed[index] = byte
    return {"packed_scope": packed}


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda packed: {"packed_scope": packed[:-1]}, "damaged or cut short"),
        (lambda packed: changed(packed, -1, packed[-1] ^ 1), "damaged or cut short"),
        (lambda packed: changed(packed, 4, 2), "in format 2, which needs a later"),
        (lambda packed: {"packed_scope": np.zeros(40)}, "not made by state_dict"),
        (lambda packed: packed, "takes what state_dict returned"),
    ],
)
def test_a_damaged_state_is_refused_and_changes_nothing(spoil, message):
    recorded = train(watching(), range(4))
    packed = recorded.scope.state_dict()["packed_scope"]
    train(recorded, range(4, 8))
    with pytest.raises((TypeError, ValueError), match=message):
        recorded.scope.load_state_dict(spoil(packed))
    assert train(recorded, range(8, 11)).series("mean")[10] == pytest.approx(LOSSES[1:11].mean())


def test_measurements_that_differ_from_the_saved_ones_are_named(caplog):
    saved, other = train(watching(), range(4)).scope.state_dict(), Recorded()
    other.add("new", osc.every(1), measurements.window("loss"))
    other.scope.load_state_dict(saved)
    assert "'alarm/loss/spike', 'average'" in caplog.text and "nothing for ['new']" in caplog.text
    other.add("mean", osc.every(1), measurements.window("loss", "max"))
    with pytest.raises(ValueError, match="'mean' does not fit that measurement"):
        other.scope.load_state_dict(saved)


def test_it_is_refused_in_the_middle_of_a_step():
    scope = osc.MetricCallback()
    scope.add_measurement("save", osc.every(1), lambda state: scope.state_dict())
    with pytest.raises(RuntimeError, match="between two steps"):
        scope.record(1, {})


def test_a_state_in_format_1_loads(caplog):
    """The fixture is that of `watching`, trained up to `SAVED_AT`."""
    resumed = watching()
    resumed.scope.load_state_dict(
        {"packed_scope": np.load(Path(__file__).parents[1] / "fixtures" / "scope-state-1.npy")}
    )
    train(resumed, range(SAVED_AT + 1, 71))
    assert resumed.series("mean")[60] == pytest.approx(LOSSES[51:61].mean())
    assert resumed.series("distance")[60] == pytest.approx(np.linalg.norm(GRADS[60] - GRADS[0]))
    assert ([event["step"] for event in resumed.memory.events], caplog.text) == ([60, 70], "")

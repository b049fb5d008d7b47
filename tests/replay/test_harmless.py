"""What a replay leaves as it was, and what it lets go of."""

import collections
import concurrent.futures
import functools
import gc
import itertools
import queue

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import measurements
import oscilloscope as osc
import reporters
from oscilloscope.adapters.jax import instrument, watch
from tests.replay.planted import armed, replayed
from tests.replay.test_keeping import WIDE, step, train
from tests.support import problem

CALLS = 0


@jax.jit
def descend(w, x):
    return w - 0.1 * (w - x.mean()), jnp.mean((w - x.mean()) ** 2)


def loop(plain, scope, bad=8):
    run, w = watch(plain, scope), jnp.zeros(2)
    for number in range(1, 11):
        w, _ = run(w, np.full((4, 2), np.nan if number == bad else 1.0))
        scope.reporter.flush()


def wide_arrays():
    gc.collect()
    return sum(x.size == WIDE for x in jax.live_arrays())


def test_an_iterator_that_a_plain_step_draws_from_is_not_advanced():
    class Trainer:
        def __init__(self):
            self.seeds, self.unused = itertools.count(), iter(())

        def seed(self):
            return next(self.seeds)

        def step(self, w, x):
            return descend(w, x + self.seed())

    trainer = Trainer()
    found = replayed(functools.partial(loop, trainer.step))
    assert next(trainer.seeds) == 10
    assert "the iterator or file 'seeds'" in found["told"]


def test_all_kinds_of_containers_near_a_plain_step_are_put_back():
    def note(into):
        into.append(None)

    def plain(w, x):
        def count():
            global CALLS
            CALLS += 1

        count()
        recent.append(None)
        seen.add(len(seen))
        pair[0].append(None)
        log()
        return descend(w, x)

    recent, seen, pair, log = collections.deque(), set(), ([], iter(())), functools.partial(note, [])
    before = CALLS
    assert replayed(functools.partial(loop, plain))["reproduced"]
    assert [CALLS - before, *map(len, (recent, seen, pair[0], log.args[0]))] == [10] * 5


def test_what_another_thread_does_meanwhile_is_not_undone():
    class Trainer:
        def __init__(self):
            self.fetched = []

        def step(self, w, x):
            loader.submit(requests.queue[0]).result()
            return descend(w, x)

    trainer, requests = Trainer(), queue.Queue()  # The standard library's objects are not looked into.
    calls = queue.SimpleQueue()
    with concurrent.futures.ThreadPoolExecutor(1) as loader:
        requests.put(lambda: (trainer.fetched.append(None), calls.put(None)))
        assert replayed(functools.partial(loop, trainer.step))["reproduced"]
    assert len(trainer.fetched) == calls.qsize() > 10


def test_a_plain_step_whose_python_values_changed_is_not_just_called_transient():
    def plain(w, x):
        counts["calls"] += 1
        return descend(w, x * (np.nan if counts["calls"] == 8 else 1))

    counts = {"calls": 0}
    assert "Python values as they are now" in replayed(functools.partial(loop, plain, bad=None))["told"]


@pytest.mark.parametrize("end", [osc.MetricCallback.finish, lambda scope: scope.remove_measurement("loss")])
def test_nothing_is_held_once_no_alarm_can_fire(end):
    before, scope, (w, xs, ys) = wide_arrays(), armed(None), problem(10)
    run, carry = instrument(step, scope), (jnp.asarray(w), jnp.zeros(WIDE))
    for batch in zip(xs, ys, strict=True):
        carry = run(carry, batch)
    held = wide_arrays()
    end(scope)
    assert wide_arrays() < held
    assert wide_arrays() - before <= 2  # The loop's, and that of the step before for `at_last_step`.


@pytest.mark.slow
def test_a_step_that_raised_does_not_keep_old_copies_for_ever():
    def plain(w, wide, x):
        if x is None:
            raise MemoryError
        w, loss = descend(w, x)
        return w, wide + 1, loss

    scope = armed(reporters.MemoryReporter())
    before, run, state = wide_arrays(), watch(plain, scope), (jnp.zeros(2), jnp.zeros(WIDE))
    for number in range(1500):
        for _ in range(2 * (number == 5)):
            with pytest.raises(MemoryError):
                run(*state, None)
        *state, _ = run(*state, np.ones((4, 2)))
    assert wide_arrays() - before <= 3 + 2


def test_alarms_that_share_a_condition_have_three_replays_each():
    with reporters.start_run("run", mlflow=False) as run:
        scope, condition = osc.MetricCallback(reporter=run), osc.alarms.nonfinite()
        for name in "abcd":
            scope.add_measurement(name, osc.every(10), measurements.value("loss"))
            scope.add_alarm(name, condition, replay=True)
        loop(descend, scope)
    names = [x["name"] for x in reporters.read_run("run").events]
    assert [x for x in names if x.startswith("replay")] == [f"replay/{name}" for name in "abcd"]


def test_a_later_unexamined_incident_reaches_up_to_its_own_alarm(monkeypatch):
    def refuse(*_):
        raise RuntimeError

    monkeypatch.setattr("oscilloscope._replay.rerun.Rerun.program", refuse)
    with reporters.start_run("run", mlflow=False) as run:
        train(armed(run), bad=(10, 80), steps=80, after_step=run.flush)
    incidents = map(reporters.read_run("run").incident, (10, 80))
    assert [x.step + len(x.later) for x in incidents] == [10, 80]


def test_a_replay_that_is_interrupted_tells_what_it_had_found(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("oscilloscope._replay.examples.Search.find", interrupt)
    with pytest.raises(KeyboardInterrupt):
        replayed(train)
    log = reporters.read_run("run")
    assert "The rest was not examined: the replay was interrupted." in log.events[-1]["details"]["story"]
    assert log.incident().step == 30

import threading

import numpy as np
import pytest

import oscilloscope as osc


class Calls(osc.Reporter):
    def __init__(self):
        self.calls, self.threads = [], set()

    def report_all(self, step, values):
        self.threads.add(threading.current_thread())
        self.calls.append((step, dict(values)))

    def report_params(self, params):
        self.calls.append(("params", dict(params)))

    def report_event(self, step, name, details=None):
        self.calls.append(("event", step, name.rpartition("/")[2], dict(details)))

    def rewind(self, step):
        self.calls.append(("rewind", step))

    def flush(self):
        self.calls.append("flush")

    def close(self):
        self.calls.append("close")


class Broken(osc.Reporter):
    def report_all(self, step, values):
        raise OSError("no room")


WRAPPERS = {
    "plus": lambda r: r.plus(),
    "with_prefix": lambda r: r.with_prefix("p"),
    "map_values": lambda r: r.map_values(lambda step, value: value),
    "filter_step": lambda r: r.filter_step(lambda step: False),
    "filter_values": lambda r: r.filter_values(lambda step, value: False),
    "background": osc.BackgroundReporter,
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_every_wrapper_passes_every_call_on_and_refuses_after_close(wrap):
    inner = Calls()
    with wrap(inner) as reporter:
        reporter.report_params({"rate": 0.1})
        reporter.report_event(3, "saved", {"to": "disk"})
        reporter.rewind(2)
        reporter.flush()
    expected = [("params", {"rate": 0.1}), ("event", 3, "saved", {"to": "disk"}), ("rewind", 2), "flush", "close"]
    assert inner.calls == expected
    with pytest.raises(osc.ReportRefused, match="closed"):
        reporter.report(4, "a", 1)


def test_combinators_compose():
    inner = Calls()
    reporter = (
        inner.with_prefix("train")
        .map_values(lambda step, value: value * step)
        .filter_values(lambda step, value: value > 0)
        .filter_step(lambda step: step % 2 == 0)
    )
    reporter.report_all(1, {"a": 1})
    reporter.report_all(2, {"a": np.float32(1.5), "b": {"up": 1, "down": -1}})
    reporter.report_all(4, {"a": -1})
    assert inner.calls == [(2, {"train/a": 3.0, "train/b": {"up": 2}})]


def test_a_function_before_a_background_store_runs_once_and_off_the_calling_thread():
    first, second, seen = Calls(), Calls(), []

    def note(step, value):
        seen.append((threading.current_thread() is threading.main_thread(), type(value), value))
        return value

    with osc.BackgroundReporter(first) as a, osc.BackgroundReporter(second) as b:
        reporter = a.plus(b).map_values(note)
        for step in range(3):
            reporter.report(step, "x", np.int8(step))
    assert seen == [(False, int, step) for step in range(3)]
    assert first.calls == second.calls == [(0, {"x": 0}), (1, {"x": 1}), (2, {"x": 2}), "close"]


def test_a_failing_reporter_stops_neither_the_scope_nor_the_others(caplog):
    good = Calls()
    scope = osc.MetricCallback(reporter=Broken().plus(good))
    scope.add_measurement("a", osc.every(1), lambda s: 1)
    for step in range(3):
        scope.record(step, {})
    scope.finish()
    assert good.calls == [(0, {"a": 1}), (1, {"a": 1}), (2, {"a": 1}), "flush"]
    assert "no room" in caplog.text
    assert "Broken failed 3 times" in caplog.text


def test_the_background_counts_what_a_failing_store_drops():
    with osc.BackgroundReporter(Broken()) as reporter:
        for step in range(3):
            reporter.report(step, "a", 1)
    assert reporter.dropped == 3


def test_a_full_queue_blocks_and_drops_nothing():
    release = threading.Event()

    class Slow(Calls):
        def report_all(self, step, values):
            release.wait()
            super().report_all(step, values)

    inner, sent = Slow(), []
    with osc.BackgroundReporter(inner, capacity=4) as reporter:
        sender = threading.Thread(target=lambda: [sent.append(reporter.report(step, "a", 1)) for step in range(20)])
        sender.start()
        sender.join(0.3)
        sent_while_stuck = len(sent)
        release.set()
        sender.join()
    assert sent_while_stuck <= 4
    assert inner.calls[:-1] == [(step, {"a": 1}) for step in range(20)]


def test_a_store_that_closes_first_takes_what_a_queue_before_it_holds():
    inner = Calls()
    with osc.BackgroundReporter(inner) as store:
        outer = osc.BackgroundReporter(store.with_prefix("p"))
        outer.report(1, "a", 1)
    outer.close()
    assert inner.calls == [(1, {"p/a": 1}), "close"]


def test_two_routes_to_one_store_deliver_once():
    inner = Calls()
    with osc.BackgroundReporter(inner) as store:
        both = store.plus(osc.ForwardingReporter(store))
        both.report(1, "a", 1)
        both.report_event(1, "saved", {})
    assert inner.calls == [(1, {"a": 1}), ("event", 1, "saved", {}), "close"]


def test_changing_what_record_returns_changes_nothing_stored():
    inner = Calls()
    with osc.BackgroundReporter(inner) as reporter:
        scope = osc.MetricCallback(reporter=reporter)
        scope.add_measurement("a", osc.every(1), lambda s: {"x": np.ones(1)})
        returned = scope.record(1, {})
        with pytest.raises(ValueError, match="read-only"):
            returned["a"]["x"][0] = 5
        returned["a"].clear()
    assert inner.calls[0] == (1, {"a": {"x": [1.0]}})


@pytest.mark.parametrize("base", [osc.ForwardingReporter, osc.BackgroundReporter])
def test_a_subclass_that_writes_report_all_gets_values(base):
    class Doubling:
        def report_all(self, step, values):
            assert (type(values), type(values.time)) == (osc.Values, float)
            super().report_all(step, {name: 2 * x for name, x in values.flat().items()})

    inner = Calls()
    with type("Mine", (Doubling, base), {})(inner) as reporter:
        scope = osc.MetricCallback(reporter=reporter.with_prefix("p"))
        scope.add_measurement("a", osc.every(1), lambda s: {"x": np.float32(1)})
        scope.record(1, {})
        reporter.report(2, "b", 3)
    assert inner.calls == [(1, {"p/a/x": 2}), (2, {"b": 6}), "close"]


@pytest.mark.parametrize(("added", "expected"), [({}, [{"a": 1}]), ({"b": 2}, [{"a": 1}, {"a": 1, "b": 2}])])
def test_values_that_a_subclass_passes_on_unchanged_still_reach_a_store_once(added, expected):
    class Passing(osc.ForwardingReporter):
        def report_all(self, step, values):
            values.update(added)
            super().report_all(step, values)

    inner = Calls()
    with osc.BackgroundReporter(inner) as store:
        store.plus(Passing(store)).report(1, "a", 1)
    assert inner.calls == [*((1, values) for values in expected), "close"]

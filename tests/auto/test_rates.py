"""The panel's rates are not read over a moment."""

import time

import measurements
import oscilloscope as osc
import reporters
from oscilloscope.auto._rates import OverEnoughTime


def test_a_rate_counts_on_until_enough_time_has_passed(monkeypatch):
    now, memory = [0.0], reporters.MemoryReporter()
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    scope = osc.MetricCallback(reporter=memory.stepped())
    scope.add_measurement("rate", osc.every(1), OverEnoughTime(measurements.steps_per_second(clock=lambda: now[0])))
    for step in range(1, 41):
        now[0] += 1 / 256 if step % 2 else 3 / 256
        scope.record(step, {})
    scope.finish()
    # 19/256 s for the first nine steps; then 0.1 s takes 14, which are 28/256 s.
    expected = [(10, 9 * 256 / 19), (24, 128), (38, 128)]
    assert [(point["step"], point["value"]) for point in memory.store["rate"]] == expected

"""What the process, the devices and the measurements themselves consume."""

import functools
import os
import time
from collections.abc import Callable

import oscilloscope as osc
from measurements._define import Measurement, check_key
from measurements._layers import Layers
from oscilloscope import arrays
from oscilloscope.arrays import Tree

# The CPU seconds used so far, and the clock's reading.
_Times = tuple[float, float]


def process_memory() -> Measurement:
    """Measures the memory that this process holds, in bytes.

    Formula: its resident set size, by psutil.
    Reads: nothing.
    Cost: one question to the operating system.
    """
    import psutil

    process = functools.cache(psutil.Process)  # By its id, since a fork has another.
    return lambda state: process(os.getpid()).memory_info().rss


class _ProcessCpu(osc.Stateful):
    timed = True

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock

    def wants(self, step: int, may_be_due: Callable[[int], bool]) -> bool:
        return False

    def sample(self, state: osc.State) -> _Times:
        return time.process_time(), self._clock()

    def update(self, memory: tuple[_Times, _Times] | None, step: int, sample: _Times) -> tuple[_Times, _Times]:
        return sample if memory is None else memory[0], sample

    def read(self, memory: tuple[_Times, _Times]) -> tuple[float | None, tuple[_Times, _Times]]:
        (used_before, start), (used, now) = memory
        if now <= start:
            return None, memory
        return 100 * (used - used_before) / (now - start), (memory[1], memory[1])


def process_cpu(*, clock: Callable[[], float] = time.perf_counter) -> osc.Stateful:
    """Measures this process's use of the CPU since the last report, in percent of one core.

    Formula: 100 × (user + system seconds) / elapsed seconds. The first step only starts the clock.
    Reads: nothing.
    Cost: one question to the operating system.
    """
    return _ProcessCpu(clock)


def device_memory(key: str = "params") -> Measurement:
    """Measures the memory of the accelerators that hold a tree: `{device: {"in_use": bytes, "peak": bytes}}`.

    Formula: what the device's allocator reports. A device that reports nothing, as a CPU does, records nothing.
    Reads: `key`, only to see which devices it is on.
    Cost: one question to each device's allocator.
    """
    check_key(key)
    layers = Layers(False, None, relative=True)

    def measure(state: osc.State) -> Tree:
        found = list(layers.select(state[key], key).values())
        return arrays.ops_for(found).device_memory(found)

    return measure


def overhead() -> Measurement:
    """Measures what watching costs: `{measurement name: seconds}`.

    Formula: the time that each measurement has so far taken on the training thread. Work that it left to the device,
        or that an adapter compiled into the step, is not in it.
    Reads: `state.costs`.
    Cost: copies one number for each measurement.
    """
    return lambda state: dict(state.costs)

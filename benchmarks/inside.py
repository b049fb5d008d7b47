"""What it costs to see the activations of the example's transformer, under `watch`."""

import gc
import re
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

import measurements
import oscilloscope as osc
import reporters
from benchmarks import harness
from oscilloscope.adapters.jax import watch

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import attention_logits as example

LAYERS, WIDTH, LENGTH, BATCH_SIZE = 4, 64, 32, 16
BATCH = jax.device_put(np.random.default_rng(0).integers(256, size=(BATCH_SIZE, LENGTH + 1), dtype=np.int32))


def training(tap: example.Tap = osc.tap) -> tuple[Any, Any]:
    model = example.Transformer(LAYERS, WIDTH, LENGTH, qk_norm=True, seed=0, tap=tap)
    return model, example.make_optimizer(model, 1e-3, 10**6)


def untapped(name: str, x: jax.Array) -> jax.Array:
    return x


def watched(trigger: Any, reporter: osc.Reporter) -> Any:
    scope = osc.MetricCallback(reporter=reporter)
    for key in ("activations", "activation_grads"):
        scope.add_measurement(key, trigger, measurements.norm(key, kind="rms", per_layer=True))
    return watch(example.train_step, scope, start_step=0)


def loop(step: Any, state: tuple[Any, Any], steps: int, reporter: osc.Reporter | None = None) -> harness.Trial:
    def trial() -> None:
        jax.block_until_ready([step(*state, BATCH) for _ in range(steps)])
        if reporter is not None:
            reporter.flush()

    return trial


def compiled_by(call: Callable[[], object]) -> Any:
    """Returns the executable of the train step that a call compiles."""
    client = jax.devices()[0].client
    before = client.live_executables()
    call()
    [new] = [x for x in client.live_executables() if x not in before and "train_step" in x.hlo_modules()[0].name]
    return new


def instructions(executable: Any) -> list[str]:
    """Returns the optimized program, without the places in the source that it came from."""
    lines = executable.hlo_modules()[0].to_string().splitlines()
    return [re.sub(r", metadata=\{.*?\}(?=,|$)", "", line) for line in lines if " = " in line]


def peak_bytes(executable: Any) -> int:
    sizes = executable.get_compiled_memory_stats()
    kept = sizes.argument_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return int(kept + sizes.temp_size_in_bytes)


def nothing_due(baseline: tuple[Any, Any], run: reporters.Run) -> None:
    plain, state = compiled_by(loop(example.train_step, baseline, 1)), training()
    step = watched(osc.every(10**9), run)
    is_same = instructions(compiled_by(loop(step, state, 1))) == instructions(plain)
    print(
        f"| Transformer, nothing due: the program without taps | | | | the same: {'met' if is_same else 'MISSED'} | |"
    )
    due = peak_bytes(compiled_by(loop(watched(osc.every(1), run), state, 1)))
    note = f"baseline {peak_bytes(plain) / 2**20:.1f} MiB, by the compiler's analysis"
    harness.report("Transformer, peak memory of a due step", [due / peak_bytes(plain)], at_most=1.2, note=note)
    trials = loop(example.train_step, baseline, 2), loop(step, state, 2)
    harness.compare("Transformer, nothing due", *trials, pairs=300, at_most=1.02)


def every_step(baseline: tuple[Any, Any], run: reporters.Run) -> None:
    trials = loop(example.train_step, baseline, 5), loop(watched(osc.every(1), run), training(), 5, run)
    harness.compare("Transformer, RMS of every activation and gradient on every step", *trials, pairs=100, at_most=1.25)


def every_hundredth_step(baseline: tuple[Any, Any], run: reporters.Run) -> None:
    """A pair is 100 steps of each. They take turns every two steps, or the machine's drift would hide the cost."""
    trials = loop(example.train_step, baseline, 2), loop(watched(osc.every(100) | osc.at(1), run), training(), 2)
    for trial in trials:
        trial()
    gc.freeze()
    ratios = []
    for _ in range(harness.scaled(12, least=2)):
        totals = [0.0, harness.seconds(run.flush)]
        for turn in range(100):
            side = (turn + turn // 2) % 2
            totals[side] += harness.seconds(trials[side])
        ratios.append(totals[1] / totals[0])
    harness.report("Transformer, the same every 100 steps", ratios, at_most=1.03)


def main(names: list[str]) -> None:
    baseline = training(untapped)
    for benchmark in (nothing_due, every_step, every_hundredth_step):
        if benchmark.__name__ in (names or [benchmark.__name__]):
            with tempfile.TemporaryDirectory() as directory, reporters.start_run(directory, mlflow=False) as run:
                benchmark(baseline, run)


if __name__ == "__main__":
    main(sys.argv[1:])

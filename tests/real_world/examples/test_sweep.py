from pathlib import Path

import numpy as np
import pytest

import reporters
from tests.real_world.examples.running import run_example


@pytest.mark.slow
def test_the_sweep_picks_the_rate_between_too_slow_and_diverging():
    printed, best = run_example("sweep.py", "--rates=0.0001,0.03,10", "--seeds=2", "--steps=100")
    finals = {(run.params["lr"], run.params["seed"]): run.series("val/loss")[1][-1] for run in reporters.read_runs()}
    assert len(finals) == 6 and not np.isfinite([finals[10, 0], finals[10, 1]]).any()
    assert best.params["lr"] == 0.03 and finals[0.03, best.params["seed"]] == np.nanmin(list(finals.values()))
    assert f"{(finals[0.03, 0] + finals[0.03, 1]) / 2:.6f}" in printed
    assert sorted(path.name for path in Path("runs/sweep").glob("*.png")) == ["curves.png", "rates.png"]

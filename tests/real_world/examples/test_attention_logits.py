import numpy as np
import pytest

from tests.real_world.examples.running import run_example

pytestmark = pytest.mark.slow


def test_the_logits_grow_at_a_high_rate_unless_queries_and_keys_are_normalised(tmp_path):
    rng, words = np.random.default_rng(0), ["a", "dull", "fine", "film", "naïve", "plot", "the", "with"]
    lines = [f"{index % 2}\t{' '.join(rng.choice(words, 8))}" for index in range(100)]
    (data := tmp_path / "texts.tsv").write_text("\n".join(["label\ttext", *lines]), encoding="utf-8")
    small = [f"--data={data}", "--nomlflow", "--rate=0.3", "--steps=60", "--layers=2", "--width=32", "--length=16"]
    growth, loss = {}, {}
    for flag in ("--noqk_norm", "--qk_norm"):
        _, run = run_example("attention_logits.py", *small, flag)
        largest = np.max([run.series(f"max/attention_logits/{layer}")[1] for layer in range(2)], 0)
        growth[flag], loss[flag] = largest.max() / largest[0], run.series("loss")[1][-10:].mean()
        assert list(run.series("activation_grads/blocks/1")[0]) == [1, 10, 20, 30, 40, 50, 60]
    assert growth["--noqk_norm"] > 100
    assert growth["--qk_norm"] < growth["--noqk_norm"] / 10
    assert loss["--qk_norm"] < loss["--noqk_norm"]

"""Whole programs, watched by adding one line: training is unchanged, and the numbers are an independent run's."""

from pathlib import Path

import numpy as np
import pytest

import measurements
import oscilloscope as osc
from oscilloscope.adapters.keras import KerasCallback
from oscilloscope.adapters.tensorflow import watch
from tests.real_world.examples.running import run_example
from tests.real_world.keras import programs, references
from tests.support import Recorded

pytestmark = pytest.mark.slow


def check(name, attach, keys):
    """Runs a program with and without `attach(scope)`, and returns what was recorded of `keys` and the gradient."""
    program, expected, recorded = getattr(programs, name), [], Recorded()
    for key in keys:
        recorded.add(key, osc.every(1), measurements.value(key))
    recorded.add("grad_norm", osc.every(1), measurements.norm("grads"))
    recorded.add("paths", osc.at(1), lambda state: " ".join(state["grads"]))
    plain = program()
    watched = program(attach(recorded.scope), before=lambda model: expected.extend(getattr(references, name)(model)))
    for ours, theirs in zip(watched.get_weights(), plain.get_weights(), strict=True):
        np.testing.assert_array_equal(ours, theirs)
    assert len(expected) == programs.STEPS
    for series in expected[0]:
        by_step = {step: float(values[series]) for step, values in enumerate(expected, start=1)}
        own = series if series in ("loss", "grad_norm") else f"batch_logs/{series}"
        assert recorded.series(own) == pytest.approx(by_step, rel=2e-4, abs=1e-6), series
    return recorded


def callbacks(scope):
    return [KerasCallback(scope)]


def paths(*models):
    return " ".join(f"{x}/{layer}/{w}" for x in models for layer in ("hidden", "out") for w in ("kernel", "bias"))


def test_a_vae():
    assert check("vae", callbacks, ["loss", "batch_logs"]).series("paths") == {1: paths("encoder", "decoder")}


@pytest.mark.oldest
def test_a_wgan_with_a_gradient_penalty():
    recorded = check("wgan_gp", callbacks, ["batch_logs", "learning_rates"])
    assert recorded.series("paths") == {1: paths("critic", "generator")}
    rates = [recorded.series(f"learning_rates/{name}")[programs.STEPS] for name in ("critic", "generator")]
    assert rates == pytest.approx([2 * programs.RATE, programs.RATE])


def test_a_distiller():
    assert check("distiller", callbacks, ["loss", "batch_logs"]).series("paths") == {1: paths("student")}


@pytest.mark.oldest
def test_a_tape_loop():
    recorded = check("tape_loop", lambda scope: lambda step: watch(step, scope), ["loss"])
    assert recorded.series("paths") == {1: paths("classifier")}


def test_lora_on_a_keras_hub_backbone():
    pytest.importorskip("keras_hub", reason="`make test-hub` runs it, in an environment with keras-hub")
    names = check("lora", callbacks, ["loss"]).series("paths")[1].split()
    assert [name.rpartition("/")[2] for name in names] == ["bias", "lora_kernel_a", "lora_kernel_b"] * 2


def test_the_distilbert_example_on_a_tiny_keras_hub_preset():
    keras_hub = pytest.importorskip("keras_hub", reason="`make test-hub` runs it, in an environment with keras-hub")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "dull", "fine", "film"]
    keras_hub.models.DistilBertBackbone(len(words), 1, 2, 8, 16, max_sequence_length=48).save_to_preset("tiny")
    keras_hub.models.DistilBertTokenizer(words).save_to_preset("tiny")
    Path("reviews.tsv").write_text("\n".join(["label\ttext", *["0\tdull film", "1\tfine film"] * 40]))
    _, run = run_example("distilbert.py", "--data=reviews.tsv", "--steps=3", "--preset=tiny")
    steps, losses = run.series("loss")
    assert (list(steps), run.params["fit"]["batch_size"], run.status) == ([1, 2, 3], 16, "finished")
    np.testing.assert_allclose(losses, np.log(2), atol=0.02)  # Its small first weights favour neither class.
    assert "layer_activation_rms/transformer_layer_0/self_attention_layer/query" in run.names

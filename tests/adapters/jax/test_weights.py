"""How micro-batches are weighted."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import measurements
import oscilloscope as osc
from oscilloscope.adapters.jax import instrument, scan
from tests.support import Recorded

# Nothing but padding, then 2 real tokens of loss 1, padding again, and 8 tokens of loss 3.
LOSSES = np.float32([9, 1, 9, 3])[:, None, None] * np.ones((1, 8), np.float32)
MASKS = np.float32(np.arange(8) < np.array([0, 2, 0, 8])[:, None, None])


def tokens(batch):
    return batch["mask"].sum()


def masked_step(w, batch):
    loss, grads = jax.value_and_grad(lambda w: jnp.sum(w * batch["loss"] * batch["mask"]) / tokens(batch))(w)
    return w, {"loss": loss, "grads": grads, "batch": batch}


def watching(trigger):
    recorded = Recorded()
    for key in ("loss", "grads"):
        recorded.add(key, trigger, measurements.value(key))
    return recorded


@pytest.mark.parametrize("trigger", [osc.every(1), osc.at_end()], ids=repr)
def test_size_weighs_by_token_as_it_does_in_evaluate(loop, trigger):
    recorded, batches = watching(trigger), {"loss": LOSSES, "mask": MASKS}
    test_set = [{"loss": loss, "mask": mask} for loss, mask in zip(LOSSES, MASKS, strict=True)]
    evaluate = measurements.evaluate(lambda w, b: masked_step(w, b)[1]["loss"], test_set, size=tokens)
    loop(masked_step, recorded.scope, jnp.ones(()), batches, accumulation_steps=4, size=tokens)
    recorded.scope.finish()
    found = [recorded.series("loss")[1], recorded.series("grads")[1], evaluate({"params": 1.0})]
    assert found == pytest.approx([2.6] * 3)


def test_each_member_has_its_own_weights_and_one_with_none_has_no_mean(loop):
    recorded, masks = watching(osc.every(1)), np.stack([MASKS, np.ones_like(MASKS), 0 * MASKS], 1)
    batches = {"loss": np.stack([LOSSES] * 3, 1), "mask": masks}
    loop(jax.vmap(masked_step), recorded.scope, jnp.ones(3), batches, accumulation_steps=4, size=tokens, population=3)
    found = [recorded.series(f"loss/{index}")[1] for index in range(3)]
    assert found == pytest.approx([2.6, 5.5, np.nan], nan_ok=True)


def accumulated(others, rows=(9, 1), **options):
    recorded = Recorded()
    recorded.add("loss", osc.every(1), measurements.value("loss"))
    step = instrument(lambda c, x, _: (c, {"loss": x.mean()}), recorded.scope, accumulation_steps=2, **options)
    for value, count, other in zip((0.0, 1.0), rows, others, strict=True):
        step(0.0, jnp.full(count, value), other)
    return recorded.series("loss")[1]


def test_examples_are_counted_only_where_there_is_no_doubt():
    assert accumulated([jnp.eye(8), jnp.eye(8)]) == pytest.approx(0.1)
    changing = [jnp.eye(8), 2 * jnp.eye(8)]
    assert accumulated(changing, rows=(4, 4)) == 0.5
    assert accumulated(changing, size=lambda batch: len(batch[0])) == pytest.approx(0.1)
    for others in (changing, [jnp.ones(3), jnp.ones(5)]):
        with pytest.raises(ValueError, match="size="):
            accumulated(others)
    with pytest.raises(ValueError, match="0 or more"):
        accumulated(changing, size=lambda _: -1)
    with pytest.raises(TypeError, match="size must be a function"):
        accumulated(changing, size=8)


def test_unknown_weights_cost_only_the_measurements_that_need_them():
    recorded = Recorded(on_error="warn").add_usual(osc.every(1))

    def train_step(w, x):
        return w, {"params": w, "loss": w * x.mean(), "grads": w}

    step = instrument(jax.vmap(train_step, (0, None)), recorded.scope, accumulation_steps=2, population=2)
    for rows in (9, 1):
        step(jnp.array([3.0, 4.0]), jnp.ones((rows, 2)))
    assert (dict(recorded.scope.failures), recorded.series("weight_norm/1")) == ({"loss": 1, "grad_norm": 1}, {1: 4})


def test_complex_gradients_keep_their_imaginary_part(loop):
    recorded = Recorded()
    recorded.add("norm", osc.every(1), measurements.norm("grads"))
    loop(lambda w, x: (w, {"grads": x}), recorded.scope, 0.0, np.complex64([[6], [8j]]), accumulation_steps=2)
    assert recorded.series("norm") == pytest.approx({1: 5})


@pytest.mark.slow
@pytest.mark.parametrize("by_scan", [False, True])
def test_sparse_micro_batches_are_averaged_and_not_joined(by_scan, caplog):
    from jax.experimental.sparse import BCOO

    def step(w, x):
        matrix = BCOO.fromdense(x, nse=2)
        return w, {"loss": (matrix @ w).mean(), "batch": matrix}

    recorded, xs = Recorded(on_error="warn"), jnp.stack([jnp.eye(2), 3 * jnp.eye(2)])
    recorded.add("loss", osc.every(1), measurements.value("loss"))
    recorded.add("batch", osc.every(1), lambda state: state["batch"].todense())
    if by_scan:
        scan(step, recorded.scope, jnp.ones(2), xs, accumulation_steps=2)
    else:
        instrumented = instrument(step, recorded.scope, accumulation_steps=2)
        instrumented(instrumented(jnp.ones(2), xs[0]), xs[1])
    assert (recorded.series("loss"), recorded.steps("batch")) == ({1: 2}, [])
    assert "hold a sparse matrix" in caplog.text

"""Which arrays of a batch count its examples."""

import numpy as np
import pytest

import measurements as m
from oscilloscope import arrays
from tests.measurements.helpers import once


def lengths(batch):
    return [x.shape[0] for x in arrays.example_arrays(batch)]


def test_scalars_and_other_leaves_do_not_count():
    batch = {"x": np.ones((5, 3)), "pair": (np.ones(4), None), "scale": np.float32(2), "name": "train", "epoch": 3}
    assert lengths(batch) == [5, 4]


def test_random_keys_count_only_when_alone():
    import jax

    keys = jax.random.split(jax.random.key(0), 3)
    assert lengths([jax.random.key(0), jax.random.PRNGKey(0), keys, np.ones(5)]) == [5]
    assert lengths([jax.random.key(0), keys]) == [3]


def test_a_sparse_matrix_counts_its_rows_and_not_its_entries():
    from jax.experimental import sparse

    assert lengths(sparse.BCOO.fromdense(np.ones((5, 3)))) == [5]


@pytest.mark.slow
def test_ragged_and_sparse_tensors_count():
    import tensorflow as tf

    assert lengths([tf.ragged.constant([[1], [2, 3]]), tf.sparse.from_dense(tf.ones((5, 3)))]) == [2, 5]


def test_per_example_gradients_split_only_the_keys_that_the_examples_have():
    import jax

    keys, shared = jax.random.split(jax.random.key(0), 3), jax.random.PRNGKey(1)

    def loss(w, batch):
        return w * (batch["x"] * jax.vmap(jax.random.uniform)(batch["keys"]) + jax.random.uniform(batch["one"])).mean()

    x = np.float32([1, 2, 4])
    gradients = x * np.array([jax.random.uniform(key) for key in keys]) + float(jax.random.uniform(shared))
    state = {"loss_fun": loss, "params": jax.numpy.ones(()), "batch": {"x": x, "keys": keys, "one": shared}}
    assert once(m.norm_test(), state) == pytest.approx(gradients.std(ddof=1) / 3**0.5 / gradients.mean(), rel=1e-5)

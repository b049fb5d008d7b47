"""A sparse gradient gives what its dense form gives."""

import numpy as np
import pytest

import measurements as m
from tests.measurements.helpers import once, series

pytestmark = pytest.mark.slow

VALUES = np.array([[1, 2], [3, 4], [5, 7], [0.5, 9]], np.float32)


def slices(indices, rows, values=VALUES):
    import tensorflow as tf

    values = tf.constant(values[: len(indices)])
    return tf.IndexedSlices(values, tf.constant(indices, tf.int64), tf.constant([rows, 2], tf.int64))


def dense(indices, rows, values=VALUES):
    table = np.zeros((rows, 2))
    np.add.at(table, indices, values[: len(indices)])
    return table


def panel(gradient):
    state = {"g": gradient}
    histogram = m.histogram("g", bins=4)(state)
    norms = [m.norm("g", kind=kind)(state) for kind in ("l2", "l1", "max", "rms")]
    counts = [m.zero_fraction("g")(state), m.param_count("g")(state)]
    return [*norms, *counts, *m.summary("g")(state).values(), histogram.counts, histogram.edges]


@pytest.mark.parametrize(
    ("indices", "rows", "xla"),
    [([4, 1, 4, 4], 6, False), ([4, 1, 4, 4], 6, True), ([0, 1, 1, 0], 2, False), ([2, 0, 1, 3], 4, False)],
)
def test_repeated_indices_are_summed(indices, rows, xla):
    import tensorflow as tf

    x = dense(indices, rows)
    norms = [np.sqrt(np.sum(x**2)), x.sum(), x.max(), np.sqrt(np.mean(x**2))]
    expected = [*norms, np.mean(x == 0), x.size, x.mean(), x.std(), x.min(), x.max(), *np.histogram(x, 4)]
    found = tf.function(panel, jit_compile=xla, autograph=False)(slices(indices, rows))
    np.testing.assert_allclose(np.hstack(found), np.hstack(expected), rtol=1e-5)


def test_a_table_too_large_to_exist_is_not_made_dense():
    first, second = slices([7, 2**39, 7], 2**40), slices([2**39, 5], 2**40)
    x, y = dense([1, 2, 1], 3), dense([2, 0], 3)
    assert once(m.norm("g"), {"g": first}) == pytest.approx(np.linalg.norm(x))
    assert once(m.histogram("g", bins=2), {"g": first}).counts.sum() == 2**41
    cosine = np.sum(x * y) / np.linalg.norm(x) / np.linalg.norm(y)
    assert series(m.successive_cosine("g"), [{"g": first}, {"g": second}]) == {2: pytest.approx(cosine)}


def test_sparse_beside_dense_and_sparse_updates():
    import tensorflow as tf

    x, ones = dense([1, 1, 0], 3), tf.ones((3, 2))
    found = series(m.successive_cosine("g"), [{"g": ones}, {"g": slices([1, 1, 0], 3)}])
    assert found == {2: pytest.approx(x.sum() / np.linalg.norm(x) / np.sqrt(6))}
    found = series(m.distance(), [{"params": ones, "updates": slices([1, 1, 0], 3)}])
    assert found == {1: pytest.approx(np.linalg.norm(x))}


def test_float16_rows_are_widened_before_they_are_summed():
    gradient = slices([0, 0], 3, np.full((2, 2), 60000, np.float16))
    assert once(m.norm("g", kind="max"), {"g": gradient}) == 120000


def test_no_rows_no_shape_and_sparse_tensors():
    import tensorflow as tf

    assert once(m.summary("g"), {"g": slices([], 3)}) == {"mean": 0, "std": 0, "min": 0, "max": 0}
    shapeless = tf.IndexedSlices(tf.ones((4, 1)), tf.constant([1, 1, 1, 1]))
    assert once(m.norm("g"), {"g": shapeless}) == 4
    with pytest.raises(ValueError, match="dense_shape"):
        once(m.zero_fraction("g"), {"g": shapeless})
    tensor = tf.SparseTensor([[1, 0], [0, 1], [1, 0]], [1.0, 4.0, 2.0], [2, 2])
    assert once(m.norm("g", kind="rms"), {"g": tensor}) == 2.5


def test_arrays_that_would_be_misread_are_refused():
    import tensorflow as tf
    from jax.experimental import sparse

    ragged = tf.ragged.constant([[1.0], [2.0, 3.0]])
    for odd in (ragged, sparse.BCOO.fromdense(VALUES)):
        with pytest.raises(TypeError, match="at 'odd' is not supported"):
            once(m.norm("g"), {"g": {"odd": odd, "plain": VALUES}})
    with pytest.raises(TypeError, match="RaggedTensor"):
        once(m.norm_test(), {"params": tf.ones(1), "batch": (ragged, tf.ones(2)), "loss_fun": lambda w, _: w[0]})

import numpy as np
import pytest

from tests.real_world.examples.running import run_example
from tests.support import Recorded

pytestmark = pytest.mark.slow


def lazy_adam(table, batches, rates):
    """Row by row, in float64."""
    table = table.astype(np.float64)
    m, v, norms = np.zeros_like(table), np.zeros_like(table), {key: [] for key in ("grads", "updates", "m", "v")}
    for t, ((ids, targets), rate) in enumerate(zip(batches, rates, strict=True), start=1):
        g, update = np.zeros_like(table), np.zeros_like(table)
        np.add.at(g, ids, 2 * (table[ids] - targets) / len(ids))
        for row in set(ids):
            m[row] = 0.9 * m[row] + 0.1 * g[row]
            v[row] = 0.999 * v[row] + 0.001 * g[row] ** 2
            update[row] = -rate * m[row] / (1 - 0.9**t) / (np.sqrt(v[row] / (1 - 0.999**t)) + 1e-7)
        table += update
        for key, array in zip(norms, (g, update, m, v), strict=True):
            norms[key].append(np.linalg.norm(array))
    return norms


@pytest.mark.parametrize("kind", ["constant", "tensor", "callable"])
@pytest.mark.parametrize(("dtype", "rtol"), [("float16", 5e-3), ("float32", 5e-5), ("float64", 1e-11)])
def test_norms_match_numpy(dtype, rtol, kind):
    import tensorflow as tf

    import sparse_embedding

    rng = np.random.default_rng(0)
    start = rng.normal(size=(6, 4)).astype(dtype)
    batches = [
        (np.array(ids), rng.normal(size=(4, 4)).astype(dtype)) for ids in ([0, 0, 0, 2], [2, 3, 3, 5], [0, 1, 5, 5])
    ]
    calls = tf.Variable(0, dtype=tf.float64)
    rate, rates = {
        "constant": (0.1, [0.1] * 3),
        "tensor": (tf.constant(0.1, tf.float64), [0.1] * 3),
        "callable": (lambda: 0.1 / calls.assign_add(1), [0.1, 0.05, 0.1 / 3]),
    }[kind]
    recorded = Recorded()
    sparse_embedding.train(start, batches, rate, recorded.memory, interval=1)
    for key, expected in lazy_adam(start, batches, rates).items():
        np.testing.assert_allclose(list(recorded.series(f"norm/{key}").values()), expected, rtol=rtol)


def test_the_program_learns():
    _, run = run_example("sparse_embedding.py", "--rows=20", "--steps=60", "--nomlflow")
    losses = run.series("loss")[1]
    assert losses[-1] < losses[0] / 5

"""Compiling, copying and fetching."""

import gc
import weakref

import numpy as np
import pytest

from oscilloscope import arrays
from tests.measurements.helpers import DIFFERENTIABLE, convert, f32


@pytest.mark.parametrize("framework", DIFFERENTIABLE)
def test_new_arrays_reuse_the_program_and_new_fixed_leaves_do_not(framework):
    traces = []

    @arrays.jit
    def scale(tree):
        traces.append(tree["by"])
        return {"x": tree["x"] * tree["by"], "note": "kept"}

    before = arrays.compile_seconds()
    results = [scale({"x": convert(framework, f32(x)), "by": by}) for x, by in [(1, 2), (5, 2), (5, 3)]]
    assert [(arrays.to_numpy(result["x"])[0], result["note"]) for result in results] == [
        (n, "kept") for n in (2, 10, 15)
    ]
    assert traces == [2, 3]
    assert arrays.compile_seconds() > before


def test_a_snapshot_survives_donation_and_assignment():
    import jax

    tree = {"jax": jax.numpy.ones(2), "numpy": np.ones(2)}
    copy = arrays.snapshot(tree)
    jax.jit(lambda x: x + 1, donate_argnums=0)(tree["jax"])
    tree["numpy"] += 1
    assert tree["jax"].is_deleted()
    arrays.wait(copy)
    assert arrays.is_ready(copy)
    assert [list(arrays.to_numpy(x)) for x in copy.values()] == [[1, 1], [1, 1]]


def test_bfloat16_is_widened_on_the_host():
    assert arrays.to_numpy(convert("jax", f32(1.5)).astype("bfloat16")).dtype == np.float32


@pytest.mark.slow
class TestTensorFlow:
    def test_a_snapshot_of_variables_survives_assignment(self):
        import keras
        import tensorflow as tf

        variables = [tf.Variable([1.0]), keras.Variable(f32(1))]
        copy = arrays.snapshot(variables)
        for variable in variables:
            variable.assign_add([1.0])
        assert [arrays.to_numpy(x)[0] for x in copy] == [1, 1]

    def test_variables_are_read_afresh_told_apart_and_not_kept_alive(self):
        import tensorflow as tf

        double = arrays.jit(lambda x: x * 2)
        first, second = tf.Variable(1.0), tf.Variable(10.0)
        assert [float(double(x)) for x in (first, second)] == [2, 20]
        first.assign(3.0)
        assert float(double(first)) == 6
        held = [weakref.ref(first), weakref.ref(first.handle)]
        del first
        gc.collect()
        gc.collect()
        assert [reference() for reference in held] == [None, None]

    def test_many_functions_traced_once_each_draw_no_warning(self, caplog):
        import tensorflow as tf

        assert [int(arrays.jit(lambda x, n=n: x + n)(tf.constant(1))) for n in range(7)] == list(range(1, 8))
        assert "retracing" not in caplog.text

    def test_calls_that_alternate_each_get_their_own_trace(self):
        import tensorflow as tf

        traces = []

        @arrays.jit
        def total(tree):
            traces.append(tf.executing_eagerly())
            return tf.reduce_sum(tree["x"]) * tree["by"]

        inputs = [(f32(1, 2), 3), (np.float64([0.1]), 0.1), (f32(1, 2, 3), 6), (np.int32([[7]]), 7)]
        for _ in range(4):
            for x, expected in inputs:
                result = total({"x": tf.constant(x), "by": np.array(2, x.dtype)})
                assert (result.numpy(), result.numpy().dtype) == (2 * expected, x.dtype)
        assert traces == [False] * 4
        tf.config.run_functions_eagerly(True)
        try:
            total({"x": tf.constant(f32(1, 2)), "by": np.array(2, np.float32)})
        finally:
            tf.config.run_functions_eagerly(False)
        assert traces[4:] == [True]

    def test_mixed_frameworks_are_refused(self):
        with pytest.raises(TypeError, match="mixes"):
            arrays.ops_for([convert(framework, f32(1)) for framework in ("jax", "tensorflow")])

"""What compiling and copying must do under TensorFlow, beyond the contract of every backend."""

import gc
import weakref

import numpy as np
import pytest

from oscilloscope import arrays
from tests.measurements.helpers import convert, f32


@pytest.mark.slow
class TestTensorFlow:
    def test_a_snapshot_of_a_keras_variable_survives_assignment(self):
        import keras

        variable = keras.Variable(f32(1))
        copy = arrays.snapshot(variable)
        variable.assign_add([1.0])
        assert arrays.to_numpy(copy) == [1]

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

"""How micro-batches are weighted."""

import pytest

import measurements
import oscilloscope as osc
from tests.support import Recorded

pytestmark = [pytest.mark.slow, pytest.mark.oldest]


def accumulated(train_step, calls, **options):
    from oscilloscope.adapters.tensorflow import instrument

    recorded = Recorded()
    recorded.add("loss", osc.every(1), measurements.value("loss"))
    step = instrument(train_step, recorded.scope, accumulation_steps=len(calls), **options)
    for args in calls:
        step(*args)
    return {name: recorded.series(name)[1] for name in recorded.store}


@pytest.mark.parametrize("run_eagerly", [False, True])
def test_size_weighs_by_token(run_eagerly):
    import tensorflow as tf

    def train_step(losses, mask):
        return {"loss": tf.reduce_sum(losses * mask) / tf.reduce_sum(mask)}

    calls = [(tf.fill([1, 8], x), tf.sequence_mask([n], 8, tf.float32)) for x, n in [(9.0, 0), (1.0, 2), (3.0, 8)]]
    found = accumulated(train_step, calls, size=lambda batch: tf.reduce_sum(batch[1]), run_eagerly=run_eagerly)
    assert found == pytest.approx({"loss": 2.6})


def test_examples_are_counted_only_where_there_is_no_doubt():
    import tensorflow as tf

    def train_step(x, other):
        return {"loss": tf.reduce_mean(x)}

    nine, one = tf.zeros([9, 1]), tf.ones([1, 1])
    for rows in (lambda x: x, tf.RaggedTensor.from_tensor):
        assert accumulated(train_step, [(rows(x), tf.eye(8)) for x in (nine, one)]) == pytest.approx({"loss": 0.1})
    with pytest.raises(ValueError, match="size="):
        accumulated(train_step, [(nine, tf.eye(8)), (one, 2 * tf.eye(8))])

    def drawing(iterator):
        return train_step(next(iterator), None)

    data = tf.data.Dataset.from_tensor_slices(tf.concat([nine, one], 0))
    assert accumulated(drawing, [[iter(data.batch(5, drop_remainder=True))]] * 2) == pytest.approx({"loss": 0.1})
    with pytest.raises(ValueError, match="iterator"):
        accumulated(drawing, [[iter(data.batch(9))]] * 2)


def test_python_numbers_inside_an_entry_are_averaged_too():
    import tensorflow as tf

    calls = [[tf.zeros(9)], [tf.ones(1)]]
    found = accumulated(lambda x: {"loss": {"main": float(x[0])}}, calls, run_eagerly=True)
    assert found == pytest.approx({"loss/main": 0.1})


def test_a_rate_needs_no_weights_and_running_out_of_data_is_said(caplog):
    import tensorflow as tf

    from oscilloscope.adapters.tensorflow import instrument

    recorded, iterator = Recorded(), iter(tf.data.Dataset.range(8).batch(2))
    recorded.add("rate", osc.every(1), measurements.steps_per_second())
    step = instrument(lambda it: {"loss": tf.cast(next(it)[0], "float32")}, recorded.scope, accumulation_steps=2)
    with pytest.raises(tf.errors.OutOfRangeError):
        while True:
            step(iterator)
    assert (recorded.steps("rate"), caplog.text.count("ran out of data")) == ([2], 1)


def test_the_ragged_tensors_of_all_micro_batches_are_joined():
    import tensorflow as tf

    from oscilloscope.adapters.tensorflow import instrument

    recorded = Recorded()
    recorded.add("lengths", osc.every(1), lambda s: s["batch"]["tokens"].row_lengths())
    step = instrument(lambda tokens: {"batch": {"tokens": tokens}}, recorded.scope, accumulation_steps=2)
    step(tf.ragged.constant([[1], [2, 3]]))
    step(tf.ragged.constant([[4, 5, 6]]))
    assert list(recorded.series("lengths")[1]) == [1, 2, 3]

import random

import numpy as np
import pytest

import measurements as m
import oscilloscope as osc
from tests.measurements.helpers import FRAMEWORKS, convert, f32, once, series

BATCHES = [f32(1, 1, 1), f32(), f32(5)]


def scaled(params, batch):
    return params * batch


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_mappings_and_values_for_each_example_are_weighted_by_example(framework):
    def both(params, batch):
        return {"each": scaled(params, batch), "host": {"size": len(batch)}}

    state = convert(framework, {"params": np.float32(2), "data": BATCHES})
    assert once(m.evaluate(both, "data"), state) == {"each": 4, "host": {"size": 2.5}}


def test_a_function_may_supply_the_batches_and_count_them():
    state = {"params": np.float32(1)}
    assert series(m.evaluate(scaled, lambda: iter(BATCHES)), [state] * 2) == {1: 2, 2: 2}
    assert once(m.evaluate(scaled, BATCHES[::2], size=lambda batch: 1), state) == 3
    assert once(m.evaluate(scaled, BATCHES, max_batches=1), state) == 1


@pytest.mark.parametrize(
    ("dataset", "error", "message"),
    [
        (iter(BATCHES), TypeError, "uses up"),
        ([], ValueError, "no examples"),
        ((f32(1), f32(2)), TypeError, "one batch"),
        ([(f32(1), f32(1, 2))], ValueError, "differ in their first axis.*size="),
        (["text"], ValueError, "no array"),
    ],
)
def test_bad_data_sets(dataset, error, message):
    with pytest.raises(error, match=message):
        once(m.evaluate(scaled, dataset), {"params": np.float32(1)})


def sentences(labels):
    lengths = np.array([8, 5, 0, 1][: len(labels)])
    inputs = np.where(np.arange(8) < lengths[:, None], np.arange(1, 9), -np.arange(8))
    return {"inputs": inputs.astype(np.int32), "labels": np.array(labels, np.float32), "index": lengths}


TEST_SET = [sentences([1, 1, 1, 0]), sentences([0])]
STATE = {
    "acc_fun": lambda params, batch: (batch["labels"] * params["w"][0]).mean(),
    "param_extractor": lambda opt_state: opt_state[0],
    "opt_state": ({"w": f32(1, 2, 2)}, f32(100)),
    "test_set": TEST_SET,
    "batch": TEST_SET[0],
}


def test_the_functions_of_state():
    assert once(m.measure_test_acc, STATE) == pytest.approx(0.6)
    assert once(m.measure_batch_acc, STATE) == 0.75
    assert once(m.measure_l2_norm, STATE) == 3
    assert once(m.measure_l2_norm, {"params": f32(3, 4), "opt_state": f32(1)}) == 5
    assert np.isnan(once(m.measure_batch_loss, {"batch_train_loss": np.nan, "loss": 1.0}))
    assert once(m.measure_batch_loss, STATE | {"loss_fun": STATE["acc_fun"]}) == 0.75


def test_a_used_up_iterator_is_an_error():
    scope = osc.MetricCallback(STATE | {"test_set": iter(TEST_SET)})
    scope.add_measurement("acc", osc.every(1), m.measure_test_acc)
    assert scope.measure(1, {})["acc"] == pytest.approx(0.6)
    with pytest.raises(ValueError, match="used up"):
        scope.measure(2, {})


def shuffled_inputs(**entries):
    seen = []

    def acc_fun(params, batch):
        seen.append(np.asarray(batch["inputs"]))
        return np.mean(batch["labels"])

    assert once(m.measure_shuffled_acc, STATE | {"acc_fun": acc_fun} | entries) == pytest.approx(0.6)
    return np.concatenate(seen)


def test_shuffling_stays_within_each_length_and_touches_nothing_else():
    original = np.concatenate([batch["inputs"] for batch in TEST_SET])
    generators = np.random.get_state(), random.getstate()
    found = shuffled_inputs()
    for row, before, length in zip(found, original, [8, 5, 0, 1, 8], strict=True):
        assert sorted(row[:length]) == list(before[:length])
        assert list(row[length:]) == list(before[length:])
    assert len({tuple(row) for row in (original[0], found[0], found[4])}) == 3
    np.testing.assert_array_equal(shuffled_inputs(test_set=convert("jax", TEST_SET)), found)
    assert (shuffled_inputs(shuffle_seed=1) != found).any()
    np.testing.assert_equal((np.random.get_state(), random.getstate()), generators)
    np.testing.assert_array_equal(TEST_SET[0]["inputs"], original[:4])


def test_a_length_beyond_the_sequence_is_refused():
    with pytest.raises(ValueError, match="a length for each sequence"):
        shuffled_inputs(test_set=[sentences([1]) | {"index": np.array([9])}])


@pytest.mark.slow
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_tf_data_set_serves_every_framework(framework):
    import tensorflow as tf

    whole = {key: np.concatenate([batch[key] for batch in TEST_SET]) for key in TEST_SET[0]}
    dataset = tf.data.Dataset.from_tensor_slices(whole).batch(4)
    state = {"params": convert(framework, f32(1)), "acc_fun": lambda w, batch: w * batch["labels"], "test_set": dataset}
    assert once(m.measure_test_acc, state) == once(m.measure_shuffled_acc, state) == pytest.approx(0.6)
    with pytest.raises(ValueError, match="for ever"):
        once(m.measure_test_acc, state | {"test_set": dataset.repeat()})

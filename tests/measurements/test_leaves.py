"""What counts as an entry of a tree: nothing that looks like an array is skipped, and masks are respected."""

import array
import collections
import types

import numpy as np
import pandas as pd
import pytest

import measurements as m
import oscilloscope as osc
from tests.measurements.helpers import FRAMEWORKS, convert, f32, once, series

# Flax 0.10 has no other way to reach a variable's value.
pytestmark = pytest.mark.filterwarnings("ignore:'.value':DeprecationWarning")
NINE = np.full(9, 100, np.float32)
MASKED = np.ma.masked_array([3.0, 100, 4], [False, True, False])


class WithArray:
    def __init__(self, data):
        self.data = data

    def __array__(self, dtype=None, copy=None):
        return self.data


class WithDlpack:
    def __dlpack__(self, **options):
        return NINE.__dlpack__(**options)

    def __dlpack_device__(self):
        return NINE.__dlpack_device__()


class WithJaxArray:
    def __jax_array__(self):
        return convert("jax", NINE)


def torch_tensor(dtype):
    torch = pytest.importorskip("torch")
    return torch.full((9,), 50.0, dtype=getattr(torch, dtype), requires_grad=True) * 2


MEASURED = {
    "__array__": lambda: WithArray(NINE),
    "__dlpack__": WithDlpack,
    "__jax_array__": WithJaxArray,
    "series": lambda: pd.Series(NINE),
    "table": lambda: pd.DataFrame({"a": [100] * 3, "b": [100.0] * 3, "c": pd.array([100] * 3, "Int64")}),
    "buffer": lambda: array.array("f", NINE),
    "floats": lambda: (100.0,) * 9,
    "integers": lambda: [[100] * 4, [100] * 5],
    "float": lambda: 300.0,
    "torch": lambda: torch_tensor("float32"),
    "torch bfloat16": lambda: torch_tensor("bfloat16"),
}


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize("make", MEASURED.values(), ids=MEASURED)
def test_what_looks_like_an_array_is_measured(framework, make):
    state = {"g": {"other": make(), "w": convert(framework, np.ones(4, np.float32))}}
    if framework == "tensorflow" and make is WithJaxArray:
        with pytest.raises(TypeError, match="mixes"):
            once(m.norm("g"), state)
    else:
        assert once(m.norm("g"), state) == pytest.approx(np.sqrt(90004))


class Unreadable:
    def __array__(self, dtype=None, copy=None):
        raise RuntimeError("it is on another machine")


def scipy_sparse():
    import scipy.sparse

    return scipy.sparse.eye(3).tocsr()


def keras_layer():
    import keras

    return keras.layers.Dense(1)


REFUSED = [
    Unreadable,
    scipy_sparse,
    lambda: pd.DataFrame({"a": [1.0], "b": ["text"]}),
    lambda: types.SimpleNamespace(inner=types.SimpleNamespace(w=NINE)),
    lambda: collections.deque([NINE]),
    lambda: collections.deque([1.0]),
    lambda: range(3),
    lambda: np.ones(2, [("a", "f4")]),
    lambda: {"w": NINE}.values(),
    lambda: iter([NINE]),
    pytest.param(keras_layer, marks=pytest.mark.slow),
]


@pytest.mark.parametrize("make", REFUSED)
def test_what_cannot_be_read_is_refused_by_its_path(make):
    with pytest.raises(TypeError, match="at 'other'"):
        once(m.norm("g"), {"g": {"other": make(), "w": np.ones(4)}})


def test_large_integers_beside_jax_arrays_do_not_wrap_round():
    for large in (np.array([2**40]), [2**40]):
        assert once(m.norm("g"), {"g": [large, convert("jax", f32(1))]}) == 2**40


def test_settings_are_not_entries():
    import equinox

    settings = [equinox.nn.Dropout(0.5), types.SimpleNamespace(rate=0.1), np.float32, np.dtype("f"), {"step": 9}]
    assert once(m.norm("g"), {"g": [np.ones(4), *settings]}) == 2


def test_a_foreign_array_that_changes_in_place_is_seen_as_it_was_on_each_step():
    def states():
        buffer = f32(0, 0)
        for step in (1, 2, 3):
            buffer[:] = step, 1
            yield {"grads": {"w": WithArray(buffer)}, "loss": WithArray(buffer)}

    assert series(m.window("loss"), states(), osc.at(3))[3].tolist() == [2, 1]
    assert series(m.successive_cosine(), states())[2] == pytest.approx(3 / np.sqrt(10))
    assert osc.Values.of({"x": pd.Series([1.0, 2.0])})["x"].tolist() == [1, 2]


def test_a_python_float_among_the_parameters_is_differentiated():
    state = {"params": {"w": convert("jax", f32(1)), "b": 2.0}, "batch": ()}
    state["loss_fun"] = lambda params, _: params["w"][0] ** 2 + 5 * params["b"] ** 2
    assert once(m.sharpness(iterations=3), state) == pytest.approx(10, rel=1e-5)


def test_only_the_params_of_an_nnx_module_are_parameters():
    from flax import nnx

    class Model(nnx.Module):
        def __init__(self):
            self.a = nnx.Param(convert("jax", np.ones(4, np.float32)))
            self.tied = self.a
            self.mean = nnx.BatchStat(convert("jax", f32(3, 4)))
            self.dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(0))

    model = Model()
    for _ in range(100):
        model.dropout(model.a.value)
    assert (once(m.norm("params"), {"params": model}), once(m.param_count(), {"params": [model]})) == (2, 4)
    assert once(m.norm("stats"), {"stats": nnx.state(model, nnx.BatchStat)}) == 5
    assert once(m.norm("all"), {"all": nnx.state(model)}) == pytest.approx(np.sqrt(29))
    state = {"params": model, "batch": (), "loss_fun": lambda p, _: (p.a.value * p.tied.value).sum() + p.mean.value[0]}
    assert once(m.hessian_trace(probes=1), state) == pytest.approx(8)


def test_masked_values_are_stored_as_nan():
    nothing = np.ma.masked_invalid([np.nan, np.nan]).mean()
    values = {"a": nothing, "b": MASKED, "c": [1, nothing], "d": [MASKED], "e": np.ma.masked_array([1, 2], [0, 1])}
    expected = {"a": np.nan, "b": [3, np.nan, 4], "c": [1, np.nan], "d": [[3, np.nan, 4]], "e": [1, np.nan]}
    np.testing.assert_equal(dict(osc.Values.of(values)), expected)
    np.testing.assert_equal(series(m.value("loss"), [{"loss": nothing}]), {1: np.nan})
    with pytest.raises(TypeError, match="integer"):
        osc.MetricCallback().record(np.ma.masked_array(3, True), {})


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_reductions_leave_masked_entries_out(framework):
    state = {"g": {"some": MASKED, "all": np.ma.masked_array([7.0], True), "w": convert(framework, f32(12))}}
    assert (once(m.norm("g"), state), once(m.param_count("g"), state)) == (13, 3)
    assert once(m.summary("g"), state) == pytest.approx(
        {"mean": 19 / 3, "std": np.std([3, 4, 12]), "min": 3, "max": 12}
    )
    assert once(m.histogram("g", bins=2), state).counts.tolist() == [2, 1]
    np.testing.assert_equal(once(m.norm("g", True), state), {"some": 5, "all": np.nan, "w": 12})
    assert np.isnan(once(m.norm("g"), {"g": np.ma.masked}))


def test_where_entries_are_paired_a_masked_one_is_nan():
    states = [{"x": MASKED, "loss": loss} for loss in (1.0, np.ma.masked)]
    np.testing.assert_equal(series(m.window("x", "max"), states, osc.at(2)), {2: [3, np.nan, 4]})
    for measurement in (m.window("loss"), m.moving_average(lambda s: [s["loss"]]), m.successive_cosine("x")):
        assert np.isnan(series(measurement, states, osc.at(2))[2])
    assert np.isnan(once(m.distance("x", reference=np.zeros(3)), states[0]))


def test_evaluate_weighs_by_what_is_unmasked():
    def mean(function, batches, **options):
        return once(m.evaluate(lambda _, batch: function(batch), batches, **options), {"params": None})

    empty = np.ma.masked_array([[9.0]], True)
    batches = [empty, np.ma.masked_array([[1.0, 1, 9, 9]], [[0, 0, 1, 1]]), empty, np.ma.masked_array([[3.0] * 8])]
    assert mean(lambda x: {"loss": x}, batches) == pytest.approx({"loss": 2.6})
    assert mean(np.ma.mean, batches, size=np.ma.count) == pytest.approx(2.6)
    assert np.isnan(mean(lambda x: x, [empty]))
    with pytest.raises(ValueError, match="size="):
        mean(np.ma.mean, batches)
    assert mean(np.mean, [f32(1), f32(3)], size=lambda x: 0.2 if x[0] == 1 else 0.8) == pytest.approx(2.6)
    for wrong in (-1, np.nan, [1, 2]):
        with pytest.raises(ValueError, match="one finite number"):
            mean(np.mean, [f32(1)], size=lambda _, wrong=wrong: wrong)

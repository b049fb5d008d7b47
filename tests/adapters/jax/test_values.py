import jax
import jax.numpy as jnp
import pytest

import measurements
import oscilloscope as osc
from tests.support import Recorded


def test_mixed_dtypes_survive_donation_exactly():
    recorded = Recorded()
    values = {"count": jnp.int32(1001), "half": jnp.bfloat16(1.5), "row": jnp.ones(2, jnp.bfloat16)}
    with osc.BackgroundReporter(recorded.memory) as reporter:
        reporter.report_all(jnp.int32(3), values)
        jax.jit(lambda tree: jax.tree.map(lambda x: x * 2, tree), donate_argnums=0)(values)
        assert values["row"].is_deleted()
    assert (recorded.series("count"), recorded.series("half")) == ({3: 1001}, {3: 1.5})
    assert recorded.series("row")[3].tolist() == [1.0, 1.0]


def test_tracers_keys_and_deleted_arrays_are_refused():
    scope = osc.MetricCallback()
    scope.add_measurement("m", osc.every(1), lambda s: s["x"])
    with pytest.raises(TypeError, match="'m' is a tracer"):
        jax.jit(lambda x: scope.record(1, {"x": x}))(1.0)
    with pytest.raises(TypeError, match="step is traced"):
        jax.jit(lambda step: scope.record(step, {"x": 1}))(1)
    with pytest.raises(TypeError, match="'m' has dtype key"):
        scope.record(1, {"x": jax.random.key(0)})
    gone = jnp.ones(2)
    gone.delete()
    with pytest.raises(ValueError, match="'m' was deleted"):
        scope.record(1, {"x": gone})


def test_a_value_per_layer_acts_as_a_dict_on_every_route():
    per_layer, expected = measurements.norm("grads", per_layer=True), {"a": 5.0, "b/c": 2.0}
    state = {"grads": {"a": jnp.array([3.0, 4.0]), "b": {"c": jnp.ones(4)}}}
    recorded = Recorded()
    recorded.add("norm", osc.every(1), per_layer)
    recorded.add("nested", osc.every(1), lambda s: {"in": per_layer(s)})
    recorded.add("mean", osc.every(1), measurements.window(per_layer))
    values = recorded.scope.record(1, state)
    assert values == {"norm": expected, "nested": {"in": expected}, "mean": expected}
    assert jax.tree.map(float, values["norm"]) == expected
    assert jax.jit(lambda s: jax.tree.map(lambda x: 2 * x, per_layer(s)))(state) == {"a": 10, "b/c": 4}
    assert osc.arrays.map_arrays(lambda x, y: x - y, values["norm"], dict(values["norm"])) == {"a": 0, "b/c": 0}
    assert osc.Values.of(values).flat()["norm/b/c"] == recorded.series("norm/b/c")[1] == 2
    with pytest.raises(ValueError, match="both flatten to 'norm/a'"):
        osc.Values.of(values | {"norm/a": 1})
    recorded.add("norm/a", osc.every(1), lambda s: 1)
    with pytest.raises(ValueError, match="both flatten to 'norm/a'"):
        recorded.scope.record(2, state)


def scope_of_values(names):
    recorded = Recorded()
    for name in names:
        recorded.add(name, osc.every(1), measurements.value(name))
    return recorded


def test_a_step_of_scalars_keeps_each_type_and_its_order_through_donation():
    expected = {"a": 0.5, "count": 2**24 + 1, "host": 0.1, "half": 1.5, "flag": True, "b": -2.0, "epoch": 2**60 + 1}
    types = {"a": jnp.float32, "count": jnp.int32, "half": jnp.bfloat16, "flag": jnp.bool_, "b": jnp.float32}
    on_device = {name: dtype(expected[name]) for name, dtype in types.items()}
    recorded = Recorded()
    with osc.BackgroundReporter(recorded.memory.with_prefix("p")) as reporter:
        returned = scope_of_values(expected).scope.copy(reporter=reporter).record(1, expected | on_device)
        for array in on_device.values():
            array.delete()
    stored = [(name, type(point["value"]), point["value"]) for name, [point] in recorded.store.items()]
    assert stored == [(f"p/{name}", type(value), value) for name, value in expected.items()]
    assert list(returned.items()) == list(expected.items())
    assert {name: returned[name].dtype for name in types} == types


def test_record_returns_a_plain_dict_of_arrays():
    values = scope_of_values("ba").scope.record(1, {"a": jnp.asarray(1.0), "b": jnp.float32(2)})
    assert type(values) is dict
    assert jax.tree.map(jnp.add, {"a": 1, "b": 1}, values) == {"a": 2, "b": 3}
    assert values["a"].weak_type


@pytest.mark.parametrize(
    ("bad", "message"), [(lambda: jnp.complex64(1j), "dtype complex64"), (lambda: deleted(jnp.float32(1)), "deleted")]
)
def test_one_bad_scalar_is_named_and_costs_no_other(bad, message):
    recorded = scope_of_values("abc")
    recorded.scope.record(1, {name: jnp.float32(1) for name in "abc"})
    with pytest.raises((TypeError, ValueError), match=f"'b' .*{message}"):
        recorded.scope.record(2, {"a": jnp.float32(2), "b": bad(), "c": jnp.float32(3)})
    assert [recorded.series(name) for name in "abc"] == [{1: 1, 2: 2}, {1: 1}, {1: 1, 2: 3}]


def deleted(array):
    array.delete()
    return array

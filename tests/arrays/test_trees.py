import collections
import dataclasses
import types

import numpy as np
import pytest

from oscilloscope import arrays

A, B = np.ones(2, np.float32), np.zeros(3, np.float32)
Pair = collections.namedtuple("Pair", ["first", "second"])


@dataclasses.dataclass(frozen=True)
class Layer:
    kernel: np.ndarray
    name: str


def plain():
    return {
        "a": [A, None, (B,)],
        3: Pair(A, "text"),
        "layer": Layer(B, "dense"),
        "view": types.MappingProxyType({"x": A}),
    }


def ragged():
    holder = np.empty(2, object)
    holder[:] = [A, B]
    return holder


def linen():
    import flax
    import jax

    return flax.core.freeze(flax.linen.Dense(2).init(jax.random.key(0), A))


def nnx_module():
    from flax import nnx

    return nnx.Sequential(nnx.Linear(2, 2, rngs=nnx.Rngs(0)), nnx.relu)


def nnx_state():
    from flax import nnx

    return nnx.state(nnx_module(), nnx.Param)


def equinox_module():
    import equinox
    import jax

    return equinox.nn.MLP(2, 2, 2, depth=0, key=jax.random.key(0))


def optax_state():
    import optax

    return optax.adam(0.1).init({"w": A})


def keras_variables():
    import keras

    return keras.Sequential([keras.Input((2,)), keras.layers.Dense(2)]).trainable_variables


def tracked_containers():
    import tensorflow as tf

    module = tf.Module()
    module.tree = {
        "list": [tf.Variable(A)],
        "tuple": (tf.Variable(A), [tf.constant(B)]),
        "pair": Pair(tf.Variable(A), []),
    }
    return module.tree


TREES = pytest.mark.parametrize(
    ("make", "paths"),
    [
        (plain, ["a/0", "a/2/0", "3/first", "layer/kernel", "view/x"]),
        (ragged, ["0", "1"]),
        (lambda: A, [""]),
        (linen, ["params/bias", "params/kernel"]),
        (nnx_module, ["layers/0/bias", "layers/0/kernel"]),
        (nnx_state, ["layers/0/bias", "layers/0/kernel"]),
        (equinox_module, ["layers/0/weight", "layers/0/bias"]),
        (optax_state, ["0/count", "0/mu/w", "0/nu/w"]),
        pytest.param(keras_variables, ["0", "1"], marks=pytest.mark.slow),
        pytest.param(tracked_containers, ["list/0", "tuple/0", "tuple/1/0", "pair/first"], marks=pytest.mark.slow),
    ],
)


def on_host(tree):
    return {path: arrays.to_numpy(x) for path, x in arrays.leaves(tree).items()}


@TREES
def test_paths_survive_every_way_of_rebuilding(make, paths):
    tree = make()
    before = on_host(tree)
    assert sorted(before) == sorted(paths)
    np.testing.assert_equal(on_host(arrays.snapshot(tree)), before)
    plus_one = arrays.jit(lambda tree: arrays.map_arrays(lambda x: x + 1, tree))(tree)
    np.testing.assert_equal(on_host(plus_one), {path: x + 1 for path, x in before.items()})
    last = paths[-1]
    replaced = arrays.with_leaves(tree, {last: arrays.leaves(plus_one)[last]})
    np.testing.assert_equal(on_host(replaced), before | {last: before[last] + 1})
    np.testing.assert_equal(on_host(tree), before)


@pytest.mark.parametrize("make", [nnx_module, equinox_module])
def test_a_rebuilt_module_can_be_called(make):
    module = make()
    np.testing.assert_allclose(arrays.jit(lambda f, x: f(x))(module, A), module(A), rtol=1e-6)


def test_other_leaves_stay_and_trees_are_mapped_together():
    doubled = arrays.map_arrays(np.add, plain(), plain())
    assert (doubled[3].second, doubled["layer"].name, doubled["a"][1]) == ("text", "dense", None)
    np.testing.assert_array_equal(doubled["a"][0], 2 * A)


def test_trees_are_matched_by_path_whatever_the_order_of_their_keys():
    found = arrays.map_arrays(np.subtract, {"a": 5 * A, "b": 3 * A}, {"b": A, "a": 2 * A})
    np.testing.assert_equal(found, {"a": 3 * A, "b": 2 * A})
    with pytest.raises(ValueError, match="different paths"):
        arrays.map_arrays(np.subtract, {"a": A}, {"b": A})


def test_ambiguous_and_unknown_paths_are_refused():
    with pytest.raises(ValueError, match="'a/b'"):
        arrays.leaves({"a/b": A, "a": {"b": B}})
    with pytest.raises(KeyError, match="'b'"):
        arrays.with_leaves({"a": A}, {"b": B})


def test_keys_text_and_float0_are_not_numeric():
    import jax

    assert all(map(arrays.is_numeric, [A, np.bool_(True), jax.numpy.ones(1, "bfloat16")]))
    assert not any(map(arrays.is_numeric, [jax.random.key(0), np.array(["a"]), np.zeros(1, jax.dtypes.float0), 1.0]))

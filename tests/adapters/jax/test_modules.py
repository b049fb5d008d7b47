"""The outputs of Flax modules, with no change to the model. A `Times` multiplies by its weight."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import measurements
import oscilloscope as osc
from oscilloscope.adapters.jax import instrument, scan, watch
from tests.real_world.jax import programs
from tests.support import Recorded

pytestmark = [pytest.mark.slow, pytest.mark.oldest]

ONE = np.ones((1, 1), "float32")


def seen_by(attach, step, *args):
    """Returns each path's one activation and gradient."""
    recorded = Recorded()
    for key in ("activations", "activation_grads"):
        recorded.add(key, osc.every(1), measurements.norm(key, per_layer=True))
    attach(step, recorded.scope)(*args)
    paths = [name.removeprefix("activations/") for name in recorded.store if name.startswith("activations/")]
    return {
        path: tuple(round(float(recorded.series(name)[1]), 3) for name in names if name in recorded.store)
        for path in paths
        for names in [(f"activations/{path}", f"activation_grads/{path}")]
    }


class LinenTimes(nn.Module):
    by: float = 2.0

    @nn.compact
    def __call__(self, x):
        return x * self.param("w", lambda _: jnp.float32(self.by))


class LinenBlock(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return LinenTimes(3.0, name="inner")(x) + 1, None


class LinenDerived(LinenTimes):
    def __call__(self, x):
        return super().__call__(x) + 1


class LinenModel(nn.Module):
    @nn.compact
    def __call__(self, x):
        shared = LinenTimes(name="shared")
        blocks = nn.scan(nn.remat(LinenBlock), {"params": 0}, split_rngs={"params": True}, length=2)
        return LinenDerived(name="last")(blocks(name="blocks")(shared(shared(x)), None)[0])


# Both models are the same: 1 → 2 → 4 → 12, 13 → 39, 40 → 81.
EXPECTED = {
    "shared/0": (2, 36),
    "shared/1": (4, 18),
    "blocks/inner/0": (12, 6),
    "blocks/0": (13, 6),
    "blocks/inner/1": (39, 2),
    "blocks/1": (40, 2),
    "last": (81, 1),
}


def test_linen_modules_nested_shared_and_scanned():
    params = LinenModel().init(jax.random.key(0), ONE)
    step = jax.jit(jax.grad(lambda params: LinenModel().apply(params, ONE).sum()))
    assert seen_by(watch, step, params) == EXPECTED | {"LinenModel": (81, 1)}


def test_two_linen_models_are_named_by_their_classes():
    params = [LinenTimes().init(jax.random.key(0), ONE), LinenBlock().init(jax.random.key(0), ONE, None)]
    step = jax.jit(jax.grad(lambda p: LinenBlock().apply(p[1], LinenTimes().apply(p[0], ONE), None)[0].sum()))
    assert seen_by(watch, step, params) == {"LinenTimes": (2, 3), "LinenBlock/inner": (6, 1), "LinenBlock": (7, 1)}


class Times(nnx.Module):
    def __init__(self, by=2.0):
        self.w = nnx.Param(jnp.float32(by))

    def __call__(self, x):
        return x * self.w[...]


class Block(nnx.Module):
    def __init__(self):
        self.inner = Times(3.0)

    def __call__(self, x):
        return self.inner(x) + 1


class Derived(Times):
    def __call__(self, x):
        return super().__call__(x) + 1


class Model(nnx.Module):
    def __init__(self):
        self.shared, self.last = Times(), Derived()
        self.tied = self.shared
        self.blocks = nnx.vmap(lambda _: Block())(jnp.zeros(2))

    def __call__(self, x):
        return self.apply(x)

    def apply(self, x):
        layer = nnx.remat(lambda x, block: block(x))
        return self.last(
            nnx.scan(layer, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(self.tied(self.shared(x)), self.blocks)
        )


def test_nnx_modules_nested_shared_and_scanned():
    model, call = Model(), vars(Times)["__call__"]
    graph = nnx.graphdef(model)
    assert seen_by(watch, nnx.jit(nnx.grad(lambda model: model(ONE).sum())), model) == EXPECTED | {"Model": (81, 1)}
    assert vars(Times)["__call__"] is call
    assert nnx.graphdef(model) == graph


def test_nnx_paths_need_neither_a_call_of_the_model_nor_the_model_as_an_argument():
    graph, params = nnx.split(Model())

    def step(carry):
        grads = jax.grad(lambda params: nnx.merge(graph, params).apply(ONE).sum())(carry["params"])
        return carry, {"grads": grads}

    assert seen_by(instrument, step, {"params": params}) == EXPECTED


@pytest.mark.parametrize("attach", [instrument, lambda step, scope: functools.partial(scan, step, scope)])
@pytest.mark.parametrize("kind", ["linen", "nnx"])
def test_so_it_is_under_instrument_and_scan(attach, kind):
    if kind == "linen":
        model, apply = LinenModel().init(jax.random.key(0), ONE), LinenModel().apply
    elif jax.tree_util.all_leaves([Times()]):
        pytest.skip("Before Flax 0.11, a module is no pytree.")
    else:
        model, apply = Model(), lambda model, x: model(x)

    def step(model, batch):
        return jax.tree.map(jnp.subtract, model, jax.grad(lambda model: apply(model, batch).sum())(model)), {}

    found = seen_by(attach, step, model, ONE)
    # As a pytree, a module that is held twice becomes two.
    assert found.items() > {(path, x) for path, x in EXPECTED.items() if kind == "linen" or "shared" not in path}


def test_two_nnx_models_are_named_by_their_arguments_even_through_one_jitted_function():
    apply = nnx.jit(lambda model, x: model(x))

    @nnx.jit
    def step(generator, critic):
        return nnx.grad(lambda generator, critic: apply(critic, apply(generator, ONE)).sum())(generator, critic)

    expected = {"generator/inner": (3, 3), "generator": (4, 3), "critic/inner": (12, 1), "critic": (13, 1)}
    assert seen_by(watch, step, Block(), Block()) == expected


def test_equinox_is_seen_through_taps():
    import equinox as eqx

    class Layer(eqx.Module):
        w: jax.Array

        def __call__(self, x):
            return 3 * osc.tap("product", self.w * x)

    step = eqx.filter_jit(eqx.filter_grad(lambda model: jax.vmap(model)(ONE).sum()))
    assert seen_by(watch, step, Layer(jnp.float32(2))) == {"product": (2, 3)}


@pytest.mark.parametrize("bind", [functools.partial, nnx.cached_partial])
def test_the_values_have_this_steps_dropout_and_the_weights_before_the_update(bind):
    model = nnx.Sequential(Times(), nnx.Dropout(0.5, rngs=nnx.Rngs(0)))
    optimizer = nnx.Optimizer(model, optax.sgd(lambda count: 1.0 + 8 * (count > 2)), wrt=nnx.Param)

    @nnx.jit
    def train_step(model, optimizer):
        def loss(model):
            output = model(jnp.ones(32))
            return output.mean(), output

        grads, output = nnx.grad(loss, has_aux=True)(model)
        optimizer.update(*([] if hasattr(optimizer, "model") else [model]), grads)
        return output

    recorded = Recorded()
    recorded.add("a", osc.at(1, 3), measurements.value("activations"))
    recorded.add("rate", osc.at_end(), measurements.value("learning_rate"))
    train_step = watch(bind(train_step, model, optimizer), recorded.scope)
    outputs = [train_step().tolist() for _ in range(3)]
    weights = 2 - np.cumsum([0, *(2 * np.mean(np.array(outputs) != 0, 1))])
    assert [x.tolist() for x in recorded.series("a/layers/1").values()] == outputs[::2]
    assert [x[0] for x in recorded.series("a/layers/0").values()] == [weights[0], weights[2]]
    assert model.layers[0].w[...] == weights[3]
    assert outputs[0] != outputs[2]
    train_step()
    recorded.scope.finish()
    assert recorded.series("rate") == {4: 9}


@pytest.mark.parametrize(
    ("program", "path"), [(programs.nnx_transformer, "attention/query"), (programs.linen_train_state, "Dense_0")]
)
def test_the_weights_are_those_of_the_unwatched_program(program, path):
    recorded = Recorded()
    for key in ("activations", "activation_grads"):
        recorded.add(key, osc.every(2), measurements.norm(key, kind="rms", per_layer=True))
    plain, watched = program(lambda step: step), program(lambda step: watch(step, recorded.scope))
    assert recorded.steps(f"activation_grads/{path}") == [2, 4, 6]
    for ours, theirs in zip(watched.weights, plain.weights, strict=True):
        np.testing.assert_array_equal(ours, theirs)

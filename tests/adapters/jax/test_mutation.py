"""A change that a step makes in place is kept, or the step is refused."""

import flax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import measurements
import oscilloscope as osc
from oscilloscope.adapters.jax import instrument, scan
from tests.support import Recorded

# Flax 0.10 has no other way to reach a variable's value.
pytestmark = pytest.mark.filterwarnings("ignore:'.value':DeprecationWarning")
ARE_PYTREES = hasattr(nnx, "Pytree")
needs_pytrees = pytest.mark.skipif(not ARE_PYTREES, reason="NNX objects are pytrees from Flax 0.11")


class Model(nnx.Module):
    def __init__(self):
        self.w = nnx.Param(jnp.ones(()))


def descend(model, optimizer):
    optimizer.update(model, nnx.grad(lambda model: model.w.value**2)(model))


@pytest.mark.parametrize("wrap", [lambda f: f, nnx.jit], ids=["plain", "nnx.jit"])
@pytest.mark.parametrize(
    ("make", "change"),
    [
        (Model, lambda model: nnx.update(model, jax.tree.map(lambda w: w / 2, nnx.state(model)))),
        (lambda: nnx.Optimizer(Model(), optax.adam(0.1), wrt=nnx.Param), lambda opt: descend(Model(), opt)),
        (lambda: nnx.Rngs(0), lambda rngs: rngs()),
        (lambda: nnx.Dropout(0.5, rngs=nnx.Rngs(0)), lambda layer: layer(jnp.ones(2))),
        (lambda: {"loss": nnx.metrics.Average()}, lambda metrics: metrics["loss"].update(values=jnp.ones(2))),
        (lambda: nnx.Variable(jnp.ones(())), lambda count: setattr(count, "value", count.value + 1)),
    ],
    ids=["module", "optimizer", "rngs", "dropout", "metric", "variable"],
)
def test_changing_an_nnx_argument_is_refused(make, change, wrap):
    step = instrument(wrap(lambda carry, given: (change(given), (carry, {}))[1]), osc.MetricCallback())
    with pytest.raises(TypeError, match="in place" if ARE_PYTREES else "nnx.split"):
        step(0.0, make())


def test_a_carry_that_is_changed_and_not_returned_is_refused(loop):
    def train_step(model, batch):
        model.w.value += batch
        return None, {}

    with pytest.raises(TypeError, match="in place" if ARE_PYTREES else "nnx.split"):
        loop(train_step, osc.MetricCallback(), Model(), jnp.ones(2))


@needs_pytrees
def test_nnx_objects_train_in_the_carry_and_may_be_read_as_arguments(loop):
    def train_step(carry, batch):
        descend(*carry)
        return carry, {"params": carry[0]}

    recorded, model = Recorded(), Model()
    recorded.add("w", osc.at(5), measurements.norm("params"))
    model, _ = loop(
        train_step, recorded.scope, (model, nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)), jnp.ones(5)
    )
    assert (model.w.value, recorded.series("w")[5]) == pytest.approx((0.8**5, 0.8**5))
    assert instrument(lambda x, teacher: (x + teacher.w.value, {}), recorded.scope)(1.0, Model()) == 2


def test_changing_a_closed_over_nnx_object_is_refused():
    rngs = nnx.Rngs(0)
    with pytest.raises(flax.errors.TraceContextError):
        scan(lambda x, _: (jax.random.normal(rngs()), {}), osc.MetricCallback(), 0.0, jnp.ones(2))


def test_storing_a_result_in_a_plain_object_is_refused():
    class Holder:
        total = 0.0

    def train_step(carry, holder):
        holder.total += carry
        return carry, {}

    with pytest.raises(TypeError, match="a Holder, in place"):
        instrument(train_step, osc.MetricCallback())(1.0, Holder())


@pytest.mark.skipif(not hasattr(jax, "new_ref"), reason="This JAX has no Ref")
def test_a_step_that_changes_a_ref_is_never_run_twice():
    count = jax.new_ref(jnp.zeros(()))

    def train_step(carry, batch):
        count[...] += 1
        return carry, {"loss": np.float32(2) * batch}

    recorded = Recorded()
    recorded.add("loss", osc.at(2) | osc.at_end(), measurements.value("loss"))
    instrument(train_step, recorded.scope)(0.0, 1.0)
    with pytest.raises(KeyError, match="cannot be run again"):
        recorded.scope.finish()
    with pytest.raises(TypeError, match="exact=True"):
        instrument(train_step, recorded.scope, exact=True)(0.0, 1.0)
    assert count[...] == 1

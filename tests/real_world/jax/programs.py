"""Training programs, each as its framework teaches it. `attach` wraps the train step, and is the only line added.

Each returns its final weights. With `check`, also every step's loss and gradient norm, computed on their own.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

STEPS = 6


class Trained(NamedTuple):
    weights: list
    losses: list
    grad_norms: list


def _trained(weights, checks):
    norms = [np.sqrt(sum(np.sum(np.asarray(x, float) ** 2) for x in jax.tree.leaves(grads))) for _, grads in checks]
    return Trained([np.asarray(x) for x in jax.tree.leaves(weights)], [float(loss) for loss, _ in checks], norms)


def _batches():
    rng = np.random.default_rng(0)
    for _ in range(STEPS):
        x = rng.normal(size=(8, 4)).astype("float32")
        yield {"x": x, "y": (x[:, 0] > 0).astype("int32")}


def _cross_entropy(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def nnx_transformer(attach, check=False):
    from flax import nnx

    class Transformer(nnx.Module):
        def __init__(self, rngs):
            self.embed = nnx.Embed(11, 8, rngs=rngs)
            self.attention = nnx.MultiHeadAttention(2, 8, decode=False, use_bias=False, rngs=rngs)
            self.norm = nnx.BatchNorm(8, rngs=rngs)
            self.dropout = nnx.Dropout(0.2, rngs=rngs)
            self.head = nnx.Linear(8, 11, rngs=rngs)

        def __call__(self, tokens):
            x = self.embed(tokens)
            x = x + self.attention(x, mask=nnx.make_causal_mask(tokens))
            return self.head(self.dropout(nnx.gelu(self.norm(x))))

    def loss_fn(model, batch):
        return _cross_entropy(model(batch[:, :-1]), batch[:, 1:])

    model = Transformer(nnx.Rngs(0))
    tx = optax.chain(optax.clip_by_global_norm(0.1), optax.adamw(optax.cosine_decay_schedule(0.01, 10)))
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    metrics = nnx.MultiMetric(loss=nnx.metrics.Average("loss"))

    @nnx.jit
    def train_step(model, optimizer, metrics, batch):
        loss, grads = nnx.value_and_grad(loss_fn)(model, batch)
        metrics.update(loss=loss)
        if hasattr(optimizer, "model"):  # Flax before 0.11.
            optimizer.update(grads)
        else:
            optimizer.update(model, grads)
        return loss

    train_step = attach(train_step)
    reference, checks = nnx.jit(nnx.value_and_grad(loss_fn)), []
    for batch in np.random.default_rng(0).integers(11, size=(STEPS, 4, 6)):
        if check:
            checks.append(reference(nnx.clone(model), batch))
        train_step(model, optimizer, metrics, batch)
    return _trained((nnx.state(model, nnx.Param, nnx.BatchStat), metrics.compute()), checks)


def linen_train_state(attach, check=False):
    import flax.linen as nn
    from flax.training.train_state import TrainState

    class Classifier(nn.Module):
        @nn.compact
        def __call__(self, x, train):
            x = nn.Dropout(0.2, deterministic=not train)(nn.relu(nn.Dense(16)(x)))
            return nn.Dense(2)(x)

    def loss_fn(params, state, batch, rng, train):
        rngs = {"dropout": jax.random.fold_in(rng, state.step)}
        logits = state.apply_fn({"params": params}, batch["x"], train, rngs=rngs)
        return _cross_entropy(logits, batch["y"]), logits

    @functools.partial(jax.jit, static_argnames="train", donate_argnums=0)
    def train_step(state, batch, rng, train):
        (loss, logits), grads = jax.value_and_grad(loss_fn, has_aux=True)(state.params, state, batch, rng, train)
        accuracy = jnp.mean(logits.argmax(-1) == batch["y"])
        return state.apply_gradients(grads=grads), {"loss": loss, "accuracy": accuracy}

    train_step = attach(train_step)
    model, rng = Classifier(), jax.random.key(1)
    params = model.init(jax.random.key(0), jnp.ones((1, 4)), False)["params"]
    state = TrainState.create(apply_fn=model.apply, params=params, tx=optax.sgd(0.1, momentum=0.9))
    reference, checks = jax.jit(jax.value_and_grad(lambda *args: loss_fn(*args)[0]), static_argnums=4), []
    for index, batch in enumerate(_batches()):
        if check:
            checks.append(reference(state.params, state, batch, rng, index < 4))
        state, _ = train_step(state, batch, rng, train=index < 4)
    return _trained(state.params, checks)


def equinox_mlp(attach, check=False):
    import equinox as eqx

    model, optim = eqx.nn.MLP(4, 2, 16, 1, key=jax.random.key(0)), optax.adam(0.01)
    opt_state = optim.init(eqx.filter(model, eqx.is_array))

    @eqx.filter_value_and_grad
    def compute_loss(model, x, y):
        return _cross_entropy(jax.vmap(model)(x), y)

    @eqx.filter_jit(donate="all")
    def make_step(model, opt_state, x, y):
        loss, grads = compute_loss(model, x, y)
        updates, opt_state = optim.update(grads, opt_state)
        return loss, eqx.apply_updates(model, updates), opt_state

    make_step = attach(make_step)
    reference, checks = eqx.filter_jit(compute_loss), []
    for batch in _batches():
        if check:
            checks.append(reference(model, batch["x"], batch["y"]))
        _, model, opt_state = make_step(model, opt_state, batch["x"], batch["y"])
    return _trained(eqx.filter(model, eqx.is_array), checks)


def _mlp_loss(params, batch):
    return _cross_entropy(jax.nn.relu(batch["x"] @ params["hidden"]) @ params["output"], batch["y"])


def _optax_loop(attach, check, compile_step, place=lambda tree: tree):
    rng, optimizer = np.random.default_rng(1), optax.adam(0.01)
    params = {name: jnp.asarray(rng.normal(size=shape)) for name, shape in (("hidden", (4, 8)), ("output", (8, 2)))}

    def step(params, opt_state, batch):
        loss_value, grads = jax.value_and_grad(_mlp_loss)(params, batch)
        updates, opt_state = optimizer.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), opt_state, loss_value

    step = attach(compile_step(step))
    params, opt_state = place((params, optimizer.init(params)))
    reference, checks = jax.jit(jax.value_and_grad(_mlp_loss)), []
    for batch in _batches():
        if check:
            checks.append(reference(jax.tree.map(np.array, params), batch))
        params, opt_state, _ = step(params, opt_state, batch)
    return _trained(params, checks)


def bare_optax(attach, check=False):
    return _optax_loop(attach, check, jax.jit)


def unjitted_optax(attach, check=False):
    return _optax_loop(attach, check, lambda step: step)


def sharded(attach, check=False):
    """Splits the batch, the weights and the optimizer's state over all devices."""
    mesh = jax.sharding.Mesh(jax.devices(), "data")
    rows, whole = (jax.NamedSharding(mesh, jax.sharding.PartitionSpec(*axes)) for axes in (["data"], []))
    state = (rows, (optax.ScaleByAdamState(whole, rows, rows), optax.EmptyState()))
    jit = functools.partial(jax.jit, in_shardings=(*state, rows), out_shardings=(*state, whole), donate_argnums=(0, 1))
    return _optax_loop(attach, check, jit, lambda tree: jax.device_put(tree, state))


PROGRAMS = [nnx_transformer, linen_train_state, equinox_mlp, bare_optax, unjitted_optax]

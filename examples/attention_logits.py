"""Trains a character transformer in Flax NNX, and watches its attention logits grow at a high learning rate.

python examples/attention_logits.py --data reviews.tsv --rate 0.1
python examples/attention_logits.py --data reviews.tsv --rate 0.1 --qk_norm

The effect, and its cure by normalising queries and keys, are from Wortsman et al. (2023), "Small-scale proxies for
large-scale Transformer training instabilities".
"""

from collections.abc import Callable, Iterator
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl import app, flags
from flax import nnx

import measurements
import oscilloscope as osc
import reporters
from oscilloscope.adapters.jax import watch
from sentiment_data import read_tsv

HEADS = 4
Tap = Callable[[str, jax.Array], jax.Array]


class Attention(nnx.Module):
    def __init__(self, width: int, qk_norm: bool, tap: Tap, rngs: nnx.Rngs) -> None:
        self.qkv = nnx.Linear(width, 3 * width, use_bias=False, rngs=rngs)
        self.out = nnx.Linear(width, width, use_bias=False, rngs=rngs)
        self.query_norm = nnx.LayerNorm(width // HEADS, use_bias=False, rngs=rngs) if qk_norm else None
        self.key_norm = nnx.LayerNorm(width // HEADS, use_bias=False, rngs=rngs) if qk_norm else None
        self.tap = tap

    def __call__(self, x: jax.Array) -> jax.Array:
        query, key, value = jnp.split(self.qkv(x).reshape(*x.shape[:2], 3 * HEADS, -1), 3, axis=2)
        if self.query_norm is not None and self.key_norm is not None:
            query, key = self.query_norm(query), self.key_norm(key)
        # The logits are no module's output, so they need a tap.
        logits = self.tap("attention_logits", jnp.einsum("bqhd,bkhd->bhqk", query, key) / query.shape[-1] ** 0.5)
        weights = jax.nn.softmax(jnp.where(np.tri(x.shape[1], dtype=bool), logits, -jnp.inf))
        return self.out(jnp.einsum("bhqk,bkhd->bqhd", weights, value).reshape(x.shape))


class Block(nnx.Module):
    def __init__(self, width: int, qk_norm: bool, tap: Tap, rngs: nnx.Rngs) -> None:
        self.attention_norm = nnx.LayerNorm(width, use_bias=False, rngs=rngs)
        self.attention = Attention(width, qk_norm, tap, rngs)
        self.mlp_norm = nnx.LayerNorm(width, use_bias=False, rngs=rngs)
        self.up = nnx.Linear(width, 4 * width, use_bias=False, rngs=rngs)
        self.down = nnx.Linear(4 * width, width, use_bias=False, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = x + self.attention(self.attention_norm(x))
        return x + self.down(nnx.gelu(self.up(self.mlp_norm(x))))


class Transformer(nnx.Module):
    """Predicts the next byte of UTF-8 text. The blocks' weights are stacked, and a scan runs over them."""

    def __init__(self, layers: int, width: int, length: int, qk_norm: bool, seed: int, tap: Tap = osc.tap) -> None:
        rngs = nnx.Rngs(seed)
        self.embed = nnx.Embed(256, width, rngs=rngs)
        self.position = nnx.Embed(length, width, rngs=rngs)
        keys = jax.random.split(rngs.params(), layers)
        self.blocks = nnx.vmap(lambda key: Block(width, qk_norm, tap, nnx.Rngs(key)))(keys)
        self.norm = nnx.LayerNorm(width, use_bias=False, rngs=rngs)
        self.head = nnx.Linear(width, 256, use_bias=False, rngs=rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = self.embed(tokens) + self.position(jnp.arange(tokens.shape[1]))
        x = nnx.scan(lambda x, block: block(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(x, self.blocks)
        return self.head(self.norm(x))


def make_optimizer(model: Transformer, rate: float, steps: int) -> nnx.Optimizer:
    schedule = optax.warmup_cosine_decay_schedule(0.0, rate, steps // 20, steps, 1e-5)
    adam = optax.adamw(schedule, b2=0.95, weight_decay=1e-4 / rate)  # The decay does not grow with the rate.
    return nnx.Optimizer(model, optax.chain(optax.clip_by_global_norm(1.0), adam), wrt=nnx.Param)


@nnx.jit
def train_step(model: Transformer, optimizer: nnx.Optimizer, batch: jax.Array) -> jax.Array:
    def loss_fun(model: Transformer) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(model(batch[:, :-1]), batch[:, 1:]).mean()

    loss, grads = nnx.value_and_grad(loss_fun)(model)
    if hasattr(optimizer, "model"):  # Flax before 0.11.
        optimizer.update(grads)
    else:
        optimizer.update(model, grads)
    return loss


def batches(path: str | Path, steps: int, size: int, length: int, seed: int) -> Iterator[np.ndarray]:
    """Yields random stretches of the file's text. Its labels are not used."""
    text = np.frombuffer("\n".join(text for _, text in read_tsv(path)).encode(), np.uint8).astype(np.int32)
    if len(text) <= length:
        raise ValueError(f"{path} has {len(text)} bytes of text, and more than --length={length} are needed.")
    starts = np.random.default_rng(seed).integers(len(text) - length, size=(steps, size, 1))
    return (text[start + np.arange(length + 1)] for start in starts)


def main(_: list[str]) -> None:
    options = flags.FLAGS
    try:
        data = batches(options.data, options.steps, options.batch_size, options.length, options.seed)
    except (OSError, ValueError) as error:
        raise app.UsageError(str(error)) from None
    model = Transformer(options.layers, options.width, options.length, options.qk_norm, options.seed)
    optimizer = make_optimizer(model, options.rate, options.steps)

    with reporters.start_run(experiment_name="attention-logits", mlflow=options.mlflow) as run:
        scope, trigger = osc.MetricCallback(reporter=run), osc.every(10) | osc.at(1, options.steps)
        logits = {"key": "activations", "per_layer": True, "paths": "attention_logits", "causal": True}
        scope.add_measurement("loss", osc.every(1), measurements.value("loss"))
        scope.add_measurement("max", trigger, measurements.max_attention_logit(**logits))
        scope.add_measurement("entropy", trigger, measurements.attention_entropy(**logits))
        for key in ("activations", "activation_grads"):
            scope.add_measurement(
                key, trigger, measurements.norm(key, kind="rms", per_layer=True, paths="blocks/[0-9]*")
            )
        step = watch(train_step, scope)
        for batch in data:
            step(model, optimizer, batch)
        scope.finish()

    recorded = reporters.read_run(run.directory)
    largest = np.max([recorded.series(f"max/attention_logits/{layer}")[1] for layer in range(options.layers)], 0)
    print(f"largest attention logit: {largest[0]:.3g} at first, {largest.max():.3g} at most, {largest[-1]:.3g} at last")
    print(f"mean loss of the last tenth: {recorded.series('loss')[1][-max(1, options.steps // 10) :].mean():.3f}")
    print(f"run: {run.directory}")


if __name__ == "__main__":
    flags.DEFINE_string("data", None, "A TSV file with the columns label and text.", required=True)
    flags.DEFINE_float("rate", 0.1, "The peak learning rate.", lower_bound=1e-4)
    flags.DEFINE_bool("qk_norm", False, "Whether to normalise queries and keys.")
    flags.DEFINE_integer("steps", 400, "Updates.", lower_bound=1)
    flags.DEFINE_integer("layers", 4, "Transformer blocks.", lower_bound=1)
    flags.DEFINE_integer("width", 64, "The size of the residual stream.", lower_bound=HEADS)
    flags.register_validator("width", lambda width: width % HEADS == 0, f"must be a multiple of {HEADS}")
    flags.DEFINE_integer("length", 32, "Bytes in a sequence.", lower_bound=1)
    flags.DEFINE_integer("batch_size", 16, "Sequences in a batch.", lower_bound=1)
    flags.DEFINE_integer("seed", 0, "For the weights and the batches.", lower_bound=0)
    flags.DEFINE_bool("mlflow", True, "Whether to keep a replica of the run in MLflow.")
    app.run(main)

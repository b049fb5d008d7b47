"""The losses and gradient norms of the programs, computed without this library, and but for LoRA without Keras.

Each function takes a program's untrained model, and returns for each step a dict of its losses and "grad_norm".
"""

import jax
import jax.numpy as jnp
import keras
import numpy as np
import optax
import tensorflow as tf

from tests.real_world.keras.programs import BATCH, IMAGES, LABELS, LATENT, RATE, SEED, STEPS, TOKENS

ROWS = [slice(step * BATCH, (step + 1) * BATCH) for step in range(STEPS)]


def mlp(weights, x, keep=1.0):
    return (jnp.tanh(x @ weights[0] + weights[1]) * keep) @ weights[2] + weights[3]


def cross_entropy(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def norm(tree):
    return np.sqrt(sum(np.sum(np.square(leaf)) for leaf in jax.tree.leaves(tree)))


class Adam:
    """Keras's form, in which epsilon is added before the correction of the bias."""

    def __init__(self, weights, rate, loss_of):
        self.weights, self._rate, self._count = weights, rate, 0
        self._first, self._second = [0 * w for w in weights], [0 * w for w in weights]
        self._grad = jax.jit(jax.grad(loss_of, has_aux=True))

    def step(self, *args):
        """Returns the losses, and the gradient."""
        grads, losses = jax.device_get(self._grad(self.weights, *args))
        self._count += 1
        rate = self._rate * (1 - 0.999**self._count) ** 0.5 / (1 - 0.9**self._count)
        self._first = [0.9 * m + 0.1 * g for m, g in zip(self._first, grads, strict=True)]
        self._second = [0.999 * v + 0.001 * g**2 for v, g in zip(self._second, grads, strict=True)]
        steps = [rate * m / (np.sqrt(v) + 1e-7) for m, v in zip(self._first, self._second, strict=True)]
        self.weights = [w - step for w, step in zip(self.weights, steps, strict=True)]
        return losses, grads

    def train(self, batches):
        return [{**losses, "grad_norm": norm(grads)} for losses, grads in (self.step(*batch) for batch in batches)]


def normal(seeds):
    return np.asarray(keras.random.normal((BATCH, LATENT), seed=seeds))


def vae(model):
    def loss_of(weights, x, noise):
        mean, log_var = jnp.split(mlp(weights[:4], x), 2, 1)
        logits = mlp(weights[4:], mean + jnp.exp(log_var / 2) * noise)
        reconstruction = optax.sigmoid_binary_cross_entropy(logits, x).mean()
        kl = ((mean**2 + jnp.exp(log_var) - log_var - 1) / 2).sum(1).mean()
        return reconstruction + kl, {"loss": reconstruction + kl, "reconstruction_loss": reconstruction, "kl_loss": kl}

    seeds, weights = keras.random.SeedGenerator(SEED), model.encoder.get_weights() + model.decoder.get_weights()
    return Adam(weights, RATE, loss_of).train((IMAGES[rows], normal(seeds)) for rows in ROWS)


def wgan_gp(model):
    def critic_loss(critic, generator, real, noise, alpha):
        fake = jax.nn.sigmoid(mlp(generator, noise))
        slopes = jax.grad(lambda x: mlp(critic, x).sum())(real + alpha * (fake - real))
        loss = (mlp(critic, fake) - mlp(critic, real)).mean() + 10 * ((jnp.linalg.norm(slopes, axis=1) - 1) ** 2).mean()
        return loss, loss

    def generator_loss(generator, critic, noise):
        loss = -mlp(critic, jax.nn.sigmoid(mlp(generator, noise))).mean()
        return loss, loss

    critic = Adam(model.critic.get_weights(), 2 * RATE, critic_loss)
    generator = Adam(model.generator.get_weights(), RATE, generator_loss)
    seeds, steps = keras.random.SeedGenerator(SEED), []
    for rows in ROWS:
        for _ in range(3):
            noise, alpha = normal(seeds), np.asarray(keras.random.uniform((BATCH, 1), seed=seeds))
            d_loss, d_grads = critic.step(generator.weights, IMAGES[rows], noise, alpha)
        g_loss, g_grads = generator.step(critic.weights, normal(seeds))
        steps.append({"d_loss": d_loss, "g_loss": g_loss, "grad_norm": norm([d_grads, g_grads])})
    return steps


def distiller(model):
    def loss_of(student, x, y):
        logits = mlp(student, x)
        soft, target = jax.nn.log_softmax(logits / 3), jax.nn.softmax(mlp(model.teacher.get_weights(), x) / 3)
        loss = 0.1 * cross_entropy(logits, y) + 0.9 * 9 * (target * (jnp.log(target) - soft)).sum(1).mean()
        return loss, {"loss": loss, "sparse_categorical_accuracy": (logits.argmax(1) == y).mean()}

    return Adam(model.student.get_weights(), RATE, loss_of).train((IMAGES[rows], LABELS[rows]) for rows in ROWS)


def tape_loop(model):
    def loss_of(weights, x, y, keep):
        loss = cross_entropy(mlp(weights, x, keep), y) + 0.01 * (weights[0] ** 2).sum()
        return loss, {"loss": loss}

    seeds = keras.random.SeedGenerator(SEED)
    masks = [np.asarray(keras.random.dropout(np.ones((BATCH, 5), "float32"), 0.25, seed=seeds)) for _ in ROWS]
    batches = [(IMAGES[rows], LABELS[rows], mask) for rows, mask in zip(ROWS, masks, strict=True)]
    return Adam(model.get_weights(), RATE, loss_of).train(batches)


def lora(model):
    """Trains the model by an eager tape, and puts its weights back."""
    weights, optimizer, steps = model.trainable_weights, keras.optimizers.AdamW(RATE), []
    initial = model.get_weights()
    for rows in ROWS:
        tokens, targets = TOKENS[rows, :-1], TOKENS[rows, 1:]
        with tf.GradientTape() as tape:
            logits = model({"token_ids": tokens, "padding_mask": tokens > 0})
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(targets, logits)
            loss = tf.reduce_mean(losses * (targets > 0))
        grads = tape.gradient(loss, weights)
        optimizer.apply(grads, weights)
        steps.append({"loss": float(loss), "grad_norm": norm([grad.numpy() for grad in grads])})
    model.set_weights(initial)
    return steps

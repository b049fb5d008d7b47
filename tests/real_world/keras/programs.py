"""Programs written as the Keras and TensorFlow guides teach, with no thought of this library.

Each trains for `STEPS` steps and returns its model. One that calls `fit` takes the callbacks, and the tape loop takes
a function that wraps its step. `before` is called with the model just before training.
"""

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

STEPS, BATCH, LATENT, SEED, RATE = 4, 8, 2, 1337, 0.01
_rng = np.random.default_rng(0)
IMAGES = _rng.uniform(size=(STEPS * BATCH, 6)).astype("float32")
LABELS = _rng.integers(3, size=STEPS * BATCH)
TOKENS = _rng.integers(1, 20, size=(STEPS * BATCH, 7)) * (np.arange(7) < _rng.integers(3, 8, size=(STEPS * BATCH, 1)))


def mlp(name, inputs, outputs, activation=None):
    hidden, out = layers.Dense(5, "tanh", name="hidden"), layers.Dense(outputs, activation, name="out")
    return keras.Sequential([keras.Input((inputs,)), hidden, out], name=name)


def fit(model, callbacks, before, *data, **options):
    before(model)
    model.fit(*data, batch_size=BATCH, shuffle=False, verbose=0, callbacks=list(callbacks), **options)
    return model


class VAE(keras.Model):
    def __init__(self, encoder, decoder):
        super().__init__()
        self.encoder, self.decoder = encoder, decoder
        self.seed_generator = keras.random.SeedGenerator(SEED)
        self.total_loss_tracker = keras.metrics.Mean(name="total_loss")
        self.reconstruction_loss_tracker = keras.metrics.Mean(name="reconstruction_loss")
        self.kl_loss_tracker = keras.metrics.Mean(name="kl_loss")

    @property
    def metrics(self):
        return [self.total_loss_tracker, self.reconstruction_loss_tracker, self.kl_loss_tracker]

    def train_step(self, data):
        with tf.GradientTape() as tape:
            mean, log_var = ops.split(self.encoder(data), 2, axis=1)
            z = mean + ops.exp(log_var / 2) * keras.random.normal(ops.shape(mean), seed=self.seed_generator)
            reconstruction_loss = ops.mean(keras.losses.binary_crossentropy(data, self.decoder(z)))
            kl_loss = ops.mean(ops.sum(-0.5 * (1 + log_var - ops.square(mean) - ops.exp(log_var)), axis=1))
            total_loss = reconstruction_loss + kl_loss
        grads = tape.gradient(total_loss, self.trainable_weights)
        self.optimizer.apply_gradients(zip(grads, self.trainable_weights, strict=True))
        self.total_loss_tracker.update_state(total_loss)
        self.reconstruction_loss_tracker.update_state(reconstruction_loss)
        self.kl_loss_tracker.update_state(kl_loss)
        return {
            "loss": self.total_loss_tracker.result(),
            "reconstruction_loss": self.reconstruction_loss_tracker.result(),
            "kl_loss": self.kl_loss_tracker.result(),
        }


def vae(callbacks=(), before=id):
    keras.utils.set_random_seed(0)
    model = VAE(mlp("encoder", 6, 2 * LATENT), mlp("decoder", LATENT, 6, "sigmoid"))
    model.compile(optimizer=keras.optimizers.Adam(RATE))
    return fit(model, callbacks, before, IMAGES)


class WGAN(keras.Model):
    def __init__(self, critic, generator, critic_steps=3, penalty_weight=10.0):
        super().__init__()
        self.critic, self.generator = critic, generator
        self.critic_steps, self.penalty_weight = critic_steps, penalty_weight
        self.seed_generator = keras.random.SeedGenerator(SEED)

    def compile(self, d_optimizer, g_optimizer):
        super().compile()
        self.d_optimizer, self.g_optimizer = d_optimizer, g_optimizer

    def noise(self, count):
        return keras.random.normal((count, LATENT), seed=self.seed_generator)

    def gradient_penalty(self, real, fake):
        alpha = keras.random.uniform((tf.shape(real)[0], 1), seed=self.seed_generator)
        between = real + alpha * (fake - real)
        with tf.GradientTape() as tape:
            tape.watch(between)
            scores = self.critic(between, training=True)
        [slopes] = tape.gradient(scores, [between])
        return tf.reduce_mean((tf.sqrt(tf.reduce_sum(tf.square(slopes), axis=1)) - 1) ** 2)

    def train_step(self, real):
        count = tf.shape(real)[0]
        for _ in range(self.critic_steps):
            with tf.GradientTape() as tape:
                fake = self.generator(self.noise(count), training=True)
                cost = tf.reduce_mean(self.critic(fake, training=True) - self.critic(real, training=True))
                d_loss = cost + self.penalty_weight * self.gradient_penalty(real, fake)
            weights = self.critic.trainable_variables
            self.d_optimizer.apply_gradients(zip(tape.gradient(d_loss, weights), weights, strict=True))
        with tf.GradientTape() as tape:
            g_loss = -tf.reduce_mean(self.critic(self.generator(self.noise(count), training=True), training=True))
        weights = self.generator.trainable_variables
        self.g_optimizer.apply_gradients(zip(tape.gradient(g_loss, weights), weights, strict=True))
        return {"d_loss": d_loss, "g_loss": g_loss}


def wgan_gp(callbacks=(), before=id):
    keras.utils.set_random_seed(0)
    model = WGAN(mlp("critic", 6, 1), mlp("generator", LATENT, 6, "sigmoid"))
    model.compile(keras.optimizers.Adam(2 * RATE, name="critic"), keras.optimizers.Adam(RATE, name="generator"))
    return fit(model, callbacks, before, IMAGES)


class Distiller(keras.Model):
    def __init__(self, student, teacher):
        super().__init__()
        self.teacher, self.student = teacher, student

    def compile(self, optimizer, metrics, student_loss_fn, distillation_loss_fn, alpha=0.1, temperature=3):
        super().compile(optimizer=optimizer, metrics=metrics)
        self.student_loss_fn, self.distillation_loss_fn = student_loss_fn, distillation_loss_fn
        self.alpha, self.temperature = alpha, temperature

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        soft = [ops.softmax(logits / self.temperature) for logits in (self.teacher(x, training=False), y_pred)]
        distillation_loss = self.distillation_loss_fn(*soft) * self.temperature**2
        return self.alpha * self.student_loss_fn(y, y_pred) + (1 - self.alpha) * distillation_loss

    def call(self, x):
        return self.student(x)


def distiller(callbacks=(), before=id):
    keras.utils.set_random_seed(0)
    model = Distiller(mlp("student", 6, 3), mlp("teacher", 6, 3))
    model.teacher.trainable = False
    model.compile(
        optimizer=keras.optimizers.Adam(RATE),
        metrics=[keras.metrics.SparseCategoricalAccuracy()],
        student_loss_fn=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        distillation_loss_fn=keras.losses.KLDivergence(),
    )
    return fit(model, callbacks, before, IMAGES, LABELS)


def tape_loop(attach=lambda step: step, before=id):
    keras.utils.set_random_seed(0)
    hidden = layers.Dense(5, "tanh", kernel_regularizer=keras.regularizers.L2(0.01), name="hidden")
    dropout, out = layers.Dropout(0.25, seed=SEED), layers.Dense(3, name="out")
    model = keras.Sequential([keras.Input((6,)), hidden, dropout, out], name="classifier")
    optimizer = keras.optimizers.Adam(RATE)
    loss_fn = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    accuracy = keras.metrics.SparseCategoricalAccuracy()

    @tf.function
    def train_step(x, y):
        with tf.GradientTape() as tape:
            logits = model(x, training=True)
            loss_value = loss_fn(y, logits) + sum(model.losses)
        optimizer.apply(tape.gradient(loss_value, model.trainable_weights), model.trainable_weights)
        accuracy.update_state(y, logits)
        return loss_value

    train_step = attach(train_step)
    before(model)
    for x, y in tf.data.Dataset.from_tensor_slices((IMAGES, LABELS)).batch(BATCH):
        train_step(x, y)
    return model


def lora(callbacks=(), before=id):
    import keras_hub

    keras.utils.set_random_seed(0)
    sizes = {"vocabulary_size": 20, "num_layers": 1, "num_heads": 2, "hidden_dim": 8, "intermediate_dim": 16}
    backbone = keras_hub.models.GPT2Backbone(**sizes, max_sequence_length=6, dropout=0.0)
    backbone.enable_lora(rank=2)
    model = keras_hub.models.GPT2CausalLM(backbone, preprocessor=None)
    model.compile(
        optimizer=keras.optimizers.AdamW(RATE),
        loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        weighted_metrics=["accuracy"],
    )
    inputs, targets = {"token_ids": TOKENS[:, :-1], "padding_mask": TOKENS[:, :-1] > 0}, TOKENS[:, 1:]
    return fit(model, callbacks, before, inputs, targets, sample_weight=(targets > 0).astype("float32"))

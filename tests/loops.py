"""One training run under `record` and under each adapter: descent on w²/2 from w = 1, so the gradient is w."""

import re
from pathlib import Path

import numpy as np
import pytest

DECAY = 0.99
_RATE = 1 - DECAY


def weight(step):
    """After the update of that step."""
    return DECAY**step


def loss(step):
    return weight(step - 1) ** 2 / 2


def _update(w, with_loss):
    new = w - _RATE * w
    return new, {"params": {"w": new}, "grads": {"w": w}} | ({"loss": w[0] ** 2 / 2} if with_loss else {})


def _record(scope, steps, with_loss):
    w = np.ones(1)
    for step in range(1, steps + 1):
        w, state = _update(w, with_loss)
        scope.record(step, state)


def _numpy_instrument(scope, steps, with_loss):
    """The adapter that the docs give as an example."""
    page, documented = (Path(__file__).parents[1] / "docs" / "adapters.md").read_text(), {}
    exec(re.search(r"^```python\n(.*?)^```", page, re.S | re.M)[1], documented)
    params = {"w": np.ones(1)}

    def train_step():
        params["w"][:], state = _update(params["w"].copy(), with_loss)
        return state

    step = documented["instrument"](train_step, params, scope)
    for _ in range(steps):
        step()


def _jax_instrument(scope, steps, with_loss, **options):
    import jax.numpy as jnp

    from oscilloscope.adapters.jax import instrument

    step, w = instrument(lambda w: _update(w, with_loss), scope, **options), jnp.ones(1)
    for _ in range(steps):
        w = step(w)


def _jax_donating(scope, steps, with_loss):
    _jax_instrument(scope, steps, with_loss, donate=True)


def _jax_scan(scope, steps, with_loss):
    import jax.numpy as jnp

    from oscilloscope.adapters.jax import scan

    scan(lambda w, _: _update(w, with_loss), scope, jnp.ones(1), jnp.zeros(steps))


def _jax_watch(scope, steps, with_loss):
    import jax
    import jax.numpy as jnp
    import optax

    from oscilloscope.adapters.jax import watch

    optimizer = optax.sgd(_RATE)

    def train_step(params, opt_state):
        value, grads = jax.value_and_grad(lambda params: params["w"][0] ** 2 / 2)(params)
        updates, opt_state = optimizer.update(grads, opt_state)
        return optax.apply_updates(params, updates), opt_state, value if with_loss else None

    step, params = watch(jax.jit(train_step, donate_argnums=0), scope), {"w": jnp.ones(1)}
    opt_state = optimizer.init(params)
    for _ in range(steps):
        params, opt_state, _ = step(params, opt_state)


def _tensorflow_step(with_loss):
    import tensorflow as tf

    variable = tf.Variable([1.0])

    def step():
        new, state = _update(tf.identity(variable), with_loss)
        variable.assign(new)
        return state | {"params": {"w": variable}}

    return step


def _tensorflow_instrument(scope, steps, with_loss):
    from oscilloscope.adapters.tensorflow import instrument

    step = instrument(_tensorflow_step(with_loss), scope)
    for _ in range(steps):
        step()
    return step


def _tensorflow_watch(scope, steps, with_loss):
    import keras
    import tensorflow as tf

    from oscilloscope.adapters.tensorflow import watch

    w, optimizer = keras.Variable([1.0], name="w"), keras.optimizers.SGD(_RATE)

    @tf.function
    def train_step():
        with tf.GradientTape() as tape:
            value = w[0] ** 2 / 2
        optimizer.apply(tape.gradient(value, [w]), [w])
        return value if with_loss else None

    step = watch(train_step, scope)
    for _ in range(steps):
        step()
    return step


def _tensorflow_probe(scope, steps, with_loss):
    import tensorflow as tf

    from oscilloscope.adapters.tensorflow import Probe

    step, probe = _tensorflow_step(with_loss), Probe(scope)

    @tf.function
    def train():
        for index in tf.range(1, steps + 1):
            probe(index, step())

    with probe:
        train()
    return probe


def _keras(scope, steps, with_loss):
    """It calls `finish` itself."""
    import keras

    from oscilloscope.adapters.keras import KerasCallback

    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False, kernel_initializer="ones")])
    model.compile(keras.optimizers.SGD(_RATE), lambda y, predicted: (predicted - y) ** 2 / 2)
    x = np.ones((steps, 1), "float32")
    model.fit(x, 0 * x, batch_size=1, verbose=0, callbacks=[KerasCallback(scope)])


class Loop:
    def __init__(self, run):
        self.name, self._run = run.__name__.lstrip("_"), run

    def __call__(self, scope, steps, with_loss=True):
        """Returns what must stay alive for the scope to know the last state."""
        return self._run(scope, steps, with_loss)


def _params(runs, marks=()):
    return [pytest.param(loop, id=loop.name, marks=marks) for loop in map(Loop, runs)]


ADAPTERS = _params([_numpy_instrument]) + _params(
    [
        *(_jax_instrument, _jax_donating, _jax_scan, _jax_watch),
        *(_tensorflow_instrument, _tensorflow_watch, _tensorflow_probe, _keras),
    ],
    [pytest.mark.slow, pytest.mark.oldest],
)
LOOPS = _params([_record]) + ADAPTERS

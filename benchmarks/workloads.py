"""The models that the benchmarks train: Adam on random data at batch 100."""

import itertools
from typing import Any

import numpy as np

BATCH = 100
# Layer widths. The deep model has 104 weight tensors.
MODELS = {"MLP": [784, 128, 10], "deep": [784, *[64] * 51, 10]}


def weights(model: str) -> dict[str, np.ndarray]:
    rng, params = np.random.default_rng(0), {}
    for layer, (fan_in, fan_out) in enumerate(itertools.pairwise(MODELS[model])):
        params[f"w{layer}"] = (rng.normal(size=(fan_in, fan_out)) / fan_in**0.5).astype(np.float32)
        params[f"b{layer}"] = np.zeros(fan_out, np.float32)
    return params


def batches(count: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(1)
    return rng.standard_normal((count, BATCH, 784), np.float32), rng.integers(10, size=(count, BATCH), dtype=np.int32)


def logits(params: Any, x: Any, activation: Any) -> Any:
    last = len(params) // 2 - 1
    for layer in range(last):
        x = activation(x @ params[f"w{layer}"] + params[f"b{layer}"])
    return x @ params[f"w{last}"] + params[f"b{last}"]


class JaxWorkload:
    """`loop` always starts from the same weights, so that every trial does the same work."""

    def __init__(self, model: str) -> None:
        import jax
        import optax

        self._optimizer = optax.adam(1e-3)
        params = jax.device_put(weights(model))
        self.start = (params, self._optimizer.init(params))
        self.batches = jax.device_put(list(zip(*batches(16), strict=True)))
        self.steps = 100 if model == "MLP" else 20

    @staticmethod
    def loss_fun(params: Any, batch: Any) -> Any:
        import jax
        import optax

        return optax.softmax_cross_entropy_with_integer_labels(logits(params, batch[0], jax.nn.tanh), batch[1]).mean()

    def train_step(self, carry: Any, batch: Any) -> tuple[Any, dict[str, Any]]:
        import jax
        import optax

        loss, grads = jax.value_and_grad(self.loss_fun)(carry[0], batch)
        updates, opt_state = self._optimizer.update(grads, carry[1])
        params = optax.apply_updates(carry[0], updates)
        state = {"loss": loss, "params": params, "grads": grads, "updates": updates}
        return (params, opt_state), state | {"m": opt_state[0].mu, "v": opt_state[0].nu}

    def loop(self, step: Any, steps: int | None = None) -> None:
        """Calls `step(carry, batch) -> carry`, and waits for the last."""
        import jax

        carry = self.start
        for batch in itertools.islice(itertools.cycle(self.batches), steps or self.steps):
            carry = step(carry, batch)
        jax.block_until_ready(carry)

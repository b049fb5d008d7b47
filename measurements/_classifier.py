"""Ready functions of state for a sequence classifier, whose batches hold "inputs", "labels" and lengths as "index"."""

from collections.abc import Mapping

import numpy as np

import oscilloscope as osc
from measurements._define import compiled
from measurements._evaluation import average, batches_of, rows
from measurements._formulas import l2
from measurements._layers import Layers
from oscilloscope import arrays
from oscilloscope.arrays import Array, Tree

_l2 = Layers(False, None).jit(l2)


def _params(state: osc.State) -> Tree:
    if "opt_state" in state and ("param_extractor" in state or "params" not in state):
        return state["param_extractor"](state["opt_state"])
    return state["params"]


def _size(batch: Tree) -> int:
    return len(batch["labels"]) if isinstance(batch, Mapping) and "labels" in batch else rows(batch)


def _shuffled(batch: Tree, generator: "np.random.Generator") -> dict[str, Array]:
    if not isinstance(batch, Mapping) or not {"inputs", "index"} <= batch.keys():
        raise ValueError('Shuffling needs each batch to be a mapping with "inputs", and their lengths as "index".')
    inputs, lengths = arrays.to_numpy(batch["inputs"]).copy(), arrays.to_numpy(batch["index"])
    if inputs.ndim < 2 or lengths.shape != inputs.shape[:1] or ((lengths < 0) | (lengths > inputs.shape[1])).any():
        raise ValueError(f'"index" must give a length for each sequence in "inputs" {inputs.shape}, not {lengths}.')
    for sequence, length in zip(inputs, lengths, strict=True):
        sequence[:length] = sequence[generator.permutation(length)]
    original = batch["inputs"]
    return {**batch, "inputs": arrays.ops_for(original).asarray(inputs, getattr(original, "dtype", None))}


def measure_test_acc(state: osc.State) -> Tree:
    """Measures accuracy on the test set.

    Formula: the mean of `acc_fun(params, batch)` over the batches, weighted by their sizes.
    Reads: "acc_fun", "test_set", and the weights: "param_extractor" applied to "opt_state", or else "params".
    Cost: one pass over the test set.
    """
    params = _params(state)
    return average(state["acc_fun"], params, batches_of(state["test_set"], params), _size)


def measure_shuffled_acc(state: osc.State) -> Tree:
    """Measures accuracy on the test set with word order destroyed. Every call uses the same permutations.

    Formula: as `measure_test_acc`, after permuting each sequence's tokens within its length. Padding stays put.
    Reads: what `measure_test_acc` reads, and "shuffle_seed" (0 if absent), which seeds a private generator.
    Cost: one pass over the test set, whose tokens are shuffled on the host.
    """
    params = _params(state)
    generator = np.random.default_rng(state.get("shuffle_seed", 0))
    batches = (_shuffled(batch, generator) for batch in batches_of(state["test_set"], params))
    return average(state["acc_fun"], params, batches, _size)


def measure_batch_acc(state: osc.State) -> Tree:
    """Measures accuracy on the training batch.

    Formula: the mean of `acc_fun(params, batch)`.
    Reads: "acc_fun", "batch", and the weights, as `measure_test_acc` does.
    Cost: one forward pass.
    """
    return average(state["acc_fun"], _params(state), [state["batch"]], lambda _: 1)


@compiled
def measure_batch_loss(state: osc.State) -> Array:
    """Measures the loss on the training batch.

    Formula: the loss that the step computed, or `loss_fun(params, batch)` if the state has none.
    Reads: "batch_train_loss", or else "loss", or else "loss_fun", "batch" and the weights.
    Cost: none, or one forward pass if the loss has to be computed.
    """
    if "batch_train_loss" in state:
        return state["batch_train_loss"]
    if "loss" in state or "loss_fun" not in state:
        return state["loss"]
    with arrays.transfers_allowed():
        return state["loss_fun"](_params(state), state["batch"])


@compiled
def measure_l2_norm(state: osc.State) -> Array:
    """Measures the norm of the weights, not its square.

    Formula: √Σθ².
    Reads: the weights, as `measure_test_acc` does.
    Cost: one pass over the weights.
    """
    layers = Layers(False, None)  # A shared one would remember what it saw of another run's devices.
    return _l2(layers.without_masked(layers.select(_params(state), "params")))

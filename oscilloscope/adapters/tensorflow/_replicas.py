"""Runs a step on the replicas of a `tf.distribute` strategy, and combines their states into one."""

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import tensorflow as tf

from oscilloscope._scope.state import Lazy
from oscilloscope._util.checks import did_you_mean
from oscilloscope.adapters._accumulate import AVERAGED, weighted_sum
from oscilloscope.adapters._loop import as_state
from oscilloscope.adapters._weighting import PartSize, Size, as_weight, batch_of, share_of, size_of, weights_of
from oscilloscope.arrays import Array, Tree
from oscilloscope.arrays._arithmetic import scaled
from oscilloscope.arrays._skeleton import Skeleton
from oscilloscope.arrays._trees import split
from oscilloscope.arrays.backends._tensorflow_graphs import GraphFunction, is_computed

_REDUCTIONS = ("mean", "sum", "concat", "first", "local")


class Replica(NamedTuple):
    """What one replica's step returned: a vector of its batch's `PartSize.lengths`, and its state."""

    lengths: Array
    state: dict[str, Tree]


@tf.autograph.experimental.do_not_convert
def _flatten(state: Tree, args: list[Tree], size: Size, given: list[Tree], skeletons: list[Skeleton]) -> list[Array]:
    """Returns a replica's lengths, then the tensors of its state. `args` are its own share of those `given`."""
    tensors, skeleton = split(as_state(state), is_computed)
    skeletons.append(skeleton)
    batch = batch_of(state, args)
    if size is not None:
        lengths = [tf.reshape(size(batch), [])]
    else:
        # Beside arguments that are dealt out, one that every replica gets whole does not count examples.
        whole = tf.nest.flatten(given)
        shared = set(map(id, whole)) if any(isinstance(x, tf.distribute.DistributedValues) for x in whole) else ()
        lengths = [tf.shape(x)[0] for x in size_of(batch).arrays if id(x) not in shared] or [1]
    return [tf.stack([tf.cast(n, tf.float64) for n in lengths]), *tensors]


@tf.autograph.experimental.do_not_convert
def _unflatten(strategy: tf.distribute.Strategy, outputs: list[Array], skeletons: list[Skeleton]) -> list[Replica]:
    return [Replica(flat[0], skeletons[0].fill(flat[1:])) for flat in strategy.experimental_local_results(outputs)]


def as_reductions(reduce: str | Mapping[str, str]) -> Mapping[str, str]:
    reductions = reduce if isinstance(reduce, Mapping) else dict.fromkeys(AVERAGED, reduce)
    for how in reductions.values():
        if how not in _REDUCTIONS:
            raise ValueError(f"There is no reduction {how!r}. {did_you_mean(how, _REDUCTIONS)}")
    return reductions


class Replicas:
    """The replicas of a strategy. With `named`, the step must return every key of `reductions`."""

    def __init__(
        self, strategy: tf.distribute.Strategy, reductions: Mapping[str, str], size: Size, named: bool
    ) -> None:
        if not isinstance(strategy, tf.distribute.Strategy):
            raise TypeError(f"strategy must be a tf.distribute.Strategy, not {strategy!r}.")
        if "ParameterServer" in type(strategy).__name__:
            raise ValueError(
                "With parameter servers the coordinator schedules the steps. Pass what it returns to the scope: "
                "scope.record(step, coordinator.schedule(train_step, args))."
            )
        self._strategy = strategy
        self._size = size
        self._named = list(reductions) if named else []
        self._reductions = {"batch": "concat", **reductions}
        self.local_keys = [key for key, how in reductions.items() if how == "local"]
        self._reducers: dict[str, GraphFunction] = {}

    def distribute(self, train_step: Callable[..., Tree]) -> Callable[..., Tree]:
        """Returns a function that runs the step on all replicas, and gives a `Replica` for each local one."""
        strategy, size = self._strategy, self._size

        def run(*args: Tree, **kwargs: Tree) -> Tree:
            skeletons: list[Skeleton] = []
            given = [*args, *kwargs.values()]

            def replica(*args: Tree, **kwargs: Tree) -> Tree:
                return _flatten(train_step(*args, **kwargs), [*args, *kwargs.values()], size, given, skeletons)

            return _unflatten(strategy, strategy.run(replica, args, kwargs), skeletons)

        return run

    def combined(self, replicas: list[Replica]) -> dict[str, Tree]:
        """Returns one state, in which an entry is reduced when it is read. Variables stay as they are."""
        first = replicas[0].state
        for key in self._named:
            if key not in first:
                raise ValueError(f"reduce names {key!r}, which the step does not return. {did_you_mean(key, first)}")
        return {
            key: Lazy(functools.partial(self._entry, key, replicas)) if split(entry, is_computed)[0] else entry
            for key, entry in first.items()
        }

    def total_size(self, replicas: list[Replica], local: bool) -> PartSize:
        """Returns the size of the batch over all replicas, or over this worker's."""
        return PartSize(tuple(map(sum, zip(*(size.lengths for size in self._sizes(replicas, local)), strict=True))))

    def _sizes(self, replicas: list[Replica], local: bool) -> list[PartSize]:
        rows = [replica.lengths for replica in replicas]
        if not local and len(rows) < self._strategy.num_replicas_in_sync:
            rows = self._across("concat", [row[None] for row in rows])
        return [PartSize(tuple(map(as_weight, row.numpy()))) for row in rows]

    def _shares(self, replicas: list[Replica], local: bool) -> Array:
        """Returns each local replica's fraction of the weight of all replicas, or of this worker's."""
        weights = weights_of(self._sizes(replicas, True) + self._sizes(replicas, local))
        return share_of(weights[: len(replicas)], weights[len(replicas) :])

    def _entry(self, key: str, replicas: list[Replica]) -> Tree:
        how = self._reductions.get(key, "mean")
        if key not in self._reducers:
            reducer = functools.partial(self._reduce_all, how)
            self._reducers[key] = GraphFunction(reducer, reduce_retracing=True, autograph=False)
        parts = [split(state[key], is_computed) for _, state in replicas]
        shares = tf.unstack(self._shares(replicas, how == "local")) if how in ("mean", "local") else []
        return parts[0][1].fill(self._reducers[key](shares, [part[0] for part in parts]))

    def _reduce_all(self, how: str, shares: list[Array], tensors: list[list[Array]]) -> list[Array]:
        return [self._reduce(how, shares, list(copies)) for copies in zip(*tensors, strict=True)]

    def _reduce(self, how: str, shares: list[Array], copies: list[Array]) -> Array:
        if how == "first" or copies[0].dtype == tf.string or (how == "concat" and copies[0].shape.rank == 0):
            return copies[0]
        if how in ("sum", "concat"):
            return self._across(how, copies)
        if copies[0].dtype.is_integer or copies[0].dtype.is_bool:
            copies = [tf.cast(x, tf.float64) for x in copies]
        if how == "local":
            return weighted_sum(copies, shares)
        return self._across("sum", list(map(scaled, copies, shares)))

    def _across(self, how: str, local: list[Array]) -> Array:
        """Sums or joins a value over all replicas of all workers."""
        values = self._strategy.experimental_distribute_values_from_function(
            lambda context: local[context.replica_id_in_sync_group % len(local)]
        )
        if how == "concat":
            return self._strategy.gather(values, axis=0)
        return self._strategy.reduce("SUM", values, axis=None)

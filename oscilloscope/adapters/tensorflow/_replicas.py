"""Runs a step on the replicas of a `tf.distribute` strategy, and combines their states into one."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from oscilloscope._scope.state import Lazy
from oscilloscope._util.checks import did_you_mean
from oscilloscope.adapters._accumulate import AVERAGED, added, scaled
from oscilloscope.adapters._loop import as_state
from oscilloscope.adapters._weights import Lengths, Size, arrays_with_rows, as_weight, batch_of, weights_of
from oscilloscope.arrays._trees import split
from oscilloscope.arrays.backends._tensorflow_graphs import GraphFunction, is_computed

_REDUCTIONS = ("mean", "sum", "concat", "first", "local")


@tf.autograph.experimental.do_not_convert
def _flat(state: Any, args: list[Any], size: Size, given: list[Any], skeletons: list[Any]) -> list[Any]:
    """A replica's lengths, then the tensors of its state. `args` are its own arguments, out of those `given`."""
    tensors, skeleton = split(as_state(state), is_computed)
    skeletons.append(skeleton)
    batch = batch_of(state, args)
    if size is not None:
        lengths = [tf.reshape(size(batch), [])]
    else:
        # Beside arguments that are dealt out, one that every replica gets whole does not count examples.
        whole = tf.nest.flatten(given)
        shared = set(map(id, whole)) if any(isinstance(x, tf.distribute.DistributedValues) for x in whole) else ()
        lengths = [tf.shape(x)[0] for x in arrays_with_rows(batch) if id(x) not in shared] or [1]
    return [tf.stack([tf.cast(n, tf.float64) for n in lengths]), *tensors]


@tf.autograph.experimental.do_not_convert
def _by_replica(strategy: Any, outputs: list[Any], skeletons: list[Any]) -> list[tuple[Any, Any]]:
    return [(flat[0], skeletons[0].fill(flat[1:])) for flat in strategy.experimental_local_results(outputs)]


def as_reductions(reduce: str | Mapping[str, str]) -> Mapping[str, str]:
    reductions = reduce if isinstance(reduce, Mapping) else dict.fromkeys(AVERAGED, reduce)
    for how in reductions.values():
        if how not in _REDUCTIONS:
            raise ValueError(f"There is no reduction {how!r}. {did_you_mean(how, _REDUCTIONS)}")
    return reductions


class Replicas:
    def __init__(self, strategy: Any, reductions: Mapping[str, str], size: Size, named: bool) -> None:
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

    def distribute(self, train_step: Callable[..., Any]) -> Callable[..., Any]:
        """A function that gives the lengths of the batch and the state of each local replica."""
        strategy, size = self._strategy, self._size

        def run(*args: Any, **kwargs: Any) -> Any:
            skeletons: list[Any] = []
            given = [*args, *kwargs.values()]

            def replica(*args: Any, **kwargs: Any) -> Any:
                return _flat(train_step(*args, **kwargs), [*args, *kwargs.values()], size, given, skeletons)

            return _by_replica(strategy, strategy.run(replica, args, kwargs), skeletons)

        return run

    def combined(self, replicas: list[tuple[Any, Any]]) -> dict[str, Any]:
        """One state, in which an entry is reduced when it is read. Variables are replicated, and stay as they are."""
        first = replicas[0][1]
        for key in self._named:
            if key not in first:
                raise ValueError(f"reduce names {key!r}, which the step does not return. {did_you_mean(key, first)}")
        return {
            key: Lazy(functools.partial(self._entry, key, replicas)) if split(entry, is_computed)[0] else entry
            for key, entry in first.items()
        }

    def total_lengths(self, replicas: list[tuple[Any, Any]], local: bool) -> tuple[Lengths, list[Any]]:
        """The lengths of the batch over all replicas, or this worker's, as an accumulator takes them."""
        parts = _on_host([lengths for lengths, _ in replicas]) if local else self._all_lengths(replicas)
        return tuple(map(sum, zip(*parts, strict=True))), []

    def _all_lengths(self, replicas: list[tuple[Any, Any]]) -> list[Lengths]:
        local = [lengths for lengths, _ in replicas]
        if len(local) == self._strategy.num_replicas_in_sync:
            return _on_host(local)
        return _on_host(self._across("concat", [lengths[None] for lengths in local]))

    def _shares(self, how: str, replicas: list[tuple[Any, Any]]) -> Any:
        """Each local replica's part of the weight of all that count, which is NaN if they have none."""
        local = _on_host([lengths for lengths, _ in replicas])
        weights = np.array(weights_of(local + (local if how == "local" else self._all_lengths(replicas))))
        with np.errstate(invalid="ignore"):
            return weights[: len(local)] / weights[len(local) :].sum()

    def _entry(self, key: str, replicas: list[tuple[Any, Any]]) -> Any:
        how = self._reductions.get(key, "mean")
        if key not in self._reducers:
            reducer = functools.partial(self._reduce_all, how)
            self._reducers[key] = GraphFunction(reducer, reduce_retracing=True, autograph=False)
        parts = [split(state[key], is_computed) for _, state in replicas]
        shares = tf.unstack(self._shares(how, replicas)) if how in ("mean", "local") else []
        return parts[0][1].fill(self._reducers[key](shares, [part[0] for part in parts]))

    def _reduce_all(self, how: str, shares: list[Any], tensors: list[list[Any]]) -> list[Any]:
        return [self._reduce(how, shares, list(copies)) for copies in zip(*tensors, strict=True)]

    def _reduce(self, how: str, shares: list[Any], copies: list[Any]) -> Any:
        if how == "first" or copies[0].dtype == tf.string or (how == "concat" and copies[0].shape.rank == 0):
            return copies[0]
        if how in ("sum", "concat"):
            return self._across(how, copies)
        if copies[0].dtype.is_integer or copies[0].dtype.is_bool:
            copies = [tf.cast(x, tf.float64) for x in copies]
        weighted = [scaled(x, share) for x, share in zip(copies, shares, strict=True)]
        return functools.reduce(added, weighted) if how == "local" else self._across("sum", weighted)

    def _across(self, how: str, local: list[Any]) -> Any:
        """Sums or joins a value over all replicas of all workers."""
        values = self._strategy.experimental_distribute_values_from_function(
            lambda context: local[context.replica_id_in_sync_group % len(local)]
        )
        if how == "concat":
            return self._strategy.gather(values, axis=0)
        return self._strategy.reduce("SUM", values, axis=None)


def _on_host(rows: Any) -> list[Lengths]:
    return [tuple(map(as_weight, row.numpy())) for row in rows]

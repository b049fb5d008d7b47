"""Runs a step on the replicas of a `tf.distribute` strategy, and combines their states into one."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from oscilloscope._checks import suggestion
from oscilloscope._state import Lazy
from oscilloscope.adapters._accumulate import AVERAGED, added, example_array, scaled
from oscilloscope.adapters._loop import as_state
from oscilloscope.arrays._graphs import GraphFunction, is_computed
from oscilloscope.arrays._trees import split

_REDUCTIONS = ("mean", "sum", "concat", "first", "local")


@tf.autograph.experimental.do_not_convert
def _flat(state: Any, args: Any, skeletons: list[Any]) -> list[Any]:
    """A replica's number of examples, then the tensors of its state."""
    tensors, skeleton = split(as_state(state), is_computed)
    skeletons.append(skeleton)
    examples = example_array(state, args)
    return [tf.cast(1 if examples is None else tf.shape(examples)[0], tf.float64), *tensors]


@tf.autograph.experimental.do_not_convert
def _by_replica(strategy: Any, outputs: list[Any], skeletons: list[Any]) -> list[tuple[Any, Any]]:
    return [(flat[0], skeletons[0].fill(flat[1:])) for flat in strategy.experimental_local_results(outputs)]


def as_reductions(reduce: str | Mapping[str, str]) -> Mapping[str, str]:
    reductions = reduce if isinstance(reduce, Mapping) else dict.fromkeys(AVERAGED, reduce)
    for how in reductions.values():
        if how not in _REDUCTIONS:
            raise ValueError(f"There is no reduction {how!r}. {suggestion(how, _REDUCTIONS)}")
    return reductions


class Replicas:
    def __init__(self, strategy: Any, reductions: Mapping[str, str], named: bool) -> None:
        if not isinstance(strategy, tf.distribute.Strategy):
            raise TypeError(f"strategy must be a tf.distribute.Strategy, not {strategy!r}.")
        if "ParameterServer" in type(strategy).__name__:
            raise ValueError(
                "With parameter servers the coordinator schedules the steps. Pass what it returns to the scope: "
                "scope.record(step, coordinator.schedule(train_step, args))."
            )
        self._strategy = strategy
        self._named = list(reductions) if named else []
        self._reductions = {"batch": "concat", **reductions}
        self._reducers: dict[str, GraphFunction] = {}

    def distribute(self, train_step: Callable[..., Any]) -> Callable[..., Any]:
        """A function that gives the number of examples and the state of each local replica."""
        strategy = self._strategy

        def run(*args: Any, **kwargs: Any) -> Any:
            skeletons: list[Any] = []

            def replica(*args: Any, **kwargs: Any) -> Any:
                return _flat(train_step(*args, **kwargs), (args, kwargs), skeletons)

            return _by_replica(strategy, strategy.run(replica, args, kwargs), skeletons)

        return run

    def combined(self, replicas: list[tuple[Any, Any]]) -> dict[str, Any]:
        """One state, in which an entry is reduced when it is read. Variables are replicated, and stay as they are."""
        first = replicas[0][1]
        for key in self._named:
            if key not in first:
                raise ValueError(f"reduce names {key!r}, which the step does not return. {suggestion(key, first)}")
        return {
            key: Lazy(functools.partial(self._entry, key, replicas)) if split(entry, is_computed)[0] else entry
            for key, entry in first.items()
        }

    def examples(self, replicas: list[tuple[Any, Any]]) -> int:
        return int(self._across("sum", [count for count, _ in replicas]))

    def _entry(self, key: str, replicas: list[tuple[Any, Any]]) -> Any:
        how = self._reductions.get(key, "mean")
        if key not in self._reducers:
            reducer = functools.partial(self._reduce_all, how)
            self._reducers[key] = GraphFunction(reducer, reduce_retracing=True, autograph=False)
        parts = [split(state[key], is_computed) for _, state in replicas]
        return parts[0][1].fill(self._reducers[key]([count for count, _ in replicas], [part[0] for part in parts]))

    def _reduce_all(self, how: str, counts: list[Any], tensors: list[list[Any]]) -> list[Any]:
        if how in ("mean", "local"):
            total = tf.add_n(counts) if how == "local" else self._across("sum", counts)
            counts = [count / total for count in counts]
        return [self._reduce(how, counts, list(copies)) for copies in zip(*tensors, strict=True)]

    def _reduce(self, how: str, shares: list[Any], copies: list[Any]) -> Any:
        if how == "first" or copies[0].dtype == tf.string or (how == "concat" and copies[0].shape.rank == 0):
            return copies[0]
        if how in ("sum", "concat"):
            return self._across(how, copies)
        if not copies[0].dtype.is_floating:
            copies = [tf.cast(x, tf.float64) for x in copies]
        weighted = [_weighted(x, share) for x, share in zip(copies, shares, strict=True)]
        return functools.reduce(added, weighted) if how == "local" else self._across("sum", weighted)

    def _across(self, how: str, local: list[Any]) -> Any:
        """Sums or joins a value over all replicas of all workers."""
        values = self._strategy.experimental_distribute_values_from_function(
            lambda context: local[context.replica_id_in_sync_group % len(local)]
        )
        if how == "concat":
            return self._strategy.gather(values, axis=0)
        return self._strategy.reduce("SUM", values, axis=None)


def _weighted(x: Any, share: Any) -> Any:
    x = scaled(x, share)
    # A replica with no examples has a mean of NaN.
    return x if isinstance(x, tf.IndexedSlices) else tf.where(share > 0, x, tf.zeros_like(x))

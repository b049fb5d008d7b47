"""Finds this process's place in a training job that spans several."""

import functools
import os
import sys
from typing import NamedTuple


class Process(NamedTuple):
    """One of `world_size` processes that run the same script in step. The chief has rank 0."""

    rank: int
    world_size: int

    @property
    def is_chief(self) -> bool:
        return self.rank == 0


_ALONE = Process(0, 1)


def current_process() -> Process:
    """This process, by `jax.distributed` once that is initialised, or else by `TF_CONFIG`."""
    distributed = getattr(sys.modules.get("jax"), "distributed", None)
    if distributed is not None and distributed.is_initialized():
        jax = sys.modules["jax"]
        return Process(jax.process_index(), jax.process_count())
    return _from_tf_config(os.environ.get("TF_CONFIG", ""))


@functools.lru_cache(1)
def _from_tf_config(text: str) -> Process:
    if not text:
        return _ALONE
    import json

    try:
        config = json.loads(text)
        cluster, task = config.get("cluster", {}), config.get("task", {})
        role, index = task.get("type"), int(task.get("index", 0))
    except (ValueError, AttributeError) as error:
        raise ValueError(f"TF_CONFIG is malformed, so the chief cannot be told: {error}") from error
    # With parameter servers only the coordinator runs the loop, and an evaluator runs a loop of its own.
    if "ps" in cluster or role not in ("chief", "worker"):
        return _ALONE
    chiefs = len(cluster.get("chief", ()))
    return Process(index + (chiefs if role == "worker" else 0), chiefs + len(cluster.get("worker", ())) or 1)

"""Finds this process's place in a training job that spans several."""

import functools
import os
from typing import NamedTuple

from oscilloscope._util.logging import logging
from oscilloscope.arrays.backends._registry import loaded_backends

_RANK, _WORLD_SIZE = "OSCILLOSCOPE_RANK", "OSCILLOSCOPE_WORLD_SIZE"
# The roles of TF_CONFIG in the order of their ranks. "master" is the older name of "chief".
_ROLES = ("chief", "master", "worker", "ps", "evaluator")


class Process(NamedTuple):
    """One of `world_size` processes that run the same script in step. The chief has rank 0.

    A process of the job that keeps in step with no other, such as an evaluator, has a `world_size` of 1.
    """

    rank: int
    world_size: int

    @property
    def is_chief(self) -> bool:
        """Whether this is process 0, which reports for the job."""
        return self.rank == 0


_ALONE = Process(0, 1)


def current_process() -> Process:
    """Returns this process's place in its job.

    It is what OSCILLOSCOPE_RANK and OSCILLOSCOPE_WORLD_SIZE state, else what JAX says once it has started, else what
    TF_CONFIG says. A launcher's RANK or SLURM_PROCID is not read, since it may number the trials of a sweep.
    """
    if rank := os.environ.get(_RANK):
        return _stated(rank, os.environ.get(_WORLD_SIZE, ""))
    for backend in loaded_backends():
        if found := backend.process():
            return Process(*found)
    return _from_tf_config(os.environ.get("TF_CONFIG", ""))


def _stated(rank: str, world_size: str) -> Process:
    if not (rank.isdecimal() and world_size.isdecimal() and int(rank) < int(world_size)):
        raise ValueError(
            f"{_RANK} is {rank!r} and {_WORLD_SIZE} is {world_size!r}. Set both to whole numbers, with the rank "
            "counting from 0 and below the number of processes."
        )
    return Process(int(rank), int(world_size))


@functools.lru_cache(1)
def _from_tf_config(text: str) -> Process:
    if not text:
        return _ALONE
    import json

    try:
        config = json.loads(text)
        cluster, task = config.get("cluster") or {}, config.get("task") or {}
        role, index = task.get("type"), int(task.get("index", 0))
        counts = {name: len(cluster.get(name) or ()) for name in _ROLES}
    except (ValueError, TypeError, AttributeError) as error:
        raise ValueError(f"TF_CONFIG is malformed, so the chief cannot be told: {error}") from error
    if role not in _ROLES:
        return _ALONE
    rank = index + sum(counts[name] for name in _ROLES[: _ROLES.index(role)])
    if role == "evaluator" and rank:
        logging.warning(
            "This evaluator is not the chief, so it records only to a run with per_worker=True. To give it a run of "
            "its own instead, set %s=0 and %s=1.",
            _RANK,
            _WORLD_SIZE,
        )
    # With parameter servers only the coordinator runs the loop, and an evaluator runs a loop of its own.
    if counts["ps"] or role == "evaluator":
        return Process(rank, 1)
    return Process(rank, max(rank + 1, counts["chief"] + counts["master"] + counts["worker"]))

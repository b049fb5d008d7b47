"""How far the weights have moved."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

import oscilloscope as osc
from measurements._define import Measurement, check_key, jit_formula
from measurements._formulas import check_shapes, l2
from measurements._layers import Layers, Paths, at_same_paths, numeric_leaves
from oscilloscope import arrays
from oscilloscope.arrays import Array, Ops, Tree


def _difference(ops: Ops, x: Array, y: Array) -> Array:
    x, y = ops.stored(x, y)
    return x - y


def _distance(ops: Ops, xs: list[Array], reference: list[Array]) -> Array:
    check_shapes(xs, reference, "the reference")
    return l2(ops, [_difference(ops, x, y) for x, y in zip(xs, reference, strict=True)])


@jit_formula
def _before_update(ops: Ops, params: dict[str, Array], updates: dict[str, Array]) -> dict[str, Array]:
    check_shapes([params[path] for path in updates], list(updates.values()), '"updates"')
    return {path: _difference(ops, x, updates[path]) if path in updates else x for path, x in params.items()}


def _load(file: Path) -> dict[str, Array]:
    with np.load(file, allow_pickle=False) as saved:
        if sum(member.file_size for member in saved.zip.infolist()) > 100 * file.stat().st_size + 2**26:
            raise ValueError(f"{file} expands far beyond its size, so `distance` cannot have written it.")
        return {str(path): saved[f"arr_{index}"] for index, path in enumerate(saved["paths"])}


def _same(ours: dict[str, Array], theirs: dict[str, Array]) -> bool:
    return ours.keys() == theirs.keys() and all(
        x.shape == theirs[path].shape and np.allclose(x, theirs[path], rtol=1e-5, atol=1e-7, equal_nan=True)
        for path, x in ours.items()
    )


def _save(file: Path, reference: dict[str, Array]) -> None:
    on_host = {path: arrays.to_numpy(x, gather=True) for path, x in sorted(reference.items())}
    if file.exists():
        if not _same(on_host, _load(file)):
            raise ValueError(
                f"{file} holds other initial weights, those of another run or another member of the population. "
                "Give each its own file, or delete this one."
            )
    elif osc.current_process().is_chief:
        osc.AtomicFile.remove_leftovers(file.parent)
        with osc.AtomicFile(file) as stream:
            np.savez(stream, *on_host.values(), paths=np.array(list(on_host)))


class _Memory(NamedTuple):
    reference: dict[str, Array]
    latest: dict[str, Array]


class _DistanceFromStart(osc.Stateful):
    # So that a resumed run that lacks its reference fails at once.
    samples_first = True
    # A later sample of the same step replaces the earlier, as it must once the best weights have been restored.
    resamples = True

    def __init__(self, key: str, layers: Layers, updates: str, file: Path | None) -> None:
        self._key = key
        self._layers = layers
        self._updates = updates
        self._file = file
        self._distance = layers.jit(_distance)

    def wants(self, step: int, may_be_due: Callable[[int], bool]) -> bool:
        return step <= 1

    def sample(self, state: osc.State) -> Tree:
        updates = state.get(self._updates) if state["step"] == 1 else None
        return self._layers.select(state[self._key], self._key), dict(numeric_leaves(updates))

    def update(self, memory: _Memory | None, step: int, sample: Tree) -> _Memory:
        params, updates = sample
        return _Memory(self._initial_weights(step, params, updates) if memory is None else memory.reference, params)

    def read(self, memory: _Memory) -> tuple[Tree, _Memory]:
        reference = at_same_paths(memory.latest, memory.reference, repr(self._key), "the reference")
        return self._distance(memory.latest, reference), memory

    def save(self, memory: _Memory) -> Tree:
        return memory._asdict()

    def load(self, saved: Tree) -> _Memory:
        return _Memory(**saved)

    def _initial_weights(self, step: int, params: dict[str, Array], updates: dict[str, Array]) -> dict[str, Array]:
        if step > 1:
            if self._file is not None and self._file.exists():
                return _load(self._file)
            missing = f", and {self._file} does not exist" if self._file else ""
            raise ValueError(
                f"The initial weights are unknown: the first step seen is {step}{missing}. Pass them as `reference=`, "
                "or pass `file=` from the first step on so that they are kept."
            )
        if step == 1:
            updates = {path: x for path, x in updates.items() if path in params}
            if not updates:
                raise ValueError(
                    f"The initial weights are unknown: those of step 1 are after its update, and there is no "
                    f"{self._updates!r} with the paths of {self._key!r} to undo it. Supply that entry, record step 0 "
                    "first, or pass the initial weights as `reference=`."
                )
            params = _before_update(params, updates)
        if self._file is not None:
            _save(self._file, params)
        return params


def distance(
    key: str = "params",
    per_layer: bool = False,
    *,
    reference: Tree = None,
    file: str | os.PathLike[str] | None = None,
    updates: str = "updates",
    paths: Paths = None,
    stacked: Paths = None,
) -> Measurement | osc.Stateful:
    """Measures the distance of a tree from a reference: by default the initial weights, and never later ones.

    Formula: ‖θ − θ₀‖₂, where θ₀ is `reference`, or else the weights of step 0, or else those of step 1 less its update.
    Reads: `key`; and, without a reference, "updates" on step 1.
    Cost: holds θ₀ (and, without a reference, a copy of the latest weights), and makes one pass over both trees.

    Args:
        key: The state entry.
        per_layer: As in `norm`.
        reference: A tree with the same paths, which is copied now, or the name of a state entry that holds one.
        file: Where to keep the initial weights, so that a run that is resumed or rewound finds them again.
        updates: The state entry with what the step added to the weights.
        paths: As in `norm`.
        stacked: As in `norm`.
    """
    check_key(key)
    check_key(updates)
    layers = Layers(per_layer, paths, stacked=stacked)
    if reference is None:
        return _DistanceFromStart(key, layers, updates, None if file is None else Path(file).absolute())
    if file is not None:
        raise ValueError("Give either `reference` or `file`: the file keeps the initial weights when there is none.")
    fixed = None if isinstance(reference, str) else arrays.snapshot(layers.select(reference, "reference"))
    formula = layers.jit(_distance)

    # Not marked as compiled, since tracing it would bake the reference into the program.
    def measure(state: osc.State) -> Tree:
        found = layers.select(state[key], key)
        others = numeric_leaves(state[reference]) if fixed is None else fixed
        return formula(found, at_same_paths(found, others, repr(key), "the reference"))

    return measure

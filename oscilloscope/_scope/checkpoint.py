"""Saves and restores what a scope remembers: its step, the memory of each `Stateful`, and its alarms."""

from collections.abc import Mapping

from oscilloscope._scope.engine import Engine
from oscilloscope._scope.entry import Entry
from oscilloscope._scope.measurement import Stateful
from oscilloscope._util.logging import logging
from oscilloscope._values.kinds.contract import Json
from oscilloscope._values.packing import Packer, Unpacker
from oscilloscope.arrays import Tree, is_array, to_numpy
from oscilloscope.arrays._types import HostArray

# The tree has this one leaf whatever is remembered, so a new scope's can serve as the template for restoring.
_KEY = "packed_scope"


def _with_memory(engine: Engine) -> dict[Entry, Stateful]:
    """Returns the entries to save. A clock means nothing in another process, so rates start afresh."""
    entries = engine.schedule.entries.values()
    return {entry: entry.stateful for entry in entries if entry.stateful is not None and not entry.is_rate}


def save(engine: Engine) -> dict[str, HostArray]:
    engine.drain()
    packer, memories = Packer(), {}
    for entry, stateful in _with_memory(engine).items():
        saved = {member: stateful.save(memory) for member, memory in entry.memory.items()}
        try:
            memories[entry.name] = packer.describe((entry.sampled_step, saved))
        except TypeError as error:
            raise TypeError(
                f"The memory of measurement {entry.name!r} cannot be saved: {error}. Give its Stateful the methods "
                "`save` and `load`, to turn the memory into arrays and plain containers and back."
            ) from None
    alarms = {name: packer.describe(saved) for name, saved in engine.monitor.save().items()}
    return {_KEY: packer.pack({"step": engine.step, "measurements": memories, "alarms": alarms})}


def load(engine: Engine, tree: Tree) -> None:
    packed = tree.get(_KEY) if isinstance(tree, Mapping) else None
    if not is_array(packed):
        raise TypeError(f"load_state_dict takes what state_dict returned, a dict with the key {_KEY!r}.")
    entries = _with_memory(engine)
    try:  # All is read before anything is changed.
        unpacker = Unpacker(to_numpy(packed))
        step, saved = unpacker.layout["step"], unpacker.layout["measurements"]
        memories = {
            entry: _memory(entry, stateful, unpacker, saved[entry.name])
            for entry, stateful in entries.items()
            if entry.name in saved
        }
        alarms = {name: unpacker.build(description) for name, description in unpacker.layout["alarms"].items()}
    except ValueError as error:
        raise ValueError(f"The scope's saved state cannot be loaded: {error}.") from error
    if step is not None and (engine.reporter.last_step or 0) > step:
        engine.reporter.rewind(step)
    engine.restart()
    engine.step = engine.step if step is None else step
    for entry, (sampled_step, memory) in memories.items():
        entry.sampled_step, entry.memory = sampled_step, memory
    armed = engine.monitor.load(alarms)
    registered, in_tree = {entry.name for entry in entries} | armed, {*saved, *alarms}
    if unused := sorted(in_tree - registered):
        logging.warning("The saved state of %s is not loaded. Register measurements and alarms first.", unused)
    if fresh := sorted(registered - in_tree):
        logging.warning("The saved state has nothing for %s, which start afresh.", fresh)


def _memory(entry: Entry, stateful: Stateful, unpacker: Unpacker, description: Json) -> tuple[int | None, Tree]:
    try:
        sampled_step, saved = unpacker.build(description)
        return sampled_step, {member: stateful.load(memory) for member, memory in saved.items()}
    except (ValueError, TypeError, LookupError) as error:
        raise ValueError(f"what it has for {entry.name!r} does not fit that measurement ({error})") from error

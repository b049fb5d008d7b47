"""Keeps the calls of a TensorFlow step on the tape. Its state is the variables that its graph reads."""

from collections.abc import Callable, Sequence

import tensorflow as tf

from oscilloscope._replay.tape import Links, Tape
from oscilloscope.adapters.keras._tensorflow_replayed import Args, GraphForm, GraphStep, Kwargs, flatten
from oscilloscope.arrays import Array
from oscilloscope.arrays.backends._tensorflow_graphs import read_variables

_MAX_FORMS = 64
# Gives the trace that a call will run, or None for a step that runs eagerly.
Trace = Callable[[], "tf.types.experimental.ConcreteFunction | None"]


def _may_be_set_by_loop(variable: tf.Variable) -> bool:
    """Rates, counters and seeds are kept for each call, since a loop changes them between steps."""
    return not variable.shape.rank or (variable.dtype.is_integer and variable.shape.num_elements() <= 4)


class GraphRecorder:
    """Is called before and after each call of a step. If it fails, the tape says so, and training goes on."""

    def __init__(self, tape: Tape, step: GraphStep) -> None:
        self._tape, self._step = tape, step
        self._variables: dict[int, tf.Variable] | None = None
        self._small: dict[int, tf.Variable] = {}
        self._forms: dict[object, tuple[GraphForm, Links]] = {}
        self._read: dict[int, Array] | None = None
        self._source = object()

    def interrupt(self) -> None:
        """Says that any variable may have been assigned since the last call."""
        self._source = object()

    def _note(self, variables: Sequence[tf.Variable]) -> bool:
        """Returns whether some are new. They stay in the order in which they were made."""
        known = self._variables or {}
        if self._variables is not None and all(id(x) in known for x in variables):
            return False
        every = sorted((known | {id(x): x for x in variables}).values(), key=lambda x: _handle(x)._id)
        self._variables = {id(x): x for x in every}
        self._small = {index: x for index, x in enumerate(every) if _may_be_set_by_loop(x)}
        self._forms.clear()
        self.interrupt()
        return True

    def before(self, trace: Trace) -> None:
        """The step is traced before its first call, so that the variables which it creates are there to be kept."""
        self._read = None
        if self._variables is None and (concrete := trace()) is not None:  # The step's own errors are the caller's.
            self._note(concrete.variables)
        try:
            self._tape.was_used = True
            if self._variables is not None:
                chosen = dict(enumerate(self._variables.values())) if self._tape.begin(self._source) else self._small
                self._read = dict(zip(chosen, read_variables(list(chosen.values())), strict=True))
        except Exception as error:
            self._tape.give_up(error)

    def after(self, step: int, args: Args, kwargs: Kwargs, trace: Trace) -> None:
        tape, read, self._read = self._tape, self._read, None
        try:
            leaves, structure = flatten(args, kwargs)
            if not tape.memory:
                return
            if (key := structure.key) not in self._forms:
                # Other static arguments may make it use other variables. An eager step has only now made its own.
                concrete = trace() or GraphForm(self._step, structure, []).trace(leaves).concrete
                if self._note(concrete.variables):
                    read = None
                if len(self._forms) >= _MAX_FORMS:
                    self._forms.clear()
                variables = list((self._variables or {}).values())
                links = (*[None] * len(leaves), *range(len(variables)))
                self._forms[key] = GraphForm(self._step, structure, variables), links
            if read is not None:
                form, links = self._forms[key]
                inputs = dict(enumerate(leaves)) | {len(leaves) + index: x for index, x in read.items()}
                tape.keep(step, form, links, inputs, copies=False)
                tape.commit()
        except Exception as error:
            tape.give_up(error)


def _handle(variable: tf.Variable) -> Array:
    return (variable.values[0] if isinstance(variable, tf.distribute.DistributedValues) else variable).handle

"""Keeps the calls of a TensorFlow step on the tape. Its state is the variables that its graph reads."""

from collections.abc import Callable, Hashable, Sequence

import numpy as np
import tensorflow as tf

from oscilloscope._replay.tape import Links, Tape
from oscilloscope.adapters.keras._tensorflow_replayed import Args, GraphForm, GraphStep, Kwargs, flatten
from oscilloscope.arrays import Array, Tree
from oscilloscope.arrays.backends._tensorflow_graphs import EAGER, read_variables

_MAX_FORMS = 64
# Gives the trace that a call will run, or None for a step that runs eagerly.
Trace = Callable[[], "tf.types.experimental.ConcreteFunction | None"]


def _may_be_set_by_loop(variable: tf.Variable) -> bool:
    """Rates, counters and seeds are kept for each call, since a loop changes them between steps."""
    return not variable.shape.rank or (variable.dtype.is_integer and variable.shape.num_elements() <= 4)


def _plain_layout(node: Tree, leaves: list[Array]) -> Hashable:
    """Collects the leaves of dense arrays in tuples, lists and dicts. Anything else makes the result equal no other."""
    cls = type(node)
    if cls is EAGER or (cls is np.ndarray and node.dtype != object):
        leaves.append(node)
        return None
    if cls is dict:
        return tuple(node), tuple([_plain_layout(x, leaves) for x in node.values()])
    return (cls, tuple([_plain_layout(x, leaves) for x in node])) if cls is tuple or cls is list else object()


class GraphRecorder:
    """Is called before and after each call of a step. If it fails, the tape says so, and training goes on."""

    def __init__(self, tape: Tape, step: GraphStep) -> None:
        self._tape, self._step = tape, step
        self._variables: dict[int, tf.Variable] | None = None
        self._small: dict[int, tf.Variable] = {}
        self._forms: dict[object, tuple[GraphForm, Links]] = {}
        # The layout and the form of the last call. To tell a form in full takes a fiftieth of a deep model's step.
        self._last: tuple[Hashable, GraphForm, Links] | None = None
        self._read: dict[int, Array] | None = None
        self._source = object()

    def interrupt(self) -> None:
        """Says that any variable may have been assigned since the last call."""
        self._source = object()

    def _note(self, variables: Sequence[tf.Variable]) -> None:
        """Adds those that are new. They stay in the order in which they were made."""
        known = self._variables or {}
        if self._variables is not None and all(id(x) in known for x in variables):
            return
        every = sorted((known | {id(x): x for x in variables}).values(), key=lambda x: _handle(x)._id)
        self._variables = {id(x): x for x in every}
        self._small = {index: x for index, x in enumerate(every) if _may_be_set_by_loop(x)}
        self._forms.clear()
        self._last = None
        self.interrupt()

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
        if not tape.memory:
            return
        try:
            leaves: list[Array] = []
            layout, known = _plain_layout((args, kwargs), leaves), self._variables
            if self._last is None or self._last[0] != layout:
                leaves, form, links = self._form_of(args, kwargs, trace)
                self._last = layout, form, links
            if read is not None and self._variables is known:
                inputs = dict(enumerate(leaves)) | {len(leaves) + index: x for index, x in read.items()}
                tape.keep(step, *self._last[1:], inputs, copies=False)
                tape.commit()
        except Exception as error:
            tape.give_up(error)

    def _form_of(self, args: Args, kwargs: Kwargs, trace: Trace) -> tuple[list[Array], GraphForm, Links]:
        leaves, structure = flatten(args, kwargs)
        if (key := structure.key) not in self._forms:
            # Other static arguments may make it use other variables. An eager step has only now made its own.
            concrete = trace() or GraphForm(self._step, structure, []).trace(leaves).concrete
            self._note(concrete.variables)
            if len(self._forms) >= _MAX_FORMS:
                self._forms.clear()
            variables = list((self._variables or {}).values())
            links = (*[None] * len(leaves), *range(len(variables)))
            self._forms[key] = GraphForm(self._step, structure, variables), links
        return leaves, *self._forms[key]


def _handle(variable: tf.Variable) -> Array:
    return (variable.values[0] if isinstance(variable, tf.distribute.DistributedValues) else variable).handle

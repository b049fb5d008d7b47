"""Marks activations with an identity primitive, which follows them through differentiation, `vmap` and `checkpoint`.

Differentiating a marked value marks its tangent, and transposing that marks its cotangent. So the jaxpr of a whole step
shows where each activation arises and where its gradient does. Marks are bound only while a step is traced for them.
"""

import contextlib
import dataclasses
import enum
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Primitive, Var
from jax.interpreters import ad, mlir

from oscilloscope.arrays._containers import open_container
from oscilloscope.arrays._trees import split
from oscilloscope.arrays._types import Array, HostArray, Tree
from oscilloscope.arrays.backends import _jax_internals as internals
from oscilloscope.arrays.backends._jax_tap import current_marking
from oscilloscope.arrays.backends._numpy import host_numbers
from oscilloscope.arrays.backends._wrappers import is_nnx_object, unwrap

LAYER_SCOPE = "oscilloscope_layer_"


@dataclasses.dataclass(frozen=True, eq=False)
class Root:
    """A module whose place in the model cannot be told from the calls that it is inside.

    Attributes:
        kind: The name of its class.
        weight: The path below it of one of its weights, which each of its marks takes as a second operand. Where
            that comes from among the step's arguments tells the module's own path.
        parent: Failing that, the root of the module that called it, and its likely path below that.
    """

    kind: str
    weight: str | None = None
    parent: "tuple[Root, str] | None" = None


@dataclasses.dataclass(eq=False)
class Label:
    """What was said of one array when it was marked.

    Attributes:
        path: The name of a tap, or the path of a module below its root.
        leaf: The array's path in the tree that was marked.
        root: None for a tap.
        unit_axis: As for a `Site`.
        is_bypassed: Whether a copy that `checkpoint` recomputes is differentiated, which splits its gradient.
    """

    path: str
    leaf: str
    root: Root | None = None
    unit_axis: int = -1
    is_bypassed: bool = False


class Kind(enum.Enum):
    VALUE = enum.auto()
    RECOMPUTED = enum.auto()
    # A zero that is made from a value, and is the second operand of its tangent's and cotangent's marks. JAX saves it
    # for the backward pass, so it leads to the right one among the calls of a function that was traced once.
    LINK = enum.auto()
    TANGENT = enum.auto()
    COTANGENT = enum.auto()
    # The gradient of a weight, as the optimizer gets it, and as the step itself reports it.
    WEIGHT_GRADIENT = enum.auto()
    FINAL_GRADIENT = enum.auto()


class Mark(NamedTuple):
    """The parameter of the primitive.

    Attributes:
        token: Shared by a value and its cotangent; None until it is differentiated. The outermost `grad` sets it last.
        order: The permutation that brings the axes of `vmap` to the front, or () if there are none.
        is_split_off: Whether differentiation has set it apart from a loop or a function, as a constant.
        is_per_example: Whether `vmap` maps over the backward pass, so that each row has a loss of its own.
    """

    label: Label
    kind: Kind
    token: object = None
    order: tuple[int, ...] = ()
    is_split_off: bool = False
    is_per_example: bool = False


mark_p = Primitive("oscilloscope_mark")
# It keeps a value that nothing uses from being removed as dead code.
KEEP = internals.new_effect()
mark_p.def_impl(lambda x, *_, mark: x)
mark_p.def_effectful_abstract_eval(lambda x, *_, mark: (x, {KEEP} if mark.kind is Kind.VALUE else set()))
mlir.register_lowering(mark_p, lambda context, x, *_, mark: [x])


def _jvp(primals: Sequence[Array], tangents: Sequence[Array], mark: Mark) -> tuple[Array, Array]:
    is_constant = type(tangents[0]) is ad.Zero
    if mark.kind is not Kind.VALUE:  # A backward pass that is differentiated, as for a penalty, is part of the model.
        mark.label.is_bypassed |= mark.kind is Kind.RECOMPUTED and not is_constant
        return primals[0], tangents[0]
    if is_constant:
        return mark_p.bind(*primals, mark=mark), tangents[0]
    mark = mark._replace(token=object())
    value = mark_p.bind(*primals, mark=mark)
    link = mark_p.bind(np.float32(0), value, mark=mark._replace(kind=Kind.LINK))
    return value, mark_p.bind(tangents[0], link, mark=mark._replace(kind=Kind.TANGENT))


def _transpose(cotangent: Array, *operands: Array, mark: Mark) -> list[Array]:
    if mark.kind is Kind.TANGENT and type(cotangent) is not ad.Zero:
        cotangent = mark_p.bind(cotangent, *operands[1:], mark=mark._replace(kind=Kind.COTANGENT))
    return [cotangent, *[None] * len(operands[1:])]


def _batch(operands: Sequence[Array], axes: Sequence[int | None], mark: Mark) -> tuple[Array, int | None]:
    if (axis := axes[0]) is not None:
        inner = mark.order or range(operands[0].ndim - 1)
        order = (axis, *(other + (other >= axis) for other in inner))
        mark = mark._replace(order=order, is_per_example=mark.kind is Kind.COTANGENT)
    return mark_p.bind(*operands, mark=mark), axis


def _split_for_checkpoint(
    policy: object, unknown: Sequence[bool], is_at_hand: Sequence[bool], equation: JaxprEqn
) -> tuple[JaxprEqn | None, JaxprEqn | None, list[bool], list[bool], list[Var]]:
    """Returns the equation for each pass. By default JAX would save the result, since the mark has an effect."""
    operands, mark = equation.invars, equation.params["mark"]
    if mark.kind is Kind.LINK and not any(unknown):
        return equation, None, [False], [False], []
    # A value is put off whole, and not computed twice, when JAX looks for what to move out of a scan.
    if mark.kind is Kind.VALUE and not any(unknown):
        operands, mark = operands[:1], mark._replace(kind=Kind.RECOMPUTED)
    again = equation.replace(
        invars=operands, params={"mark": mark}, effects=equation.effects if any(unknown) else set()
    )
    saved = [x for x, is_there in zip(operands, is_at_hand, strict=False) if isinstance(x, Var) and not is_there]
    return None if any(unknown) else equation, again, [any(unknown)], [True], saved


ad.primitive_jvps[mark_p] = _jvp
ad.primitive_transposes[mark_p] = _transpose
internals.define_batching(mark_p, _batch)
internals.define_known_params(mark_p, lambda mark: {"mark": mark._replace(is_split_off=True)})
internals.define_checkpointing(mark_p, _split_for_checkpoint)


def _as_constant(x: HostArray) -> Array:
    """Integers that JAX's own would wrap round become floats."""
    wraps = x.dtype.kind in "iu" and (x.astype(jax.dtypes.canonicalize_dtype(x.dtype)) != x).any()
    return jax.numpy.asarray(x.astype(float) if wraps else x)


def _marked(node: Tree, path: str, bind: Callable[[str, Array], Array], with_host: bool) -> Tree:
    """Returns a tree with its arrays marked. What could not be built again just as it is comes back itself."""
    if isinstance(value := unwrap(node), jax.Array):
        marked = bind(path, value)
        return marked if value is node else node
    if (opened := open_container(node)) is None:
        if with_host and (numbers := host_numbers(value)) is not None:
            bind(path, _as_constant(numbers))
        return node
    keys, children, (build, argument) = opened[0], list(opened[1]), opened[2]
    new = [
        _marked(x, f"{path}/{key}" if path else str(key), bind, with_host)
        for key, x in zip(keys, children, strict=True)
    ]
    if is_nnx_object(node) or all(map(operator.is_, new, children)):
        return node
    built = build(argument, new)
    is_same = (
        type(built) is type(node) and getattr(built, "__dict__", {}).keys() == getattr(node, "__dict__", {}).keys()
    )
    return built if is_same else node


def mark(
    path: str,
    tree: Tree,
    root: Root | None = None,
    weight: Array | None = None,
    unit_axis: Callable[[tuple[int, ...]], int] = lambda shape: -1,
) -> Tree:
    """Returns the tree with its arrays marked. Of a module's, only JAX's floats are, and a lone one has no path."""
    if (marking := current_marking()) is None:
        return tree
    labels = []

    def bind(leaf: str, x: Array) -> Array:
        if root is None:
            marking.tapped[path, leaf] = x.shape, x.dtype
        elif not jax.numpy.issubdtype(x.dtype, jax.numpy.floating):
            return x
        labels.append(Label(path, leaf, root, unit_axis(x.shape)))
        return mark_p.bind(x, *([] if weight is None else [weight]), mark=Mark(labels[-1], Kind.VALUE))

    tree = _marked(tree, "", bind, with_host=root is None)
    if root is not None and len(labels) == 1:
        labels[0].leaf = ""
    return tree


def in_layer(root: Root | None, path: str) -> contextlib.AbstractContextManager[object]:
    """Returns a context whose operations, and their gradients', can be told to be in this layer."""
    if (marking := current_marking()) is None or marking.layers is None:
        return contextlib.nullcontext()
    marking.layers.append((root, path))
    return jax.named_scope(f"{LAYER_SCOPE}{len(marking.layers) - 1}")  # type: ignore[no-any-return]


def mark_weight_gradients(grads: Tree, overrides: bool = False) -> None:
    """Says that these are the gradients that the optimizer gets. Those of the activations are scaled as they were.

    The first such call that a backward pass leads to counts, unless a later one `overrides` it.
    """
    if current_marking() is not None:
        own = Mark(Label("", ""), Kind.FINAL_GRADIENT if overrides else Kind.WEIGHT_GRADIENT)
        for x in split(grads, lambda x: isinstance(x, jax.Array))[0]:
            mark_p.bind(x, mark=own)

"""What archives need to know of JAX, Flax and Equinox that `oscilloscope.arrays` does not tell them."""

import re
import sys
from collections.abc import Callable, Iterable

import oscilloscope as osc
from oscilloscope.arrays import Array, Tree

# The types that NumPy lacks, and that `to_numpy` therefore widens.
NARROW_DTYPE = re.compile(r"(bfloat|float|int|uint)\d{1,2}(_\w+)?")


def _comes_from(node: object, *modules: str) -> bool:
    return any(cls.__module__.startswith(modules) for cls in type(node).__mro__)


def is_module(node: object) -> bool:
    return _comes_from(node, "flax.nnx", "equinox")


def module_attributes(node: object) -> dict[str, Tree] | None:
    """Returns the attributes of a Flax module without Flax's own, or None for anything else."""
    if not _comes_from(node, "flax.nnx.pytreelib", "flax.nnx.object"):
        return None
    return {name: x for name, x in vars(node).items() if not str(name).startswith(("_pytree__", "_object__"))}


def pytree_children(node: object) -> tuple[dict[str, Tree], Callable[[Iterable[Tree]], Tree]] | None:
    """Returns the children of a class that is registered with JAX and what rebuilds it, or None for a leaf."""
    util = getattr(sys.modules.get("jax"), "tree_util", None)
    if util is None or node is None or util.all_leaves([node]):
        return None
    pairs, treedef = util.tree_flatten_with_path(node, is_leaf=lambda child: child is not node)
    return {util.keystr(key, simple=True): x for key, x in pairs}, treedef.unflatten


def array_for(variable: object, array: Array) -> Array:
    """Returns a loaded array as `variable` needs it. Flax adds to its counter in place, which NumPy 1 refuses."""
    return sys.modules["jax"].numpy.asarray(array) if type(variable).__name__ == "RngCount" else array


def unwrap_random_key(key: Array) -> tuple[Array, str]:
    """Returns the integers in a typed random key, and the name of its generator."""
    random = sys.modules["jax"].random
    return random.key_data(key), str(random.key_impl(key))


def wrap_random_key(data: Array, generator: str) -> Array:
    return osc.require("jax", "jax", "Loading random keys").random.wrap_key_data(data, impl=generator)


def narrowed(array: Array, dtype: str) -> Array:
    if not NARROW_DTYPE.fullmatch(dtype):
        raise ValueError(f"{dtype[:40]!r} is no type of number.")
    return array.astype(getattr(osc.require("ml_dtypes", "jax", f"Loading {dtype} arrays"), dtype, dtype))

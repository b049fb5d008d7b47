"""Returns a graph's gradients as one result. Each result costs TensorFlow about 4 µs, and few steps read them."""

import tensorflow as tf

from oscilloscope.arrays import Array, Tree
from oscilloscope.arrays._skeleton import Skeleton
from oscilloscope.arrays._trees import split
from oscilloscope.arrays.backends._tensorflow_graphs import is_computed

# For fewer, the call that takes them out again costs more than is saved.
_MIN_TENSORS = 32


class _Layout:
    """What puts a bundle's tensors back in their tree."""

    def __init__(self, skeleton: Skeleton, tensors: list[Array]) -> None:
        self.skeleton, self.types, self.shapes = skeleton, [x.dtype for x in tensors], [x.shape for x in tensors]


@tf.autograph.experimental.do_not_convert
def bundled(tree: Tree) -> tuple[Tree, _Layout | None]:
    """Puts the tensors of a traced tree into one that refers to them. XLA cannot return such a tensor."""
    tensors, skeleton = split(tree, is_computed)
    is_dense = all(map(tf.is_symbolic_tensor, tensors))
    # Among several devices, they would all be moved to one.
    if len(tensors) < _MIN_TENSORS or not is_dense or len(tf.config.list_logical_devices()) > 1:
        return tree, None
    return tf.raw_ops.OptionalFromValue(components=tensors), _Layout(skeleton, tensors)


def unbundled(bundle: Tree, layout: _Layout | None) -> Tree:
    """Returns the tree that `bundled` was given, from what the graph has returned for it."""
    if layout is None:
        return bundle
    tensors = tf.raw_ops.OptionalGetValue(optional=bundle, output_types=layout.types, output_shapes=layout.shapes)
    return layout.skeleton.fill(tensors)

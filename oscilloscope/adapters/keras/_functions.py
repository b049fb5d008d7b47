"""`loss_fun` and `acc_fun`: a compiled model as pure functions of its trainable weights."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping

import keras
from keras import ops

from oscilloscope._scope.state import Unavailable, lazy
from oscilloscope.adapters.keras import _internals, _paths, _tensorflow_internals
from oscilloscope.arrays import Array, Tree

_ACCURACIES = (
    keras.metrics.Accuracy,
    keras.metrics.BinaryAccuracy,
    keras.metrics.CategoricalAccuracy,
    keras.metrics.SparseCategoricalAccuracy,
)


def functions_of(model: keras.Model) -> "Functions":
    """Returns the same object for as long as possible, because measurements cache compiled code on its functions."""
    cache = _internals.compile_cache(model.train_function)
    key = [id(variable) for variable in model.trainable_variables]
    if cache.get("functions_key") != key:
        cache.update(functions_key=key, functions=Functions(model))
    functions: Functions = cache["functions"]
    return functions


class Functions:
    """The two entries. Both run the model in inference mode, and discard whatever it assigns to its variables."""

    def __init__(self, model: keras.Model) -> None:
        self._model = model
        self._trainable = _paths.trainable(model)
        self._others = model.non_trainable_variables
        self._refs: list[Array] | None = None
        self.entries = {"loss_fun": self._loss_fun(), "acc_fun": self._acc_fun()}

    def _entry(self, function: Callable[[Tree, Tree], Array]) -> object:
        def read() -> object:
            self._refresh()
            return function

        return lazy(read)

    def _refresh(self) -> None:
        """Copies the moving statistics into mutable arrays, since a JAX trace would freeze plain ones."""
        if keras.config.backend() == "jax":
            import jax

            with jax.ensure_compile_time_eval():
                if self._refs is None:
                    self._refs = [_internals.new_jax_ref(ops.copy(variable.value)) for variable in self._others]
                else:
                    for ref, variable in zip(self._refs, self._others, strict=True):
                        ref[...] = variable.value

    @contextlib.contextmanager
    def _forward(self, params: Mapping[str, Array], batch: Tree) -> Iterator[tuple[Tree, ...]]:
        if missing := [path for path in self._trainable if path not in params]:
            raise ValueError(f"The params must hold every trainable weight by path, but lack {missing}.")
        mapping = [(variable, params[path]) for path, variable in self._trainable.items()]
        if self._refs is not None:
            mapping += [(variable, ref[...]) for variable, ref in zip(self._others, self._refs, strict=True)]
        mapping += [(variable, ops.zeros(variable.shape, variable.dtype)) for variable in self._model.metrics_variables]
        batch = keras.tree.map_structure(lambda leaf: leaf if leaf is None else ops.convert_to_tensor(leaf), batch)
        x, y, weights = keras.utils.unpack_x_y_sample_weight(batch)
        with keras.StatelessScope(mapping, collect_losses=True):
            yield x, y, self._model(x, training=False), weights

    def _loss_fun(self) -> object:
        model = self._model
        has_loss = model.loss is not None or not _internals.made_by_keras(model.compute_loss)
        if not has_loss and not _internals.made_by_keras(model.train_step):
            return Unavailable("the model was compiled without a loss, and computes its own in train_step.")
        mode = {"training": False} if "training" in inspect.signature(model.compute_loss).parameters else {}

        def loss_fun(params: Mapping[str, Array], batch: Tree) -> Array:
            # Inside `strategy.scope()`, Keras would divide some kinds of loss by the number of replicas.
            with _tensorflow_internals.outside_strategy(), self._forward(params, batch) as arguments:
                return model.compute_loss(*arguments, **mode)

        return self._entry(loss_fun)

    def _acc_fun(self) -> object:
        model = self._model
        metrics = [inner for metric in model.metrics for inner in getattr(metric, "metrics", None) or [metric]]
        names = [metric.name for metric in metrics if isinstance(metric, _ACCURACIES)]
        formula = None if names else _accuracy_for(model.loss)
        if len(names) != 1 and formula is None:
            return Unavailable(
                f"the model was compiled with {len(names)} accuracy metrics. Compile it with exactly one."
            )

        def acc_fun(params: Mapping[str, Array], batch: Tree) -> Array:
            with self._forward(params, batch) as (x, y, predicted, weights):
                if formula is not None:
                    return _masked_mean(formula(y, predicted), _internals.mask_of(predicted))
                results = model.compute_metrics(x, y, predicted, weights)
            # With several outputs, Keras puts the output's name in front.
            [name] = names if names[0] in results else [key for key in results if key.endswith(f"_{names[0]}")]
            return results[name]

        return self._entry(acc_fun)


def _accuracy_for(loss: object) -> Callable[[Array, Array], Array] | None:
    """Returns the accuracy that goes with a classification loss."""
    name = loss if isinstance(loss, str) else getattr(loss, "__name__", type(loss).__name__)
    threshold = 0.0 if getattr(loss, "from_logits", False) else 0.5
    formulas: dict[str, Callable[[Array, Array], Array]] = {
        "sparsecategoricalcrossentropy": keras.metrics.sparse_categorical_accuracy,
        "categoricalcrossentropy": keras.metrics.categorical_accuracy,
        "binarycrossentropy": lambda y, predicted: keras.metrics.binary_accuracy(y, predicted, threshold),
    }
    return formulas.get(name.replace("_", "").lower())


def _masked_mean(values: Array, mask: Array) -> Array:
    """Returns a mean that leaves out padding, as Keras's own metrics do."""
    if mask is None:
        return ops.mean(values)
    while len(values.shape) > len(mask.shape):
        values = ops.mean(values, axis=-1)
    mask = ops.reshape(ops.cast(mask, values.dtype), ops.shape(values))
    return ops.divide_no_nan(ops.sum(values * mask), ops.sum(mask))

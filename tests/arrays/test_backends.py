"""The contract that every backend keeps. Each line of the registry needs a row in `ROWS`."""

import math
import types
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest

import oscilloscope as osc
from oscilloscope import arrays
from oscilloscope.arrays._arithmetic import add, concatenate, map_values
from oscilloscope.arrays.backends._registry import REGISTRY, backend_of


class Row(NamedTuple):
    make: Callable  # From a NumPy array.
    make_mutable: Callable
    spoil: Callable  # Changes or deletes what `make_mutable` gave.
    compiles: bool = True  # And differentiates.


def numpy_row():
    return Row(lambda x: np.array(x)[()], np.array, lambda x: x.fill(0), compiles=False)


def jax_row():
    import jax

    def donate(x):
        jax.jit(lambda x: x + 1, donate_argnums=0)(x)
        assert x.is_deleted()

    return Row(jax.numpy.array, jax.numpy.array, donate)


def tensorflow_row():
    import tensorflow as tf

    return Row(tf.constant, tf.Variable, lambda x: x.assign(0 * x))


ROWS = {"numpy": numpy_row, "jax": jax_row, "tensorflow": tensorflow_row}
X = np.float32([[1, -2, 3], [4, 0, -6]])
V = np.float32([1, 4, 9])
ODD = np.float32([1, np.nan, -np.inf])
Z = np.complex64([3 + 4j, -1j])


@pytest.fixture(params=[pytest.param(name, marks=[pytest.mark.slow] * (name == "tensorflow")) for name in REGISTRY])
def row(request):
    return ROWS[request.param]()


@pytest.fixture
def backend(row):
    return backend_of(row.make(V))


def assert_equal(found, expected):
    np.testing.assert_equal(arrays.map_arrays(arrays.to_numpy, found), expected)


def test_a_backend_owns_its_arrays_and_nothing_else(row, backend, request):
    assert type(backend).__module__ == REGISTRY[request.node.callspec.params["row"]]
    assert [backend_of(x) for x in (row.make(V[0]), row.make_mutable(V))] == [backend] * 2
    assert not any(map(backend.owns, [1.0, "text", [1.0], None]))
    assert arrays.ops_for({"own": row.make(V), "host": V}) is backend.ops


def test_a_copy_survives_mutation_assignment_and_donation(row):
    tree = {"own": row.make_mutable(V), "scalar": row.make_mutable(V[1]), "host": V.copy(), "note": "kept"}
    copy = arrays.snapshot(tree)
    row.spoil(tree["own"])
    row.spoil(tree["scalar"])
    tree["host"] += 1
    assert_equal(copy, {"own": V, "scalar": 4, "host": V, "note": "kept"})


def test_after_waiting_an_array_is_ready_even_if_it_was_donated(row):
    tree = [row.make(X) * 2, row.make_mutable(V)]
    row.spoil(tree[1])
    arrays.wait(tree)
    assert arrays.is_ready(tree)


@pytest.mark.parametrize(("dtype", "on_host"), [("float16", "float16"), ("int32", "int32"), ("bfloat16", "float32")])
def test_to_host(row, dtype, on_host):
    import ml_dtypes

    found = arrays.to_numpy(row.make(X.astype(getattr(ml_dtypes, dtype, dtype))))
    assert (type(found), found.dtype, found.tolist()) == (np.ndarray, on_host, X.tolist())


def test_new_arrays_reuse_the_program_and_new_fixed_leaves_do_not(row, backend):
    calls = []

    @arrays.jit
    def scale(tree):
        calls.append((tree["by"], backend.is_traced(tree["x"])))
        return {"x": tree["x"] * tree["by"], "note": "kept"}

    before = arrays.compile_seconds()
    results = [scale({"x": row.make(x * V), "by": by}) for x, by in [(1, 2), (5, 2), (5, 3)]]
    assert_equal(results, [{"x": n * V, "note": "kept"} for n in (2, 10, 15)])
    assert calls == ([(2, True), (3, True)] if row.compiles else [(2, False), (2, False), (3, False)])
    assert (arrays.compile_seconds() > before) == row.compiles
    assert backend_of(results[0]["x"]) is backend and not backend.is_traced(results[0]["x"])


def test_jit_keeps_the_order_of_nested_keys_and_applies_prepare(row):
    tree = {"inner": {"b": row.make(V), "a": row.make(2 * V)}}
    assert arrays.jit(lambda tree: "".join(tree["inner"]))(tree) == "ba"
    assert_equal(arrays.jit(lambda x: x + 1, prepare=lambda tree: tree["inner"]["a"])(tree), 2 * V + 1)


def test_a_recorded_value_is_what_it_was_at_the_call(row, backend):
    x = row.make_mutable(V)
    held = backend.hold(backend.check_value(x, "x"))
    [held] = backend.copy([held]) if backend.donates else [held]
    row.spoil(x)
    assert_equal(held, V)


def test_what_cannot_be_recorded_is_refused_by_name(row, backend):
    with pytest.raises(TypeError, match=r"'x' has dtype.*complex64"):
        backend.check_value(row.make(Z), "x")
    if row.compiles:
        with pytest.raises(TypeError, match="'x' is a tracer"):
            arrays.jit(lambda x: osc.Values.of({"x": x}))(row.make(V[0]))
    if backend.donates:
        row.spoil(x := row.make_mutable(V[0]))
        assert not backend.is_plain_scalar(x)
        with pytest.raises(ValueError, match="'x' was deleted"):
            backend.check_value(x, "x")


def test_plain_scalars(row, backend):
    given = [V[0], np.int32(1), np.bool_(True), V[:1], Z[0]]
    assert [bool(backend.is_plain_scalar(row.make(x))) for x in given] == [True, True, True, False, False]


@pytest.mark.parametrize("copy_all", [False, True])
def test_scalars_are_stacked_by_dtype_and_the_rest_is_copied(row, backend, copy_all):
    given = [V[1], V, np.int32(7), V[2]]
    made = list(map(row.make_mutable, given))
    stacks, copies = backend.stack_scalars([backend.hold(backend.check_value(x, "x")) for x in made], copy_all)
    for x in made:
        row.spoil(x)
    assert_equal(stacks, {(0, 3): V[1:], (2,): np.int32([7])})
    assert_equal(copies if copy_all else copies[1], given if copy_all else V)


def test_dense_arithmetic(row, backend):
    x = row.make(X)
    found = [map_values(lambda x: x / 2, x), add(x, X, x), concatenate([x, X[:1]])]
    assert_equal(found, [X / 2, 3 * X, X[[0, 1, 0]]])
    assert {backend_of(x) for x in found} == {backend}


# For each method of `Ops`: a call, whose arguments `a` has converted, and what it must give.
OPS = {
    "abs": (lambda ops, a: [ops.abs(a.x), ops.abs(a.z)], [abs(X), [5, 1]]),
    "arange": (lambda ops, a: ops.arange(ops.size(a.x, 1)), [0, 1, 2]),
    "asarray": (
        lambda ops, a: [ops.asarray(a.v / 2, "int32"), ops.asarray(np.ma.masked_equal(V, 4))],
        [[0, 2, 4], [1, np.nan, 9]],
    ),
    "bincount": (lambda ops, a: ops.bincount([a.rows, a.rows[:1]], 3), [1, 3, 0]),
    "bits": (lambda ops, a: ops.bits(a.x), X.view(np.int32)),
    "by_name": (lambda ops, a: dict(ops.by_name({"b": a.v[1], "a": a.v[2]})), {"b": 4, "a": 9}),
    "by_row": (lambda ops, a: dict(ops.by_row(["a", "b"], ops.sum(a.x, 1))), {"a": 2, "b": -2}),
    "concat": (lambda ops, a: ops.concat([a.x, -a.x], 1), np.hstack([X, -X])),
    "cond": (lambda ops, a: [ops.cond(a.v[0] > n, lambda: a.v, lambda: -a.v) for n in (0, 2)], [V, -V]),
    "conj": (lambda ops, a: [ops.conj(a.z), ops.conj(a.v)], [Z.conj(), V]),
    "count": (lambda ops, a: ops.count([a.x > 0, a.v > 1]), 5),
    "device_memory": (lambda ops, a: ops.device_memory([V]), {}),
    "differentiable": (lambda ops, a: ops.differentiable(V), V),
    "each": (lambda ops, a: ops.each(lambda x, y: ops.sum(x * y), [a.v] * 4 + [a.x], [a.v] * 5), [98] * 4 + [-30]),
    "eigvalsh": (lambda ops, a: ops.eigvalsh(ops.asarray([[2, 1], [1, 2]], "float32")), [1, 3]),
    "exp": (lambda ops, a: ops.exp(a.x / 4), np.exp(X / 4)),
    "floats": (lambda ops, a: [x.dtype.name for x in ops.floats([ops.asarray(V, "float16"), a.rows])], ["float32"] * 2),
    "grad": (lambda ops, a: ops.grad(lambda xs: ops.sum(xs[0] ** 3), [a.v, a.x]), [3 * V**2, 0 * X]),
    "gram": (lambda ops, a: [ops.gram(a.x, 0), ops.gram(a.x, 1)], [X @ X.T] * 2),
    "hvp": (lambda ops, a: ops.hvp(lambda xs: ops.sum(xs[0] ** 3), [a.v], [a.x[0]]), [6 * V * X[0]]),
    "is_complex": (lambda ops, a: [ops.is_complex(a.z), ops.is_complex(a.v)], [True, False]),
    "isfinite": (lambda ops, a: ops.isfinite(a.odd), [True, False, False]),
    "log": (lambda ops, a: ops.log(a.x + 9), np.log(X + 9)),
    "loop": (lambda ops, a: ops.loop(4, lambda i, x: 2 * x + ops.asarray(i, "float32"), a.v), 16 * V + 11),
    "map_rows": (lambda ops, a: ops.map_rows(lambda x, y: {"s": ops.sum(x * y)}, a.x, a.x), {"s": (X * X).sum(1)}),
    "max": (lambda ops, a: [ops.max(a.x), ops.max(a.odd), ops.max(a.v[:0])], [4, np.nan, -math.inf]),
    "maximum": (lambda ops, a: [ops.maximum(a.odd, a.v), ops.maximum(a.v, a.odd)], [[1, np.nan, 9]] * 2),
    "positions": (lambda ops, a: ops.positions(a.x), [[0, 1, 2], [3, 4, 5]]),
    "real": (lambda ops, a: ops.real(a.z), [3, 0]),
    "reshape": (lambda ops, a: ops.reshape(a.x, [ops.size(a.x, 1), -1]), X.reshape(3, 2)),
    "shift_right": (lambda ops, a: ops.shift_right(ops.positions(a.x), 1), [[0, 0, 1], [1, 2, 2]]),
    "size": (lambda ops, a: [ops.size(a.x), ops.size(a.x, 1)], [6, 3]),
    "sqrt": (lambda ops, a: ops.sqrt(a.v), [1, 2, 3]),
    "stack": (lambda ops, a: ops.stack([a.v, -a.v]), [V, -V]),
    "stored": (lambda ops, a: ops.stored(a.v, a.rows), [V, [1, 0, 1]]),
    "sum": (lambda ops, a: [ops.sum(a.v), ops.sum(a.x, 0)], [14, X.sum(0)]),
    "take": (lambda ops, a: ops.take(a.x, a.rows), X[[1, 0, 1]]),
    "transpose": (lambda ops, a: ops.transpose(a.x, [1, 0]), X.T),
    "vmap": (lambda ops, a: ops.vmap(lambda x: [ops.sum(x), -x], a.x), [[2, -2], -X]),
    "where": (lambda ops, a: ops.where(a.x > 0, a.x, 0.0), X.clip(0)),
    "zeros_like": (lambda ops, a: ops.zeros_like(a.x), np.zeros((2, 3))),
}


@pytest.mark.parametrize("method", [name for name in vars(arrays.Ops) if not name.startswith("_")])
def test_operations_give_what_numpy_gives_called_and_compiled(row, backend, method):
    call, expected = OPS[method]
    given = arrays.map_arrays(row.make, {"x": X, "v": V, "odd": ODD, "z": Z, "rows": np.int32([1, 0, 1])})

    def run(given):
        return call(backend.ops, types.SimpleNamespace(**given))

    def rounded(x):
        return np.round(arrays.to_numpy(x) + 0.0, 4) + 0.0  # Adding zero turns −0 into 0.

    if method in ("grad", "hvp") and not row.compiles:
        with pytest.raises(TypeError, match="cannot differentiate"):
            run(given)
        return
    for found in (run(given), arrays.jit(run)(given)):
        np.testing.assert_equal(arrays.map_arrays(rounded, found), arrays.map_arrays(rounded, expected))


def test_masked_arrays_stay_masked_when_joined():
    assert concatenate([np.ma.masked_equal(V, 4), V]).tolist() == [1, None, 9, 1, 4, 9]


@pytest.mark.slow
def test_tensorflows_sparse_and_ragged_tensors_stay_so():
    import tensorflow as tf

    slices = tf.IndexedSlices(tf.constant(X), tf.constant([2, 0]), tf.constant([3, 3]))
    dense = np.stack([X[1], np.zeros(3), X[0]])
    found = [map_values(lambda x: x * 2, slices), add(slices, slices, slices), add(slices, slices, tf.ones((3, 3)))]
    assert [isinstance(x, tf.IndexedSlices) for x in found] == [True, True, False]
    for x, expected in zip(found, [2 * dense, 3 * dense, 2 * dense + 1], strict=True):
        assert arrays.to_numpy(x).tolist() == expected.tolist()
    assert concatenate([tf.ragged.constant([[1], [2, 3]]), tf.ragged.constant([[4]])]).to_list() == [[1], [2, 3], [4]]
    joined = concatenate([tf.sparse.from_dense(X)] * 2)
    assert isinstance(joined, tf.SparseTensor) and arrays.to_numpy(joined).tolist() == X.tolist() * 2

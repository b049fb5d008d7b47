"""Checkpoints: all that was saved comes back, and a file cannot ask for more than its size warrants."""

import dataclasses
import enum
import io
import json
import tracemalloc
import types
import zipfile
from pathlib import Path

import numpy as np
import pytest

import reporters

# Flax 0.10 has no other way to reach a variable's value.
pytestmark = pytest.mark.filterwarnings("ignore:'.value':DeprecationWarning")
CONFIG = {"save_location": ".", "job_name": "job"}


class Phase(enum.Enum):
    WARMUP = 1
    DECAY = 2


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    w: object
    step: object = 0
    extra: object = None


def round_trip(tree, like):
    reporters.save_dict(CONFIG, tree, "saved")
    return reporters.load_dict(CONFIG, "saved", like=like)


@pytest.mark.parametrize(
    ("saved", "fresh"),
    [
        ("relu", "tanh"),
        (0.25, None),
        (None, 0.5),
        (True, False),
        ([0.9, 0.8], []),
        ({"best": (1, 2**70)}, {}),
        (Phase.DECAY, Phase.WARMUP),
        (Path("b"), Path("a")),
        (Checkpoint(3, 4), Checkpoint(0, 0)),
        ({"f": abs, "n": 2}, {"f": abs, "n": 0}),
    ],
    ids=repr,
)
def test_every_field_of_a_dataclass_is_restored(saved, fresh, caplog):
    like = Checkpoint(np.zeros(2), 0, fresh)
    loaded = round_trip(Checkpoint(np.ones(2), 5000, saved), like)
    assert (loaded.w.tolist(), loaded.step, loaded.extra) == ([1, 1], 5000, saved)
    assert (like.step, like.extra, caplog.text) == (0, fresh, "")
    assert reporters.load_dict(CONFIG, "saved")["step"] == 5000


def test_numbers_in_plain_containers_are_restored_and_may_have_become_arrays():
    saved = {"epoch": 3, "state": Checkpoint(np.ones(1), np.int32(7)), "seen": 9}
    loaded = round_trip(saved, {"epoch": 0, "state": Checkpoint(np.zeros(1)), "seen": np.array(0)})
    assert (loaded["epoch"], loaded["state"].step, loaded["seen"]) == (3, 7, 9)


def test_masks_and_arrays_of_other_libraries_are_saved():
    import pandas as pd

    masked = np.ma.masked_array([1, 2], [False, True])
    loaded = round_trip(Checkpoint(masked, 1, pd.Series([3.0])), Checkpoint(np.zeros(2), 0, pd.Series([0.0])))
    assert (loaded.w.tolist(), loaded.extra.tolist()) == ([1, None], [3])
    assert round_trip({"s": pd.Series([4.0])}, None)["s"].tolist() == [4]


def test_what_cannot_be_saved_is_named(caplog):
    with pytest.raises(TypeError, match="SimpleNamespace at 'saved/extra'"):
        round_trip(Checkpoint(np.ones(1), 1, types.SimpleNamespace(w=np.ones(1))), None)
    loaded = round_trip(Checkpoint(np.ones(1), 1, {1}), Checkpoint(np.zeros(1), 0, set()))
    assert (loaded.step, loaded.extra) == (1, set())
    assert "saved without ['extra']" in caplog.text
    assert "does not hold ['extra']" in caplog.text


def test_static_fields_of_flax_and_equinox_are_restored():
    import equinox
    from flax import struct

    class State(struct.PyTreeNode):
        dropout: equinox.nn.Dropout
        w: np.ndarray
        epoch: int = struct.field(pytree_node=False)

    loaded = round_trip(State(equinox.nn.Dropout(0.25), np.ones(1), 8), State(equinox.nn.Dropout(), np.zeros(1), 0))
    assert (loaded.dropout.p, loaded.w.tolist(), loaded.epoch) == (0.25, [1], 8)


def nnx_model(seed):
    from flax import nnx

    class Model(nnx.Module):
        def __init__(self):
            self.a = nnx.Param(np.full(2, seed, np.float32))
            self.b = self.a
            self.mean = nnx.BatchStat(np.full(2, 2 * seed, np.float32))
            self.dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(seed))
            self.epoch = seed
            self.calls = nnx.Variable(seed)

    return Model()


def test_all_of_an_nnx_module_is_restored_not_only_its_parameters(caplog):
    model, like = nnx_model(3), nnx_model(0)
    model.dropout(np.ones(64))
    loaded = round_trip(model, like)
    assert (loaded.a.value.tolist(), loaded.mean.value.tolist(), loaded.b is loaded.a) == ([3, 3], [6, 6], True)
    assert (loaded.epoch, loaded.calls.value, like.epoch, like.calls.value, caplog.text) == (3, 3, 0, 0, "")
    np.testing.assert_array_equal(loaded.dropout(np.ones(64)), model.dropout(np.ones(64)))
    assert all(hasattr(x, "shape") for x in reporters.load_dict(CONFIG, "saved").values())


def npy(array):
    stream = io.BytesIO()
    np.save(stream, array)
    return stream.getvalue()


def write(tree, members, compression=zipfile.ZIP_STORED):
    """An archive in the first format, made without `save_dict`."""
    Path("job").mkdir(exist_ok=True)
    layout = np.frombuffer(json.dumps({"format": 1, "tree": tree}).encode(), np.uint8)
    with zipfile.ZipFile("job/saved.npz", "w", compression) as archive:
        for name, data in {"layout": npy(layout), **members}.items():
            archive.writestr(f"{name}.npy", data)


def array(key="a", narrow=None):
    return {"type": "array", "key": key, "path": "saved", "narrow": narrow}


def test_archives_that_hold_only_arrays_still_load_and_say_what_they_lack(caplog):
    write({"type": "dict", "keys": ["w"], "children": [array()]}, {"a": npy(np.ones(2))})
    loaded = reporters.load_dict(CONFIG, "saved", like=Checkpoint(np.zeros(2), 6))
    assert (loaded.w.tolist(), loaded.step) == ([1, 1], 6)
    assert "does not hold ['step']" in caplog.text
    tied = nnx_model(0)
    del tied.mean, tied.dropout, tied.calls
    write({"type": "dict", "keys": ["a", "b"], "children": [array(), array("b")]}, dict.fromkeys("ab", npy(np.ones(2))))
    assert reporters.load_dict(CONFIG, "saved", like=tied).b.value.tolist() == [1, 1]


def header(shape, descr="<f8"):
    stream = io.BytesIO()
    np.lib.format.write_array_header_1_0(stream, {"descr": descr, "fortran_order": False, "shape": shape})
    return stream.getvalue()


def nested(depth):
    tree = array()
    for _ in range(depth):
        tree = {"type": "list", "children": [tree]}
    return tree


ONE = {"a": npy(np.ones(1))}
EXCESSIVE = {
    "expands": (lambda: write(array(), {"a": npy(np.zeros(2**27, bool))}, zipfile.ZIP_DEFLATED), "100 times"),
    "bzip2": (lambda: write(array(), ONE, zipfile.ZIP_BZIP2), "cannot be checked"),
    "shape": (lambda: write(array(), {"a": header((2**28,))}), "damaged"),
    "dtype": (lambda: write(array(), {"a": header((), "<U500000000")}), "damaged"),
    "empty dtype": (lambda: write(array(narrow="float16"), {"a": header((2**30,), "|V0")}), "damaged"),
    "cast": (lambda: write(array(narrow="U100000000"), ONE), "damaged"),
    "repeats": (lambda: write({"type": "list", "children": [array()] * 999}, {"a": npy(np.ones(10**5))}), "damaged"),
    "deep": (lambda: write(nested(300), ONE), "64 deep"),
    "wide": (lambda: write({"type": "list", "children": [{}] * 10**6}, {}, zipfile.ZIP_DEFLATED), "its tree"),
    "no layout": (lambda: write([], {}), "damaged"),
}


@pytest.mark.parametrize(("make", "message"), EXCESSIVE.values(), ids=EXCESSIVE)
def test_an_archive_that_asks_for_too_much_is_refused_before_it_gets_it(make, message):
    make()
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=message):
            reporters.load_dict(CONFIG, "saved")
        assert tracemalloc.get_traced_memory()[1] < 8 * 2**20
    finally:
        tracemalloc.stop()


def test_what_was_saved_loads_however_large_deep_or_compressible():
    deep = 1
    for _ in range(63):
        deep = [deep]
    records = np.zeros(1, [(f"column_{index}", "f4") for index in range(600)])
    tree = {"zeros": np.zeros(2**26 + 1, bool), "deep": deep, "text": "x" * 2**21, "records": records}
    loaded = round_trip(tree, None)
    assert (loaded["zeros"].size, loaded["deep"], loaded["text"]) == (2**26 + 1, deep, tree["text"])
    assert loaded["records"].dtype == records.dtype
    write(array(), {"a": npy(np.zeros(10**6))}, zipfile.ZIP_DEFLATED)
    assert reporters.load_dict(CONFIG, "saved").size == 10**6

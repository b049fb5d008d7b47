"""The contract for activations, driven as an adapter drives it."""

import numpy as np
import pytest

import measurements
import oscilloscope as osc
from oscilloscope.arrays._tap_sites import Loop, Site
from oscilloscope.arrays._taps import Recording, capture, everything, fill, join
from oscilloscope.arrays._trees import split
from tests.measurements.helpers import FRAMEWORKS, convert, once
from tests.measurements.taps import tapped

NORMS = {
    "l2": lambda x: np.sqrt(np.sum(x**2)),
    "l1": lambda x: np.abs(x).sum(),
    "max": lambda x: np.abs(x).max(),
    "rms": lambda x: np.sqrt(np.mean(x**2)),
}
LAYERS, PARTS = Loop(0, 3), Loop(1, 2, over_parts=True)


def normal(*shape):
    return np.random.default_rng(sum(shape)).normal(size=shape).astype(np.float32)


def site(name, *loops, **options):
    return Site(name, (2,), np.dtype("float32"), loops, **options)


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_tap_that_nothing_watches_returns_its_argument(framework):
    tree = convert(framework, {"a": normal(2), "b": [normal(3), "text"]})
    assert osc.tap("x", tree) is tree
    assert osc.tap("x", tree["a"]) is tree["a"]
    with pytest.raises(TypeError, match="name of a tap"):
        osc.tap(tree["a"], "x")


def test_repeats_are_numbered_in_forward_order():
    two = Loop(0, 2)
    sites = [site("in"), site("h", two), site("m", two), site("h", two), site("h"), site("one", Loop(1, 1))]
    sites += [site("p", PARTS), site("g", is_listed=False), site("g"), Site("text", (), np.dtype("U1"))]
    paths = ["in", "h/0", "m/0", "h/1", "h/2", "m/1", "h/3", "h/4", "one/0", "p", "g/1"]
    assert list(Recording(sites, np.zeros)) == paths


def test_only_what_is_read_is_requested():
    recording = Recording([site("a"), site("b"), site("c", LAYERS), site("d")], np.zeros)
    state = osc.State(1, {"activations": recording})
    assert "a" in recording
    assert split(recording)[1].fill([]) is recording
    measurements.norm("activations", paths="c/1")(state)
    assert state["activations/b"].shape == (2,)
    assert [[function is None for function in wanted] for wanted in recording.requests] == [[], [True], [False], []]


def test_what_cannot_be_had_says_why_when_it_is_asked_for():
    sites = [site("a"), site("b", lost="inside a while loop."), site("c/0"), site("c", Loop(0, 1))]
    requests = everything(sites)
    taps = fill(sites, requests, [capture(wanted, np.float32([3, 4])) for wanted in requests])
    assert once(measurements.norm("activations", paths="a"), {"activations": taps}) == 5
    with pytest.raises(ValueError, match="'b' cannot be had: it is inside a while loop"):
        once(measurements.norm("activations"), {"activations": taps})
    with pytest.raises(ValueError, match="two values"):
        taps["c/0"]
    with pytest.raises(ValueError, match="compiled=True"):
        fill(sites, ((),) * 4, [[]] * 4)["a"]
    with pytest.raises(ValueError, match=r"came or went: \['b', 'c/0'\]"):
        join([taps, fill(sites[:1], requests[:1], [[normal(2)]])])["a"]


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_norms_merge_the_parts_with_their_factors(framework, whole):
    calls = [{"in": normal(n, 5), "block": normal(2, 3, n, 4), "out": normal(n)} for n in (4, 2)]
    shares = [0.75, 0.25]
    expected = {"in": np.concatenate([call["in"] * share for call, share in zip(calls, shares, strict=True)])}
    for layer in range(3):
        parts = [x[layer] * share for call, share in zip(calls, shares, strict=True) for x in call["block"]]
        expected[f"block/{layer}"] = np.concatenate(parts)
    expected["out"] = np.concatenate([call["out"] * share for call, share in zip(calls, shares, strict=True)])
    each = {kind: measurements.norm("activations", True, kind=kind) for kind in NORMS}
    some = {kind: measurements.norm("activations", kind=kind, paths=["in", "block/2"]) for kind in NORMS}
    readers = None if whole else [*each.values(), *some.values()]
    taps = tapped(framework, calls, readers, {"block": (PARTS, LAYERS)}, shares)
    for kind, formula in NORMS.items():
        found = once(each[kind], {"activations": taps})
        assert list(found) == list(expected)
        assert found == pytest.approx({path: formula(x) for path, x in expected.items()}, rel=1e-5)
        together = np.concatenate([expected["in"].ravel(), expected["block/2"].ravel()])
        assert once(some[kind], {"activations": taps}) == pytest.approx(formula(together), rel=1e-5)
    if whole:
        for path, x in expected.items():
            np.testing.assert_allclose(taps[path], x, rtol=1e-6)
    else:
        assert max(np.prod(x.shape) for x in split(taps)[0]) <= 2 * 3 * 3


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_norms_of_taps_neither_overflow_nor_vanish(framework):
    ml_dtypes = pytest.importorskip("ml_dtypes")
    sizes = {"huge": 1e38, "tiny": 1e-36, "zero": 0.0, "half": 6e4, "brain": 2.0**100, "inf": np.inf}
    types = {"half": np.float16, "brain": ml_dtypes.bfloat16}
    call = {name: np.full(64, size, types.get(name, np.float32)) for name, size in sizes.items()}
    empty = {name: np.full_like(x, np.nan) for name, x in call.items()}
    each, some = (
        measurements.norm("activations", True, kind="rms"),
        measurements.norm("activations", paths=["tiny", "zero"]),
    )
    taps = tapped(framework, [call, call, call, empty], [each, some], shares=[1.0, 1.0, 1.0, 0.0])
    assert once(each, {"activations": taps}) == pytest.approx(
        {k: x * 0.75**0.5 for k, x in sizes.items()}, rel=1e-5, abs=0
    )
    assert once(some, {"activations": taps}) == pytest.approx(1e-36 * 192**0.5, rel=1e-5, abs=0)


@pytest.mark.slow
def test_taps_leave_a_graph_with_unknown_dimensions():
    import tensorflow as tf

    from oscilloscope.arrays.backends._tensorflow_graphs import GraphFunction

    sites = [Site("h", (None, 4), tf.float32, (PARTS,))]
    readers = [measurements.norm("activations", kind="rms"), measurements.value("activations")]
    recording = Recording(sites, lambda shape, dtype: tf.compat.v1.placeholder(dtype, shape))
    with tf.__internal__.FuncGraph("recording").as_default():
        for reader in readers:
            reader({"activations": recording})

    def step(x):
        captured = tf.nest.map_structure(
            lambda *xs: tf.stack(xs), *(capture(recording.requests[0], x * n) for n in (1, 2))
        )
        taps = fill(sites, recording.requests, [captured], [tf.constant([1.0, 0.5])])
        return taps, [reader({"activations": taps}) for reader in readers]

    x = normal(3, 4)
    taps, (rms, arrays) = GraphFunction(step, input_signature=[tf.TensorSpec([None, 4])], autograph=False)(x)
    assert float(rms) == pytest.approx(NORMS["rms"](x)) == once(readers[0], {"activations": taps})
    np.testing.assert_allclose(arrays["h"], np.concatenate([x, x]))

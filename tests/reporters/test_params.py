"""Whatever a config holds is stored readably, the same in every process, and never stops a run."""

import collections
import dataclasses
import datetime
import decimal
import enum
import functools
import json
import os
import subprocess
import sys
import threading
import types
from concurrent.futures import Future
from pathlib import Path

import numpy as np
import pytest

import oscilloscope as osc
import reporters


def stored(config):
    """The params of a run, which its saved config, a memory reporter and an event must agree with."""
    memory = reporters.MemoryReporter()
    memory.report_params(config)
    with reporters.start_run("run", params=config, tags=config, mlflow=False) as run:
        run.report_event(1, "configured", config)
        saved = reporters.save_config(config)
    log = reporters.read_run("run")
    assert log.params == memory.params == log.events[0]["details"] == json.loads(saved.read_text())
    assert log.tags == {name: str(value) for name, value in reporters.flatten(log.params).items()}
    assert not log.damaged_lines
    return log.params


def omegaconf_config():
    from omegaconf import OmegaConf

    return OmegaConf.create({"optim": {"lr": 0.1}, "widths": [8, "${oc.decode:'16'}"]})


def ml_collections_config():
    import ml_collections

    return ml_collections.ConfigDict({"optim": {"lr": ml_collections.FieldReference(0.05) * 2}, "widths": (8, 16)})


def pydantic_config():
    import pydantic

    optim = pydantic.create_model("Optim", lr=(float, 0.1), key=(str, pydantic.Field("hidden", exclude=True)))
    return pydantic.create_model("Config", optim=(optim, optim()), widths=(list[int], [8, 16]))()


def attrs_config():
    import attrs

    return attrs.make_class("Config", ["optim", "widths"], slots=True)(attrs.make_class("Optim", ["lr"])(0.1), [8, 16])


class Settings:
    optim = types.SimpleNamespace(lr=0.1)
    widths = (8, 16)


@pytest.mark.parametrize(
    "make",
    [
        omegaconf_config,
        ml_collections_config,
        pydantic_config,
        attrs_config,
        Settings,
        lambda: Settings,
        lambda: types.SimpleNamespace(optim=types.SimpleNamespace(lr=0.1), widths=[8, 16]),
        lambda: collections.namedtuple("Config", "optim widths")({"lr": 0.1}, (8, 16)),
    ],
)
def test_each_kind_of_config(make, caplog):
    assert stored(make()) == {"optim": {"lr": 0.1}, "widths": [8, 16]}
    assert not caplog.records


def test_omegaconfs_missing_values_and_broken_interpolations_stay_as_written():
    from omegaconf import OmegaConf

    written = {"seed": "???", "out": "${nowhere}", "list": ["???", {"a": "${nowhere}"}], "lr": 0.1}
    assert stored(OmegaConf.create(written | {"peak": "${lr}"})) == written | {"peak": 0.1}


def test_absl_flags_parsed_or_not_are_the_programs_own():
    from absl import flags

    values = flags.FlagValues()
    rate = flags.DEFINE_float("rate", 0.1, "", flag_values=values, short_name="r")
    flags.DEFINE_bool("noisy", False, "", values, module_name="absl.logging")
    assert osc.plain_data(values) == {"rate": 0.1}
    values(["train.py", "--rate=0.5"])
    assert stored(values) == osc.plain_data({"rate": rate}) == {"rate": 0.5}


def test_secrets_inside_objects_stay_hidden():
    import pydantic

    client = Schedule()
    client.api_key = client.accessToken = "hunter2"
    assert stored({"key": pydantic.SecretStr("hunter2"), "client": client}) == {
        "key": "*" * 10,
        "client": {"class": named("Schedule"), "peak": 0.1, "api_key": "***", "accessToken": "***"},
    }


def test_a_config_that_cannot_be_read_at_all_stops_nothing(caplog):
    config = type("Broken", (), {"to_dict": lambda self: 1 / 0})()
    assert stored(config) == {"config": "<unreadable: ZeroDivisionError>"}
    assert "could not be read" in caplog.text


class Schedule:
    def __init__(self):
        self.peak, self._calls = 0.1, 0

    def at(self, step):
        return self.peak


def named(item):
    return f"{__name__}.{item}"


ORDINARY = [
    (json.dumps, "json.dumps"),
    (abs, "abs"),
    (lambda x: x, named("<lambda>")),
    (Schedule, named("Schedule")),
    (Schedule(), {"class": named("Schedule"), "peak": 0.1}),
    (Schedule().at, named("Schedule.at")),
    (functools.partial(round, 2.5, ndigits=1), {"function": "round", "args": [2.5], "keywords": {"ndigits": 1}}),
    (json, "json"),
    (object(), "object"),
    (threading.Lock(), "<unlocked _thread.lock object>"),
    (np.random.default_rng(0), "Generator(PCG64)"),
    ((x for x in [1]), "<generator object <genexpr>>"),
    ({"b", "a", 10, 9}, [9, 10, "a", "b"]),
    (collections.deque([1]), [1]),
    (range(10**12), "range(0, 1000000000000)"),
    (b"a\xff", "b'a\\xff'"),
    (datetime.datetime(2020, 1, 2, 3), "2020-01-02T03:00:00"),
    (datetime.timedelta(minutes=90), "1:30:00"),
    (np.datetime64("2020-01-02"), "2020-01-02"),
    (decimal.Decimal("0.10"), "0.10"),
    (1 + 2j, "(1+2j)"),
    (2**127 + 1, "170141183460469231731687303715884105729"),
    (2**64 - 1, 2**64 - 1),
    (np.array(["a", "b"]), ["a", "b"]),
    (np.array([1j]), ["1j"]),
    (np.longdouble(0.5), 0.5),
    (np.ma.masked_array([1, 2], [0, 1]), [1, None]),
    (np.floating, "numpy.floating"),
    (enum.Flag("Parts", "A B")(3), "A|B"),
    ({np.int64(1): 1, 0.5: 2, None: 3, (1, "a"): 4}, {"1": 1, "0.5": 2, "None": 3, "[1, 'a']": 4}),
]


def test_ordinary_values_are_stored_without_a_word(caplog):
    params = stored({str(index): value for index, (value, _) in enumerate(ORDINARY)})
    assert list(params.values()) == [expected for _, expected in ORDINARY]
    assert not caplog.records


def test_another_process_stores_the_same():
    script = f"import oscilloscope, {__name__} as t; print(oscilloscope.plain_data(dict(enumerate(t.ORDINARY))))"
    here = osc.plain_data(dict(enumerate(ORDINARY)))
    for seed in ("1", "2"):
        environment = os.environ | {"PYTHONHASHSEED": seed, "PYTHONPATH": str(Path(__file__).parents[2])}
        assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True) == f"{here}\n"


def cycle():
    items = [1]
    items.append(items)
    return items


def nested(depth, innermost):
    return functools.reduce(lambda inner, _: [inner], range(depth), innermost)


class Unprintable:
    def __repr__(self):
        raise RuntimeError("no")


@dataclasses.dataclass
class Unset:
    late: int = dataclasses.field(init=False)
    early: int = 1


@pytest.mark.parametrize(
    ("make", "expected", "said"),
    [
        (cycle, [1, "<contains itself>"], "'x/1' is left out"),
        (lambda: nested(5000, 1), nested(31, "<nested more than 32 deep>"), "nested more than 32 deep"),
        (lambda: np.broadcast_to(np.float32(0), (10**5, 10**5)), "<float32 array of shape (100000, 100000)>", "'x' is"),
        (lambda: [0] * 2_000_000, "<2,000,000 entries, too many>", "'x' is left out"),
        (lambda: "a\udc80", "a\\udc80", "lone surrogates"),
        (lambda: {"\udc80": 1}, {"\\udc80": 1}, "lone surrogates"),
        (lambda: {"": 1}, {"(empty)": 1}, "empty key"),
        (lambda: {1: "a", "1": "b", "1 (2)": "c"}, {"1": "a", "1 (3)": "b", "1 (2)": "c"}, "renamed '1 (3)'"),
        (Unprintable, "<unreadable: RuntimeError>", "'x' could not be read"),
        (Unset, {"late": "<unreadable: AttributeError>", "early": 1}, "'x/late' could not be read"),
        (Future, "<not computed yet>", "'x' is left out"),
    ],
)
def test_what_is_changed_is_said_once(make, expected, said, caplog):
    with reporters.start_run("first", params={"x": make()}, mlflow=False):
        pass
    [record] = caplog.records
    assert said in record.getMessage()
    assert stored({"x": make(), "lr": 0.1}) == {"x": expected, "lr": 0.1}


def test_long_keys_and_texts_are_shortened_and_stay_distinct(caplog):
    params = stored({"k" * 2000 + "a": "t" * 2**21, "k" * 2000 + "b": 2})
    assert [len(key) for key in params] == [1000, 1000]
    assert len(next(iter(params.values()))) == 2**20
    assert "shortened from 2,001 characters" in caplog.text


@pytest.mark.slow
def test_shared_parts_cannot_multiply_without_end(caplog):
    config = functools.reduce(lambda inner, _: [inner] * 10, range(30), 0)
    assert str(osc.plain_data({"x": config})).count("0") < 5 * 2**20
    assert "too many" in caplog.text


def test_keys_that_flatten_alike_are_all_stored(caplog):
    with reporters.start_run("run", params={"a/b": 1, "a": {"b": 2}}, mlflow=False) as run:
        run.report_params({"c": {"d": 3}, "c/d": 4})
    assert reporters.flatten(reporters.read_run("run").params) == {"a/b": 1, "a/b (2)": 2, "c/d": 3, "c/d (2)": 4}
    assert reporters.flatten({"a.b": 1, "a": {"b": 2}}, ".") == {"a.b": 1, "a.b (2)": 2}
    assert caplog.text.count("Two settings flatten to 'a/b'") == 1


@pytest.mark.parametrize("config", [["a"], "lr=0.1", 3, Path("config.yaml"), len])
def test_what_is_no_config_at_all_is_refused(config):
    with pytest.raises(TypeError, match="Expected a mapping"):
        osc.plain_data(config)


@pytest.mark.slow
@pytest.mark.oldest
def test_the_frameworks_objects():
    import jax
    import jax.numpy as jnp
    import keras
    import optax
    import tensorflow as tf

    deleted = jnp.ones(2)
    deleted.delete()
    params = stored(
        {
            "dtypes": [jnp.bfloat16, tf.float16, jnp.dtype("int8")],
            "arrays": [jnp.array([1.5], "bfloat16"), tf.Variable(2), keras.Variable(3.0), tf.constant("a"), deleted],
            "keys": [jax.random.key(42), jax.random.PRNGKey(42)],
            "activation": jax.nn.relu,
            "optax": optax.adam(0.1),
            "keras": keras.optimizers.SGD(keras.optimizers.schedules.CosineDecay(0.5, 100), momentum=0.9),
            "model": keras.Sequential([keras.Input((1,)), keras.layers.Dense(2), keras.layers.Dense(3)]),
        }
    )
    assert params["dtypes"] == ["bfloat16", "float16", "int8"]
    assert params["arrays"] == [[1.5], 2, 3, "a", "<unreadable: RuntimeError>"]
    assert params["keys"] == [[0, 42], [0, 42]]
    assert params["activation"].endswith(".relu") and all(name.startswith("optax.") for name in params["optax"])
    assert params["keras"]["class"].endswith(".SGD") and params["keras"]["momentum"] == 0.9
    assert params["keras"]["learning_rate"]["config"]["decay_steps"] == 100
    assert [layer["config"].get("units") for layer in params["model"]["layers"]] == [None, 2, 3]
    assert "0x" not in str(params) and "shared_object_id" not in str(params)


@pytest.mark.parametrize(
    "text",
    [
        "docker://ubuntu:22.04@sha256:abc",
        "docker://registry:5000/team/image:v1@sha256:abc",
        "oci://ghcr.io/team/image:v1@sha512:abc",
        "git+ssh://git@github.com:team/repo.git@v1",
        "https://host:8080?email=ada@example.org",
        "https://example.org:8080#ada@home",
        "http://[::1]:80/@ada",
        "http://host:${PORT}/@ada",
        "file://C:/Users/ada@home/data",
        "mongodb://one:27017,two:27017/db?appName=ada@home",
        '{"url":"http://host:80","mail":"ada@example.org"}',
        "hf://models/gpt?eos_token=</s>&use_token=true",
    ],
)
def test_text_without_a_password_is_stored_as_it_is(text):
    assert stored({"text": text}) == {"text": text}


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        ("docker://ada:s3cret@registry/image:v1@sha256:abc", "docker://***@registry/image:v1@sha256:abc"),
        ("git+https://ada:s3cret@github.com/team/repo@v1", "git+https://***@github.com/team/repo@v1"),
        ("http://one:80,http://ada:s3cret@two:80", "http://one:80,http://***@two:80"),
        ("redis://:s3cret@host", "redis://***@host"),
        ("mysql://ada:1234@host/db", "mysql://***@host/db"),
        ("mysql://ada:12#34@host/db", "mysql://***@host/db"),
        ("mysql://ada:p@ss/word@host/db", "mysql://***@host/db"),
        ("mysql://ada:s3cret@[::1]:3306/db", "mysql://***@[::1]:3306/db"),
        ("smtp://ada@example.org:s3cret@host:25", "smtp://***@host:25"),
        ("https://host/x?access_token=trueXyZ&page=2", "https://host/x?access_token=***&page=2"),
    ],
)
def test_a_password_is_hidden_and_nothing_else(text, kept):
    with reporters.start_run("run", params={"text": text}, mlflow=False):
        pass
    assert reporters.read_run("run").params == {"text": kept}

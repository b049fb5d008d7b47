"""The helpers for config-driven scripts."""

import collections
import dataclasses
import json
import os
from pathlib import Path

import numpy as np
import pytest

import oscilloscope as osc
import reporters
from tests.reporters.logs import curve, raw, record

CONFIG = {"save": {"save_location": "out", "job_name": "job"}, "optim": {"lr": 0.1}}


def test_flatten():
    assert reporters.flatten({"a": {"b": (1, 2), "c": {}}, 3: None}) == {"a/b": [1, 2], "a/c": {}, "3": None}
    assert reporters.flatten({"a": {"b": 1}}, ".") == {"a.b": 1}


@pytest.mark.parametrize("directory", ["run", "out/job"])
def test_the_whole_workflow_delivers_each_point_once(directory, capsys):
    store = {}
    with reporters.start_run(directory, mlflow=False) as run, reporters.active_reporter(reporters.MLFlowReporter()):
        reporters.report_params(reporters.flatten(CONFIG))
        reporters.save_config(CONFIG)
        with reporters.build_reporters(CONFIG["save"], store) as reporter:
            reporter.report_all(0, {"loss": 0.625})
        record(run, [1], name="afterwards")
    assert store == {"loss": [{"step": 0, "value": 0.625}]}
    for log in (directory, "out/job"):
        assert [line["step"] for line in raw(log, "values") if "loss" in line["values"]] == [0]
    assert [line["params"]["optim/lr"] for line in raw(directory, "params")] == [0.1]
    assert json.loads(Path("out/job/config.json").read_text()) == CONFIG
    assert "0.625" in "".join(capsys.readouterr())


def test_without_a_folder_or_a_run():
    store = {}
    with reporters.build_reporters({"save_location": None, "job_name": None}, store) as reporter:
        record(reporter, [1])
    assert (list(store), os.listdir()) == (["loss"], [])
    with pytest.raises(ValueError, match="no folder"):
        reporters.save_dict({}, {}, "final")
    with pytest.raises(RuntimeError, match="nowhere to report"):
        reporters.report_params({"a": 1})


def test_a_job_run_again_resumes_as_its_config_says():
    for resume_from, steps in [(None, [0, 1, 2]), (0, [1])]:
        with reporters.build_reporters(CONFIG["save"] | {"resume_from": resume_from}, {}) as reporter:
            record(reporter, steps)
    assert curve("out/job") == {0: 0, 1: 1}


def test_a_job_run_again_from_the_start_is_told_what_to_change_and_loses_nothing():
    def job(lr):
        with reporters.start_run(mlflow=False):
            reporters.save_config(CONFIG | {"lr": lr})
            with reporters.build_reporters(CONFIG["save"], {}) as reporter:
                record(reporter, [0, 1, 2])

    job(1)
    for lr in (2, 2, 3):
        with pytest.raises(osc.ReportRefused, match=r'another "job_name".*"resume_from": 0 beside'):
            job(lr)
    assert curve("out/job") == {0: 0, 1: 1, 2: 2}
    kept = {path.name: json.loads(path.read_text())["lr"] for path in Path("out/job").glob("config*")}
    assert kept == {"config.1.json": 1, "config.2.json": 2, "config.json": 3}


@pytest.mark.parametrize(("directory", "of_run", "of_job"), [("run", 1, None), ("out/job", "last", 1)])
def test_a_run_and_its_job_resume_from_one_step(directory, of_run, of_job):
    with reporters.start_run(directory, mlflow=False), reporters.build_reporters(CONFIG["save"], {}) as reporter:
        record(reporter, range(5))
    with (
        reporters.start_run(directory, mlflow=False, resume_from=of_run),
        reporters.build_reporters(CONFIG["save"] | {"resume_from": of_job}, {}) as reporter,
    ):
        assert reporter.last_step == 1
        record(reporter, [2])
    assert curve(directory) == curve("out/job") == {0: 0, 1: 1, 2: 2}


def test_an_exception_leaves_no_reporter_active():
    outer, inner = reporters.MemoryReporter(), reporters.MemoryReporter()
    with reporters.active_reporter(outer):
        with pytest.raises(OSError), reporters.active_reporter(inner):
            raise OSError
        reporters.report_params({"a": 1})
    assert (outer.params, inner.params) == ({"a": 1}, {})


def test_nested_and_ragged_trees_round_trip():
    ragged = np.empty(2, object)
    ragged[:] = [np.ones((2, 3), "float16"), (np.arange(3), ())]
    tree = {"ragged": ragged, "a/b": [None, "text", 2**70, True, float("inf")], "a": {"b": np.float32(2)}, 3: {}}
    path = reporters.save_dict(CONFIG, tree, "checkpoints/step.1")
    assert path == Path.cwd() / "out/job/checkpoints/step.1.npz"
    loaded = reporters.load_dict(CONFIG, "checkpoints/step.1")
    assert repr(loaded) == repr(tree | {"a": {"b": np.array(2, "float32")}})
    with np.load(path, allow_pickle=False) as archive:
        assert all(archive[key].dtype != object for key in archive)


def test_classes_are_restored_through_a_template():
    state = collections.namedtuple("state", "count moments")
    layer = dataclasses.make_dataclass("layer", ["w", "activation"])
    reporters.save_dict(CONFIG, state(np.array(3), [layer(np.ones(2), abs)]), "final")
    assert reporters.load_dict(CONFIG, "final").count == 3
    loaded = reporters.load_dict(CONFIG, "final", like=state(np.array(0), [layer(np.zeros(2), abs)]))
    assert (type(loaded), loaded.moments[0].w.tolist(), loaded.moments[0].activation) == (state, [1, 1], abs)
    with pytest.raises(ValueError, match="'moments/0/w' has shape"):
        reporters.load_dict(CONFIG, "final", like=state(np.array(0), [layer(np.zeros(5), abs)]))


@pytest.mark.slow
def test_device_arrays_keep_their_dtype():
    import jax.numpy as jnp
    import optax

    params = {"w": jnp.array([1.5, -2], "bfloat16"), "b": jnp.arange(2.0)}
    state = optax.adam(0.1).init(params)
    reporters.save_dict(CONFIG, (params, state), "final")
    loaded, loaded_state = reporters.load_dict(CONFIG, "final", like=(params, state))
    assert (loaded["w"].dtype, loaded["w"].tolist(), loaded["b"].tolist()) == (jnp.bfloat16, [1.5, -2], [0, 1])
    assert type(loaded_state[0]) is optax.ScaleByAdamState


def test_a_checkpoint_goes_to_the_run_and_is_never_ahead_of_its_log():
    with reporters.start_run("run", mlflow=False) as run, reporters.JSONReporter("a.jsonl") as log:
        record(run.plus(log), [1])
        assert reporters.save_dict({}, {"step": 1}, "latest") == run.directory / "latest.npz"
        assert curve("run") == curve("a.jsonl") == {1: 1}


def test_bad_trees_names_and_files():
    path = reporters.save_dict(CONFIG, {"step": 1}, "latest")
    with pytest.raises(TypeError, match="'latest/f' is a set"):
        reporters.save_dict(CONFIG, {"f": {1}}, "latest")
    assert reporters.load_dict(CONFIG, "latest") == {"step": 1}
    os.symlink(Path.cwd(), "out/job/link")
    for name in ("../x", "/tmp/x", "", "link/x"):
        with pytest.raises(ValueError, match="stays inside"):
            reporters.save_dict(CONFIG, {}, name)
    with pytest.raises(ValueError, match="job_name"):
        reporters.save_config({"save_location": "out", "job_name": "../elsewhere"})
    path.write_bytes(path.read_bytes()[:50])
    with pytest.raises(ValueError, match="damaged"):
        reporters.load_dict(CONFIG, "latest")

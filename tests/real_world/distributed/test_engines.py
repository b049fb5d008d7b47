import numpy as np
import pytest

import reporters
from tests.real_world.distributed.jobs import XS, YS, W, assert_accuracies, assert_global_series, assert_own_series
from tests.real_world.distributed.launch import run_job

pytestmark = pytest.mark.slow


def assert_scenarios(directory, names):
    for name in names:
        assert_global_series(directory / name, rtol=3e-2 if name == "float16" else 1e-5)
        [targets] = reporters.read_run(directory / name).series("targets")[1]
        np.testing.assert_array_equal(targets, YS[0])


def assert_jax(directory):
    assert_scenarios(directory, [f"{a}-{b}" for a in ("jit", "shard_map") for b in ("record", "instrument", "scan")])
    assert_accuracies(directory / "accuracy", steps=2)


def assert_tensorflow(directory):
    assert_scenarios(directory, ["even", "uneven", "summed", "float16"])
    assert_accuracies(directory / "accuracy", steps=3)
    assert reporters.read_run(directory / "tokens").series("loss")[1] == pytest.approx([2.6, 2.6])
    assert reporters.read_run(directory / "sparse").series("grad_norm")[1] == pytest.approx([np.hypot(0.5, 0.5)])


def assert_two_processes(directory, codes, printed):
    assert printed.count("wait for each other for ever") == 8
    assert_own_series(directory / "own")
    # The failure ended both processes, and what the chief had recorded is there, once.
    assert "ZeroDivisionError" in printed
    assert len(codes) == 2
    assert 0 not in codes
    assert list(reporters.read_run(directory / "failing").series("loss")[0]) == [1, 2, 3]


@pytest.mark.oldest
def test_jax_on_four_devices(tmp_path):
    codes, printed = run_job("tests.real_world.distributed.jax_devices_job", tmp_path, isolated=False)
    assert codes == [0], printed[-4000:]
    assert_jax(tmp_path)


def test_jax_on_two_processes(tmp_path):
    codes, printed = run_job("tests.real_world.distributed.jax_processes_job", tmp_path, processes=2)
    assert (tmp_path / "failing").exists(), printed[-4000:]
    assert_jax(tmp_path)
    replayed = reporters.read_run(tmp_path / "replayed")
    assert "were not examined: the job has several processes" in replayed.events[-1]["details"]["story"][0]
    params, (x, _) = replayed.incident().arguments().values()
    assert (params["w"][:3].tolist(), x.tolist()) == (W.tolist(), XS[0, :4].tolist())
    assert_two_processes(tmp_path, codes, printed)


@pytest.mark.oldest
def test_mirrored_strategy(tmp_path):
    codes, printed = run_job("tests.real_world.distributed.mirrored_job", tmp_path, isolated=False)
    assert codes == [0], printed[-4000:]
    assert_tensorflow(tmp_path)
    assert reporters.read_run(tmp_path / "table").series("loss")[1] == pytest.approx([0.1])
    assert "Pass `size=`" in printed
    replayed = reporters.read_run(tmp_path / "replayed")
    assert "under a tf.distribute strategy" in replayed.events[-1]["details"]["story"][0]
    assert replayed.incident().arguments()["x"].tolist() == [[1, 1, 1]] * 8


def test_multi_worker_mirrored_strategy(tmp_path):
    codes, printed = run_job("tests.real_world.distributed.multi_worker_job", tmp_path, processes=2)
    assert (tmp_path / "failing").exists(), printed[-4000:]
    assert_tensorflow(tmp_path)
    own = [reporters.read_run(tmp_path / f"own-accumulated/worker-{rank}").series("loss")[1][0] for rank in (0, 1)]
    assert own == pytest.approx([0.1, 0.9])
    assert_two_processes(tmp_path, codes, printed)


def test_parameter_server_values_are_recorded_without_stalling_the_scheduling(tmp_path):
    codes, printed = run_job("tests.real_world.distributed.parameter_server_job", tmp_path)
    assert codes == [0], printed[-4000:]
    assert_global_series(tmp_path / "remote")
    assert list(reporters.read_run(tmp_path / "entry").series("loss")[1]) == [2.5]

"""Many processes, and killed ones, on one store."""

import contextlib
import os
from pathlib import Path

import psutil
import pytest

import reporters
from tests.processes import script, wait_until
from tests.reporters.mlflow.reading import pairs, runs_of

pytestmark = pytest.mark.slow

_TRIAL = """
    trial = int(sys.argv[1])
    print("ready")
    input()
    with reporters.start_run(experiment_name="sweep", params={"trial": trial}) as run:
        for step in range(300):
            run.report(step, "loss", float(1000 * trial + step))
"""


@pytest.mark.parametrize("where", ["fresh file", "server"])
def test_eight_trials_that_create_one_experiment_together_lose_nothing(where, request):
    env = {"MLFLOW_TRACKING_URI": request.getfixturevalue("server")} if where == "server" else {}
    with contextlib.ExitStack() as stack:
        trials = [stack.enter_context(script(_TRIAL, trial, env=env)) for trial in range(8)]
        for trial in trials:
            trial.stdout.readline()
        for trial in trials:
            print(file=trial.stdin, flush=True)
        errors = [trial.communicate(timeout=500)[1] for trial in trials]
    assert [trial.returncode for trial in trials] == [0] * 8, errors
    assert "waiting for MLflow" not in "".join(errors)
    uri = env.get("MLFLOW_TRACKING_URI", f"sqlite:///{Path.cwd()}/mlflow.db")
    held = {int(run.data.params["trial"]): run.info for run in runs_of(uri, "sweep")}
    assert sorted(held) == list(range(8))
    for trial, info in held.items():
        assert info.status == "FINISHED"
        assert pairs(uri, info.run_id) == [(step, 1000 * trial + step) for step in range(300)]


def test_a_kill_while_the_store_is_being_created_leaves_it_usable():
    source = """
        run = reporters.start_run("run")
        run.report(1, "loss", 0.5)
        run.flush()
        print("mlflow" in sys.modules, os.path.exists("mlflow.db"))
        time.sleep(300)
    """
    with script(source, env={"TMPDIR": os.getcwd()}) as job:
        assert job.stdout.readline() == "False False\n"
        [feeder] = psutil.Process(job.pid).children()
        wait_until(lambda: any(file.stat().st_size > 50_000 for file in Path().glob("*/store.draft")))
        job.kill()
        feeder.kill()
    assert not Path("mlflow.db").exists()
    run_id = reporters.sync("run")
    uri = f"sqlite:///{Path.cwd()}/mlflow.db"
    assert pairs(uri, run_id) == [(1, 0.5)]
    assert [run.info.status for run in runs_of(uri, "Default")] == ["KILLED"]


def test_close_gives_up_on_a_store_that_is_no_database(caplog):
    Path("mlflow.db").write_text("not a database, " * 100)
    with reporters.start_run("run", mlflow_timeout=10) as run:
        run.report(1, "loss", 0.5)
    assert "is not a database" in caplog.text
    assert "oscilloscope sync" in caplog.text

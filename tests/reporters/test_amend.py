"""Adding to a run that has ended, and undoing a rewind."""

import contextlib
from pathlib import Path

import numpy as np
import pytest

import measurements
import oscilloscope as osc
import reporters
from tests.reporters.logs import curve, raw, record

LOG = Path("run/log.jsonl")
LOSS = {step: float(step) for step in range(1, 9)}


def start(**options):
    return reporters.start_run("run", mlflow=False, **options)


@pytest.fixture
def trained():
    with start() as run:
        record(run, LOSS)
        run.report_event(7, "spike")
    return reporters.read_run("run")


def test_a_scope_adds_values_at_any_step_and_the_rest_stays(trained):
    with reporters.amend_run("run") as run:
        scope = osc.MetricCallback(reporter=run)
        scope.add_measurement("norm", osc.every(1), measurements.norm("params"))
        for step in (6, 2, 4):
            scope.record(step, {"params": np.array([3.0, 4.0]) * step})
        run.report(9, "loss", 0.5)
    log = reporters.read_run("run")
    assert (curve("run", "norm"), curve("run")) == ({2: 10, 4: 20, 6: 30}, LOSS | {9: 0.5})
    assert (log.events, log.updated, log.name, raw("run", "rewind")) == (trained.events, trained.updated, "run", [])


def test_the_error_for_an_earlier_step_names_it(trained):
    with pytest.raises(osc.ReportRefused, match="amend_run"), start(resume_from="last") as run:
        run.report(2, "accuracy", 0.5)
    assert reporters.read_run("run").status == "finished"
    with pytest.raises(osc.ReportRefused), start(resume_from="last") as run:
        record(run, [9, 2])
    assert reporters.read_run("run").status == "failed"


@pytest.mark.parametrize(("last_step", "rate", "status"), [(5, 0.1, "finished"), (9, 0.5, "killed")])
def test_an_undoing_puts_back_the_params_and_the_status_unless_training_got_further(last_step, rate, status, caplog):
    with start(params={"lr": 0.1}) as run:
        record(run, LOSS)
    with pytest.raises(KeyboardInterrupt), start(resume_from=2, params={"lr": 0.5, "new": 1}) as run:
        record(run, range(3, last_step + 1), lambda step: -step)
        raise KeyboardInterrupt
    reporters.amend_run("run", undo_rewind=2).close()
    log = reporters.read_run("run")
    assert (log.params, log.status) == ({"lr": rate, "new": 1}, status)
    assert ("stay: ['new']" in caplog.text) == (last_step == 5)


@pytest.mark.parametrize("status", ["finished", "failed", "crashed"])
def test_the_status_stays_however_the_amendment_ends(trained, status):
    *lines, end = LOG.read_bytes().splitlines(keepends=True)
    LOG.write_bytes(b"".join(lines) + (end[:20] if status == "crashed" else end.replace(b"finished", status.encode())))
    with contextlib.suppress(KeyError), reporters.amend_run("run"):
        raise KeyError
    assert reporters.read_run("run").status == raw("run")[-1]["status"] == status
    LOG.write_bytes(b"".join(LOG.read_bytes().splitlines(keepends=True)[:-1]))
    assert reporters.read_run("run").status == status


def test_a_point_of_training_is_refused_and_one_of_an_amendment_is_replaced(trained):
    for value in (0.1, 0.2):
        with reporters.amend_run("run") as run:
            with pytest.raises(osc.ReportRefused, match=r"recorded \['loss'\] at step 3"):
                run.report_all(3, {"loss": -1.0, "eval": {"accuracy": value}})
            with pytest.raises(osc.ReportRefused, match="supersedes nothing"):
                run.rewind(3)
    assert (curve("run"), curve("run", "eval/accuracy")) == (LOSS, {3: 0.2})


def test_training_resumes_after_an_amendment(trained):
    with reporters.amend_run("run") as run:
        run.report(2, "accuracy", 0.5)
    with start(resume_from="last") as run:
        assert reporters.read_run("run").status == "running"
        record(run, [9])
    with reporters.amend_run("run") as run, pytest.raises(osc.ReportRefused):
        run.report(9, "loss", 0.0)
    assert (curve("run"), curve("run", "accuracy")) == (LOSS | {9: 9}, {2: 0.5})


def test_a_run_that_is_missing_or_still_training_is_refused():
    with pytest.raises(FileNotFoundError, match="no run"):
        reporters.amend_run("run")
    with start(), pytest.raises(BlockingIOError):
        reporters.amend_run("run")


@pytest.fixture(params=["other names", "the same name"])
def mistaken(trained, request):
    with start(resume_from=2) as run:
        run.report_all(4, {"accuracy": 0.5} | ({"loss": -1.0} if request.param == "the same name" else {}))
        run.report_event(5, "since")
    start(resume_from="last").close()
    assert 8 not in curve("run")


def assert_undone():
    log = reporters.read_run("run")
    assert (curve("run"), curve("run", "accuracy"), log.last_step, log.status) == (LOSS, {4: 0.5}, 8, "finished")
    assert sorted((event["step"], event["name"]) for event in log.events) == [(5, "since"), (7, "spike")]


def test_undoing_a_rewind_brings_its_points_back_once(mistaken, trained):
    for _ in range(2):
        before = len(raw("run", "values"))
        with reporters.amend_run("run", undo_rewind=2) as run:
            assert run.last_step == 8
            with pytest.raises(osc.ReportRefused):
                run.report(6, "loss", 0.0)
        assert_undone()
    assert len(raw("run", "values")) == before


def test_the_first_of_several_rewinds_to_one_step_can_be_undone(trained):
    for last in (5, 3):
        with start(resume_from=2) as run:
            run.report(last, "loss", -1.0)
    for unclear in (2, (2, 3), (2, 0)):
        with pytest.raises(ValueError, match=r"\(2, 1\) brings back steps up to 8; \(2, 2\) brings back steps up to 5"):
            reporters.amend_run("run", undo_rewind=unclear)
    for _ in range(2):
        reporters.amend_run("run", undo_rewind=(2, 1)).close()
        assert curve("run") == LOSS


def test_an_amendment_beyond_the_last_step_warns_once(trained, caplog):
    with reporters.amend_run("run") as run:
        for step in (8, 20, 30):
            run.report(step, "test", 1.0)
    assert [x.getMessage()[:35] for x in caplog.records] == ["Step 20 is beyond the run's last, 8"]


@pytest.mark.parametrize("goes_on", [False, True])
def test_an_amended_point_stands_at_the_time_of_its_step(trained, goes_on):
    with reporters.amend_run("run") as run:
        for step in (4, 8):
            run.report(step, "test", 1.0)
    if goes_on:
        with start(resume_from="last") as run:
            run.report(9, "loss", 0.0)
    log = reporters.read_run("run")
    steps, _, times = log.histories()["loss"]
    frame = reporters.read_runs("run").to_dataframe(["test"], x="time")
    assert frame["seconds"].tolist() == pytest.approx(times[np.isin(steps, (4, 8))] - log.started, abs=1e-6)


def test_an_undoing_that_is_cut_short_anywhere_can_be_redone(mistaken):
    size = LOG.stat().st_size
    reporters.amend_run("run", undo_rewind=2).close()
    content = LOG.read_bytes()
    for cut in range(size, len(content), 37):
        LOG.write_bytes(content[:cut])
        reporters.amend_run("run", undo_rewind=2).close()
        assert_undone()


def test_an_amendment_that_an_undoing_brings_back_can_be_replaced(trained):
    with reporters.amend_run("run") as run:
        run.report(6, "accuracy", 0.1)
    start(resume_from=2).close()
    with reporters.amend_run("run", undo_rewind=2) as run:
        run.report(6, "accuracy", 0.2)
        with pytest.raises(osc.ReportRefused):
            run.report(6, "loss", 0.0)
    assert (curve("run"), curve("run", "accuracy")) == (LOSS, {6: 0.2})


def test_what_an_earlier_rewind_superseded_stays_so(trained):
    with start(resume_from=4) as run:
        record(run, [5, 6], lambda step: -step)
    start(resume_from=0).close()
    reporters.amend_run("run", undo_rewind=0).close()
    assert curve("run") == {1: 1, 2: 2, 3: 3, 4: 4, 5: -5, 6: -6}


def test_a_step_that_was_not_rewound_to_names_those_that_were(mistaken):
    content = LOG.read_bytes()
    with pytest.raises(ValueError, match=r"no rewind to step 4 .* went back to \[2"):
        reporters.amend_run("run", undo_rewind=4)
    assert LOG.read_bytes() == content


def test_an_amendment_can_be_repeated_after_more_training_and_after_an_undoing(mistaken):
    for value, undo in ((0.1, 2), (0.2, 2), (0.3, None)):
        with reporters.amend_run("run", undo_rewind=undo) as run:
            run.report(1, "norm", value)
            with pytest.raises(osc.ReportRefused):
                run.report(8, "loss", 0.0)
        start(resume_from="last").close()
    assert curve("run", "norm") == {1: 0.3}

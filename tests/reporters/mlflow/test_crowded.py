"""Per-layer series hold up nothing else, and can be thinned."""

import itertools
import math
import re
from unittest import mock

import numpy as np
import pytest
from mlflow import MlflowClient

import oscilloscope as osc
import reporters
from reporters._log.scan import Scan
from reporters._mlflow.lanes import MetricPoints
from reporters._mlflow.receipt import Receipt
from reporters._mlflow.senders import MetricSender
from tests.processes import wait_until
from tests.reporters.mlflow.reading import logged, pairs, points

LAYERS = [f"norm/block_{index}" for index in range(20)]


def lanes(path, receipt=None, **options):
    return MetricPoints(Scan(path).advance(), receipt or Receipt(""), pytest.fail, **options)


def drained(lane):
    found = []
    while (batch := lane.peek()) or getattr(lane, "is_behind", False):
        found += batch
        lane.confirm(len(batch))
    return found


def thinned(path, receipt=None, finish=True):
    both = lanes(path, receipt, thins=True)
    drained(both.headline)
    found = drained(both.crowded)
    if finish:
        both.crowded.finish()
    both.note_in(receipt or Receipt(""))
    return found + drained(both.crowded)


def test_which_series_are_crowded():
    headline = ["loss", "grad_norm", "train/loss", "train/top5", "class/accuracy", "epoch/val_loss", "system/cpu"]
    crowded = [f"{stem}{index}" for stem in ("w", "class/c", "train/norm/dense_") for index in range(17)]
    with reporters.JSONReporter("log.jsonl") as log:
        log.report_all(1, dict.fromkeys(crowded + headline, 1.0) | {"per_class": np.ones(17), "few": np.ones(2)})
        log.report_event(1, "alarm/loss/spike")
    both = lanes(log.path)
    assert {key for key, *_ in drained(both.headline)} == {*headline, "few/0", "few/1", "events/alarm/loss/spike"}
    assert [key for key, *_ in drained(both.crowded)] == sorted(crowded + [f"per_class/{at}" for at in range(17)])


def test_thinning_keeps_the_extremes_of_each_stretch_and_what_is_not_finite():
    values = np.random.default_rng(0).normal(size=1000)
    values[700] = math.nan
    with reporters.JSONReporter("log.jsonl") as log:
        for step, value in enumerate(values):
            log.report_all(step, dict.fromkeys(LAYERS, value))
    edges = [*range(64, 128, 4), *range(128, 256, 8), *range(256, 512, 16), *range(512, 1000, 32), 1000]
    stretches = list(itertools.pairwise(edges))
    extremes = {start + pick(values[start:end]) for start, end in stretches for pick in (np.nanargmin, np.nanargmax)}
    kept = [(step, value) for key, value, _, step in thinned(log.path) if key == LAYERS[3]]
    assert [step for step, _ in kept] == sorted({*range(64), *extremes, 700, 999})
    np.testing.assert_array_equal([value for _, value in kept], values[[step for step, _ in kept]])


def test_a_feeder_that_starts_again_thins_in_the_same_way():
    rng, receipt, parts = np.random.default_rng(0), Receipt(""), []
    with reporters.JSONReporter("log.jsonl") as log:
        for step in range(1, 301):
            log.report_all(step, dict.fromkeys(LAYERS, rng.normal()))
            if step in (50, 131, 300):
                log.flush()
                parts += thinned(log.path, receipt, finish=step == 300)
    assert sorted(parts) == sorted(thinned(log.path))


@pytest.mark.parametrize("every", [1, 7])
def test_thinning_keeps_every_step_that_an_alarm_captures(every):
    rng = np.random.default_rng(0)
    with reporters.JSONReporter("log.jsonl") as log:
        scope = osc.MetricCallback(reporter=log)
        scope.add_measurement("loss", osc.every(100), lambda state: state["loss"])
        scope.add_measurement(
            "norm", osc.every(every), lambda state: dict(zip("abcdefghijklmnopq", rng.normal(size=17), strict=True))
        )
        scope.add_alarm("loss", osc.alarms.nonfinite(), before=10, after=25, capture=["norm"])
        for step in range(1, 2001):
            scope.record(step, {"loss": math.nan if step == 1500 else 1.0})
    kept = {step for key, _, _, step in thinned(log.path) if key == "norm/c"}
    assert set(range(1490, 1526)) <= kept and len(kept & set(range(1000, 1400))) < 35


def test_a_refused_key_stays_in_the_receipt_if_the_log_is_edited_while_it_is_tried_again():
    with reporters.JSONReporter("log.jsonl") as log:
        log.report(1, "loss", 0.5)
    remote = mock.MagicMock(scan=Scan(log.path).advance(), receipt=Receipt("", refused=["loss"]))
    sender = MetricSender(remote, MetricPoints(remote.scan, remote.receipt, pytest.fail))
    sender.send(finishing=True)
    log.path.write_bytes(log.path.read_bytes().replace(b"0.5", b"0.25"))
    sender.send(finishing=True)
    assert remote.receipt.refused == ["loss"]


@pytest.mark.slow
@pytest.mark.parametrize("where", ["store", "file_store"])
def test_sync_fills_in_what_was_thinned_and_each_point_is_there_once(where, request):
    uri, rng = request.getfixturevalue(where), np.random.default_rng(0)
    for first in (1, 101):
        thinning = {"mlflow_thinning": True} if first == 1 else {}
        with reporters.start_run("run", tracking_uri=uri, resume_from="last", **thinning) as run:
            for step in range(first, first + 100):
                run.report_all(step, dict.fromkeys(["loss", *LAYERS], rng.normal()))
    held, whole = points(uri, run.mlflow_run_id, LAYERS[0]), logged("run", LAYERS[0])
    assert points(uri, run.mlflow_run_id) == logged("run")
    assert len(set(held)) == len(held) < 130 and set(held) < set(whole) and held[-1] == whole[-1]
    reporters.sync("run", uri)
    assert all(points(uri, run.mlflow_run_id, name) == logged("run", name) for name in LAYERS[::19])


@pytest.mark.slow
def test_the_loss_events_and_status_pass_a_backlog_and_close_shows_the_time_left(proxy, server, capfd):
    client, seen = MlflowClient(server), []

    def is_ahead_of_the_layers():
        held = client.get_run(run_id)
        return held.info.status == "FINISHED" and len(points(server, run_id, LAYERS[-1])) < 600

    def watch(path, body):
        if path.endswith("log-batch") and b"norm/" in body:
            seen.append((is_ahead_of_the_layers(), len(set(re.findall(rb"norm/block_\d+", body)))))

    with reporters.start_run("run", tracking_uri=proxy.url, mlflow_timeout=60) as run:
        run_id, proxy.delay, proxy.rule = run.mlflow_run_id, 0.5, watch
        for step in range(1, 601):
            run.report_all(step, dict.fromkeys(["loss", *LAYERS], float(step)))
        run.report_event(600, "spike")
        wait_until(lambda: {"loss": 600, "events/spike": 600}.items() <= client.get_run(run_id).data.metrics.items())
        assert len(points(server, run_id, LAYERS[9])) < 600
    assert any(is_ahead for is_ahead, _ in seen) and np.median([keys for _, keys in seen]) <= 5
    assert all(pairs(server, run_id, name) == [(step, step) for step in range(1, 601)] for name in LAYERS[::19])
    assert re.search(r"points to go, about 0:\d\d:\d\d left", capfd.readouterr().err)

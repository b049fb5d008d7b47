"""A run's saved view, the link to it, and the alarms in its description."""

import base64
import json
import os
import re
import zlib

import pytest
from mlflow import MlflowClient

import reporters
from reporters._mlflow.description import with_alarms
from reporters._mlflow.layout import sections_of
from reporters._mlflow.saved_view import view_tag, view_text
from reporters._mlflow.view_sender import MAX_VIEWS
from tests.processes import wait_until
from tests.reporters.logs import record

PREFIX, NOTE = "mlflow.sharedViewState.", "mlflow.note.content"


def state_of(text):
    return json.loads(zlib.decompress(base64.b64decode(text.removeprefix("deflate;"))))


def views(uri, run_id):
    client = MlflowClient(uri)
    tags = client.get_experiment(client.get_run(run_id).info.experiment_id).tags
    return {key.removeprefix(PREFIX): text for key, text in tags.items() if key.startswith(PREFIX)}


def test_loss_and_validation_come_first_and_each_quantity_has_one_chart():
    layers = [f"dense_{i}/{weight}" for i in range(3) for weight in ("kernel", "bias")]
    statistics = ["count", "nonfinite", "min", "max", "mean", "std"]
    by_layer = {name: [f"{name}/{x}" for x in layers] for name in ("layer_grad_norm", "layer_dead_units", "ema/norm")}
    keys = ["learning_rate", "loss_scale", *(key for group in by_layer.values() for key in group)]
    keys += [f"weights/{layer}/{x}" for layer in layers for x in statistics]
    keys += ["epoch/number", "epoch/accuracy", "epoch/val_accuracy", "epoch/val_loss", "loss", "d_loss"]
    found = sections_of([*keys, "system/cpu_percent", "events/alarm/loss/nonfinite"])
    assert {name: [tuple(chart) for chart in charts] for name, charts in found.items()} == {
        "Loss and validation": [
            ("loss", ["epoch/val_loss", "loss"]),
            ("d_loss", ["d_loss"]),
            ("accuracy", ["epoch/accuracy", "epoch/val_accuracy"]),
        ],
        "Layers": [*by_layer.items(), ("weights: std", [f"weights/{layer}/std" for layer in layers])],
        "Training": [("learning_rate", ["learning_rate"]), ("loss_scale", ["loss_scale"])],
    }
    assert list(found) == ["Loss and validation", "Layers", "Training"]


@pytest.mark.parametrize("name", [lambda i: f"block_{i}/kernel", lambda i: os.urandom(100).hex()])
def test_the_view_of_a_large_model_fits_in_a_tag_and_says_what_it_leaves_out(name):
    keys = ["loss", *(f"layer_{x}_norm/{name(i)}" for x in ("grad", "param", "update") for i in range(3000))]
    text = view_text("abc", keys, {})
    loss, first, *_ = state_of(text)["compareRunCharts"]
    assert len(text) <= 5000 and loss["selectedMetricKeys"] == ["loss"]
    assert first["displayName"] == "layer_grad_norm (24 of 3,000)"
    assert first["selectedMetricKeys"][::23] == [keys[1], keys[3000]]


@pytest.mark.slow
@pytest.mark.oldest
def test_the_end_of_a_run_links_to_its_view_and_a_view_saved_over_stays(server, capfd):
    with reporters.start_run("run", tracking_uri=server, experiment_name="viewed") as run:
        record(run, [1, 2])
    link = re.search(r"The run's charts: (\S+)", capfd.readouterr().err)[1]
    client, run_id = MlflowClient(server), run.mlflow_run_id
    experiment = client.get_experiment_by_name("viewed")
    [(key, text)] = views(server, run_id).items()
    assert link.startswith(f"{server}/#/experiments/{experiment.experiment_id}/runs?") and link.endswith(f"Key={key}")
    assert state_of(text)["searchFilter"] == f"attributes.run_id = '{run_id}'"
    assert experiment.tags["mlflow.experimentKind"] == "custom_model_development"

    own = {key: "deflate;" + base64.b64encode(zlib.compress(b'{"searchFilter":""}')).decode(), "mine": "{}"}
    for name, text in own.items():
        client.set_experiment_tag(experiment.experiment_id, PREFIX + name, text)
    with reporters.start_run("run", resume_from="last") as run:
        run.report(3, "val_loss", 1.0)
    assert views(server, run_id) == own and link in capfd.readouterr().err


@pytest.mark.slow
def test_a_server_that_takes_no_view_gives_the_runs_own_page_without_a_word(proxy, capfd, caplog):
    proxy.rule = lambda path, body: 404 if "set-experiment-tag" in path else None
    with reporters.start_run("run", tracking_uri=proxy.url) as run:
        record(run, [1, 2])
    assert f"/runs/{run.mlflow_run_id}/model-metrics" in capfd.readouterr().err
    assert "MLflow" not in caplog.text


@pytest.mark.slow
def test_only_the_latest_runs_keep_their_views_and_a_local_store_gives_the_command(store, capfd):
    client = MlflowClient(store)
    old = [view_tag(f"run{index}", index) for index in range(MAX_VIEWS + 1)]
    for tag in old:
        client.set_experiment_tag("0", tag, "{}" if tag == old[0] else view_text("run", ["loss"], {}))
    with reporters.start_run("my run", tracking_uri=store) as run:
        record(run, [1])
    kept = {PREFIX + key for key in views(store, run.mlflow_run_id)}
    assert (set(old) - kept, len(kept - set(old))) == ({old[1]}, 1)
    assert f"The run's charts: oscilloscope ui '{run.directory}'" in capfd.readouterr().err


def alarms(*steps, name="loss/nonfinite"):
    return [{"step": step, "name": f"alarm/{name}"} for step in steps]


def test_the_list_of_alarms_replaces_only_itself():
    once = with_alarms("My *notes*.\n- an item", alarms(1200))
    assert once == "My *notes*.\n- an item\n\n**Alarms fired in this run.**\n\n- `loss/nonfinite` at step 1,200, once."
    twice = with_alarms(once + "\n\nMore.", alarms(1200, 7) + alarms(9, name="`<b>\n"))
    assert twice.splitlines()[-2:] == [
        "- `loss/nonfinite` at step 7, the first of 2 times.",
        "- `` `<b>\\n `` at step 9, once.",
    ]
    assert with_alarms(twice, [{"step": 1, "name": "saved"}]) == "My *notes*.\n- an item\n\nMore."
    assert "`critic/alarm/loss/spike`" in with_alarms("", [{"step": 1, "name": "critic/alarm/loss/spike"}])
    many = with_alarms("", [alarm for index in range(500) for alarm in alarms(index, name="x" * 200 + str(index))])
    assert many.endswith("- And 490 more.") and with_alarms(many, []) == ""


@pytest.mark.slow
def test_a_run_with_alarms_says_so_after_what_the_user_wrote(store):
    client = MlflowClient(store)
    with reporters.start_run("run", tracking_uri=store, tags={NOTE: "Given."}) as run:
        run_id = run.mlflow_run_id
        run.report_event(5, "alarm/loss/nonfinite")
        wait_until(lambda: "step 5, once" in client.get_run(run_id).data.tags.get(NOTE, ""))
        client.set_tag(run_id, NOTE, client.get_run(run_id).data.tags[NOTE].replace("Given", "Edited"))
        run.report_event(90, "alarm/loss/nonfinite")
    expected = "Edited.\n\n**Alarms fired in this run.**\n\n- `loss/nonfinite` at step 5, the first of 2 times."
    assert client.get_run(run_id).data.tags[NOTE] == expected
    reporters.sync("run", store)
    assert client.get_run(run_id).data.tags[NOTE] == expected

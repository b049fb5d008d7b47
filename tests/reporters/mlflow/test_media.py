"""Images, audio, tables and text as MLflow's artifacts."""

import csv
import io
import os
import re
from pathlib import Path

import mlflow
import numpy as np
import PIL.Image
import pytest
from mlflow import MlflowClient

import oscilloscope as osc
import reporters
from reporters._mlflow.media_files import MediaFiles
from reporters._mlflow.previews import chart_png, preview_png
from tests.processes import wait_until
from tests.reporters.mlflow.reading import pairs


def grey(level, caption=None):
    return osc.Image(np.full((2, 3), level, np.uint8), caption)


def pixels(content):
    return np.asarray(PIL.Image.open(io.BytesIO(content)))


def artifacts(uri, run_id, tmp_path):
    mlflow.set_tracking_uri(uri)
    (folder := tmp_path / os.urandom(4).hex()).mkdir()
    root = Path(MlflowClient(uri).download_artifacts(run_id, "", str(folder)))
    return {file.relative_to(root).as_posix(): file.read_bytes() for file in root.rglob("*") if file.is_file()}


def levels(files, key="picture"):
    """The step and the level of each whole image, whose name is read as the dashboard reads it."""
    found = (
        (re.fullmatch(rf"images/{key}\+step\+(\d+)\+timestamp\+\d+\+\w+\.png", path), x) for path, x in files.items()
    )
    return sorted((int(match[1]), pixels(content).max()) for match, content in found if match)


@pytest.mark.slow
@pytest.mark.oldest
@pytest.mark.parametrize("where", ["store", "server"])
def test_each_arrives_by_step_and_once_however_often_it_is_sent(where, request, tmp_path, caplog):
    uri, sound = request.getfixturevalue(where), osc.Audio(np.int16([0, 5]), 8000)
    with reporters.start_run("run", tracking_uri=uri) as run:
        for step in range(1, 31):
            run.report_all(step, {"val": {"picture": grey(step)}, "sample": f"<b>{step}"})
        run.report_all(2, {"val": {"picture": grey(99, "again")}, "sound": sound, "../up": grey(1)})
        run.report(3, "rows", [{"x": -1.5, "note": '=1+1, "é"'}, {"x": None, "note": "a\nb"}])
        run.report(3, "curve", osc.Table({"x": [0, 1], "y": [1, 2]}, chart="line"))
    run_id = run.mlflow_run_id
    files = artifacts(uri, run_id, tmp_path)
    assert levels(files, "val.picture") == [(step, 99 if step == 2 else step) for step in range(1, 31)]
    assert sum(path.startswith("images/") for path in files) == 2 * (30 + 2)
    assert files["text/sample/from-step-00000001.txt"].decode() == "".join(
        f"[step {step}]\n<b>{step}\n\n" for step in range(1, 31)
    )
    assert files["captions/val/picture/from-step-00000002.txt"] == b"[step 2]\nagain\n\n"
    assert files["audio/sound/step-00000002.wav"] == sound.to_bytes()
    rows = list(csv.reader(io.StringIO(files["tables/rows/step-00000003.csv"].decode())))
    assert rows == [["x", "note"], ["-1.5", '\'=1+1, "é"'], ["", "a\nb"]]
    assert len(levels(files, "curve")) == 1
    assert MlflowClient(uri).get_run(run_id).data.tags["mlflow.loggedImages"] == "True"
    assert "MLflow" not in caplog.text

    os.remove("run/log.mlflow.json")
    assert reporters.sync("run", uri) == run_id
    assert artifacts(uri, run_id, tmp_path) == files


@pytest.mark.slow
def test_a_superseded_picture_is_not_in_the_run_that_goes_on(store, tmp_path):
    with reporters.start_run("run", tracking_uri=store) as first:
        for step in (1, 2, 3):
            first.report_all(step, {"picture": grey(step), "sample": str(step)})
    with reporters.start_run("run", tracking_uri=store, resume_from=1) as second:
        second.report(2, "picture", grey(20))
    files = artifacts(store, second.mlflow_run_id, tmp_path)
    assert second.mlflow_run_id != first.mlflow_run_id
    assert (levels(files), files["text/sample/from-step-00000001.txt"]) == ([(1, 1), (2, 20)], b"[step 1]\n1\n\n")


@pytest.mark.slow
def test_uploads_outlast_an_outage_and_a_refusal_and_are_not_repeated(server, proxy, tmp_path, caplog):
    uploads, status = [], 503

    def rule(path, body):
        if "/images/" not in path:
            return None
        uploads.append(path)
        return status

    proxy.rule = rule
    with reporters.start_run("run", tracking_uri=proxy.url, experiment_name="served") as run:
        run.report_all(1, {"loss": 1.0, "picture": grey(1)})
        wait_until(lambda: len(uploads) > 1 and pairs(server, run.mlflow_run_id) == [(1, 1.0)])
        status = 403
        run.report(2, "picture", grey(2))
    assert caplog.text.count("refuses the artifact") == 1
    status = None
    reporters.sync("run")
    assert levels(artifacts(server, run.mlflow_run_id, tmp_path)) == [(1, 1), (2, 2)]
    uploads.clear()
    reporters.sync("run")
    assert uploads == []


@pytest.mark.slow
def test_a_picture_that_always_meets_an_outage_holds_up_no_other_nor_the_end(server, proxy, tmp_path, caplog):
    proxy.rule = lambda path, body: 504 if "unlucky" in path else None
    with reporters.start_run("run", tracking_uri=proxy.url, experiment_name="served", mlflow_timeout=3) as run:
        run.report(1, "unlucky", osc.Image(np.zeros((2000, 2000, 3), np.uint8)))
        for step in range(1, 31):
            run.report(step, "picture", grey(step))
    assert len(levels(artifacts(server, reporters.read_run("run").mlflow_run_id, tmp_path))) == 30
    assert "oscilloscope sync" in caplog.text


@pytest.mark.slow
def test_a_damaged_file_costs_only_itself_until_it_is_put_back(store, tmp_path, caplog):
    with reporters.start_run("run", mlflow=False) as run:
        for step in (1, 2):
            run.report(step, "picture", grey(step))
    file = reporters.read_run("run").series("picture")[1][0].path
    file.write_bytes(b"other")
    assert levels(artifacts(store, reporters.sync("run", store), tmp_path)) == [(2, 2)]
    assert caplog.text.count("is damaged") == 1
    file.write_bytes(grey(1).to_bytes())
    assert levels(artifacts(store, reporters.sync("run", store), tmp_path)) == [(1, 1), (2, 2)]


def test_text_on_every_step_takes_few_files_and_loses_none():
    names = MediaFiles()
    files = {f.path: f for step in [*range(2500), 0] for f in names.of("note", step, f"at {step}")}
    texts = [re.findall(r"^at (\d+)$", file.content().decode(), re.M) for file in files.values()]
    assert [len(page) for page in texts] == [1000, 1000, 501]
    assert {int(step) for page in texts for step in page} == set(range(2500))


def test_any_name_gets_a_path_of_its_own_that_a_disk_can_hold():
    names, odd = MediaFiles(), ["a/b", "a.b", "A/b", "a+step+1", "50%", "../a", "é" * 240, "é" * 241]
    paths = [file.path for name in odd for file in names.of(name, 2**63 - 1, grey(1))]
    assert len({path.lower() for path in paths}) == 2 * len(odd)
    for folder, file in (path.split("/") for path in paths):
        assert (folder, file.split("+")[1], "%" in file) == ("images", "step", False) and len(file.encode()) < 256


@pytest.mark.parametrize("shape", [(1, 1), (3, 5000, 3), (7, 8, 8, 1), (1024, 2, 2, 4)])
def test_a_preview_fills_a_card_and_keeps_the_colour(shape):
    caption = ["<b> $x é\n" * 30] * shape[0] if len(shape) == 4 else "word " * 1000
    preview = pixels(preview_png(osc.Image(np.full(shape, 255 if shape[-1] == 4 else 90, np.uint8), caption)))
    assert 490 <= preview.shape[1] == preview.shape[0] <= 700
    assert preview[0, len(preview) // 2].tolist() == [255 if shape[-1] == 4 else 90] * 3


@pytest.mark.slow
@pytest.mark.parametrize("chart", ["line", "heatmap"])
@pytest.mark.parametrize("cells", [[], [None, np.inf, np.nan], [1e308, -1e308, True]])
def test_any_table_that_asks_for_a_chart_gets_one(chart, cells):
    assert pixels(chart_png(osc.Table({"$\\bad{$": cells, "<y>": cells}, chart=chart))).shape[:2] == (512, 512)

"""Images, audio and tables in the log: their files, and the promises that cover other values too."""

import io
import json
import shutil
import subprocess
import sys
import threading
import wave
from pathlib import Path

import numpy as np
import PIL.Image
import pytest

import oscilloscope as osc
import reporters
from tests.reporters.logs import curve, raw

FIXTURES = Path(__file__).parents[2] / "fixtures"


def grey(level):
    return osc.Image(np.full((2, 3), level, np.uint8))


def levels(path, name="picture"):
    steps, images = reporters.read_run(path).series(name)
    return {step: np.asarray(image).max() for step, image in zip(steps.tolist(), images, strict=True)}


def start(**options):
    return reporters.start_run(directory="run", mlflow=False, **options)


def test_the_files_are_png_wav_and_json_that_other_programs_read():
    batch = np.arange(3 * 2 * 2, dtype=np.uint8).reshape(3, 2, 2, 1)
    stereo = np.int16([[0, -32768], [16384, 32767]])
    with start() as run:
        run.report_all(1, {"a": osc.Image(batch), "b": osc.Audio(stereo, 8000), "c": [{"x": 1, "y": np.nan}]})
    image, audio, table = (reporters.read_run("run").series(name)[1][0] for name in "abc")
    assert {value.path.parent for value in (image, audio, table)} == {Path("run/media").resolve()}
    grid = np.asarray(PIL.Image.open(image.path))
    assert grid.shape == (6, 6)
    np.testing.assert_array_equal([grid[:2, :2], grid[:2, 4:], grid[4:, :2]], batch[..., 0])
    np.testing.assert_array_equal(image, batch)
    with wave.open(io.BytesIO(audio.to_bytes())) as sound:
        assert (sound.getnchannels(), sound.getframerate(), sound.readframes(9)) == (2, 8000, stereo.tobytes())
    np.testing.assert_array_equal(audio.samples, stereo / 32768)
    assert json.loads(table.path.read_text()) == {"columns": ["x", "y"], "data": [[1, {"$float": "NaN"}]]}


def test_a_file_is_read_only_when_asked_for_and_its_damage_costs_nothing_else():
    with start() as run:
        for step in (1, 2, 3):
            run.report_all(step, {"loss": step / 2, "picture": grey(step)})
    missing, damaged, whole = reporters.read_run("run").series("picture")[1]
    missing.path.unlink()
    damaged.path.write_bytes(whole.to_bytes())
    assert [image.shape for image in reporters.read_run("run").series("picture")[1]] == [(2, 3)] * 3
    assert curve("run") == {1: 0.5, 2: 1.0, 3: 1.5}
    assert reporters.read_run("run").to_dataframe().shape == (3, 2)
    with pytest.raises(FileNotFoundError):
        np.asarray(missing)
    with pytest.raises(OSError, match="is damaged"):
        np.asarray(damaged)
    assert whole.pixels.tolist() == [[3] * 3] * 2


def test_encoding_is_off_the_training_thread(monkeypatch):
    threads, save = [], PIL.Image.Image.save
    monkeypatch.setattr(PIL.Image.Image, "save", lambda *x: (threads.append(threading.current_thread()), save(*x)))
    with start() as run:
        run.report(1, "picture", grey(1))
    assert len(threads) == 1 and threads != [threading.current_thread()]


def test_a_rewind_supersedes_pictures_and_a_moved_run_keeps_them():
    with start() as run:
        for step in (1, 2, 3):
            run.report(step, "picture", grey(step))
    with start(resume_from=1) as run:
        run.report(2, "picture", grey(1))
    Path("run").rename("moved")
    assert levels("moved") == {1: 1, 2: 1}
    assert len(list(Path("moved/media").iterdir())) == 3


def test_two_logs_in_one_folder_and_a_value_copied_between_them():
    with reporters.JSONReporter("a.jsonl") as log:
        log.report(1, "picture", grey(7))
    with reporters.JSONReporter("b.jsonl") as log:
        log.report(5, "picture", reporters.read_run("a.jsonl").series("picture")[1][0])
    shutil.rmtree("a.jsonl.media")
    assert levels("b.jsonl") == {5: 7}


def test_files_that_cannot_be_written_wait_and_hold_up_no_number(caplog):
    with start() as run:
        Path("run/media").touch()
        for step in (1, 2, 3):
            run.report_all(step, {"loss": 1.0, "picture": grey(step)})
        run.flush()
        assert reporters.read_run("run").names == ["loss"]
        run.rewind(2)
        run.flush()
        Path("run/media").unlink()
    assert levels("run") == {1: 1, 2: 2}
    assert caplog.text.count("CANNOT WRITE") == 1


def test_files_that_are_never_written_are_counted():
    with start() as run:
        Path("run/media").touch()
        run.report_all(1, {"loss": 1.0, "picture": grey(1)})
    assert (run.dropped, reporters.read_run("run").dropped, curve("run")) == (1, 1, {1: 1.0})


@pytest.mark.parametrize("file", ["../{}.png", "/etc/{}.png", "media/../../{}.png", "media/{}.wav", "media/x.png"])
def test_a_line_that_names_a_file_elsewhere_is_damaged(file):
    with start() as run:
        run.report(1, "picture", grey(1))
    named, log = raw("run", "values")[0]["values"]["picture"]["$image"]["file"], Path("run/log.jsonl")
    log.write_text(log.read_text().replace(named, file.format(Path(named).stem)))
    assert (reporters.read_run("run").names, len(reporters.read_run("run").damaged_lines)) == ([], 1)


def test_a_run_in_format_1_resumes_and_only_lines_with_files_are_in_format_2():
    shutil.copytree(FIXTURES / "run-format-1", "run")
    before, losses = Path("run/log.jsonl").read_bytes(), curve("run")
    with start(resume_from="last") as run:
        run.report(100, "loss", np.nan)
        run.report(101, "picture", grey(9))
    assert Path("run/log.jsonl").read_bytes().startswith(before)
    assert curve("run") == pytest.approx(losses | {100: np.nan}, nan_ok=True)
    assert levels("run") == {101: 9}
    assert [record["step"] for record in raw("run") if record.get("format", 1) != 1] == [101]


def test_the_fixture_of_format_2_opens():
    run = reporters.read_run(FIXTURES / "run-format-2")
    assert (run.names, run.damaged_lines) == (["loss", "picture", "batch", "sound", "table"], [])
    assert levels(run.path) == {1: 10, 2: 21}
    batch, sound, table = (run.series(name)[1][0] for name in run.names[2:])
    np.testing.assert_array_equal(batch, np.arange(3 * 2 * 2 * 4).reshape(3, 2, 2, 4))
    assert batch.caption == ["a", "<b>", "é"]
    assert (sound.rate, sound.samples.tolist()) == (8000, [0, 0.5, -1])
    assert (table.chart, table.columns) == ("line", {"x": [0, 1], "y": [0.5, np.inf], "note": ["a", None]})


@pytest.mark.slow
def test_after_a_kill_every_picture_in_the_log_is_whole_and_a_resume_adds_each_once():
    script = """
import itertools, numpy as np, oscilloscope as osc, reporters
run = reporters.start_run("run", mlflow=False)
for step in itertools.count(1):
    run.report_all(step, {"loss": 1.0, "picture": osc.Image(np.full((200, 200), step % 256, np.uint8))})
    if step == 20:
        run.flush()
    elif step == 500:
        print(flush=True)
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.kill()
    kept = levels("run")
    assert kept == {step: step % 256 for step in curve("run")} and len(kept) >= 20
    with start(resume_from=10) as run:
        run.report(11, "picture", grey(0))
    assert levels("run") == {step: step for step in range(1, 11)} | {11: 0}
    # An empty one that is under a second old may be a live writer's, and is left for a later resume.
    assert not [path for path in Path("run/media").glob(".*") if path.stat().st_size]

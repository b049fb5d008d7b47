"""Runs that are written to a URL, resumed from it on other machines, and read from it."""

import json
import shutil
import signal
import time
from pathlib import Path

import fsspec
import numpy as np
import pytest

import oscilloscope as osc
import reporters
from oscilloscope._util.logging import messenger
from oscilloscope.cli import main
from reporters._bucket import head, session, uploader
from tests.processes import run_script, script, wait_until
from tests.reporters.bucket.conftest import SECRET
from tests.reporters.logs import curve, record

PIXELS = np.arange(12, dtype=np.uint8).reshape(2, 2, 3)


def start(url, **options):
    return reporters.start_run(url, mlflow=False, **options)


def steps(first, last, sign=1):
    return {step: sign * step for step in range(first, last + 1)}


def objects(url):
    fs, root = fsspec.core.url_to_fs(url)
    fs.invalidate_cache()
    return {path.removeprefix(root): fs.cat_file(path) for path in fs.find(root)}


def errors(caplog):
    messenger.wait()
    return [x.getMessage() for x in caplog.records if x.levelname == "ERROR"]


def test_another_machine_resumes_from_the_url_alone(bucket, machine, capsys):
    url, config = f"{bucket}/job", {"save_location": bucket, "job_name": "job"}
    Path("notes.txt").write_text("é")
    with start(url, params={"lr": 0.1}) as first:
        record(first, range(1, 11))
        first.report(3, "picture", osc.Image(PIXELS))
        first.log_artifact("notes.txt", "deep/notes.txt")
        reporters.save_dict({}, {"step": 8, "w": np.ones(3)}, "checkpoint")
    assert (first.url, first.directory.name) == (url, "job")

    machine("second")
    checkpoint = reporters.load_dict(config, "checkpoint")
    with start(url, resume_from=checkpoint["step"]) as second:
        assert second.directory != first.directory
        assert (second.directory / "artifacts/deep/notes.txt").read_text() == "é"
        assert reporters.load_dict({}, "checkpoint")["w"].tolist() == [1, 1, 1]
        record(second, range(9, 13), lambda step: -step)
        reporters.save_dict(config, {"step": 12}, "checkpoint")

    machine("first")
    log = reporters.read_run(url)
    assert (log.name, log.url, log.status, log.params) == ("job", url, "finished", {"lr": 0.1})
    assert np.array_equal(log.series("picture")[1][0], PIXELS)
    main(["show", url])
    assert fsspec.open(capsys.readouterr().out.split()[-1]).open().read().startswith(b"\x89PNG")
    with start(url, resume_from="last") as third:
        assert (third.last_step, reporters.load_dict({}, "checkpoint")) == (12, {"step": 12})
    assert curve(url) == curve(third.directory) == steps(1, 8) | steps(9, 12, -1)
    assert sum(name.endswith(".npz") for name in objects(url)) == 1


def test_a_run_that_is_there_needs_resume_from_and_its_writer_goes_on(bucket, machine):
    with start(f"{bucket}/job") as run:
        run.flush()
        machine("second")
        with pytest.raises(FileExistsError, match="resume_from"):
            start(f"{bucket}/job")
        with pytest.raises(BlockingIOError, match="still being written"):
            reporters.amend_run(f"{bucket}/job")
        record(run, [1])
    assert curve(f"{bucket}/job") == {1: 1}


def test_a_writer_that_was_taken_for_dead_changes_nothing(bucket, machine, caplog, monkeypatch):
    monkeypatch.setattr(session, "MAX_SMALL_PIECES", 1)  # So that it would remove pieces that its successor names.
    url = f"{bucket}/job"
    zombie = start(url)
    record(zombie, range(1, 6))
    reporters.save_dict({}, {"by": "zombie"}, "checkpoint")
    machine("second")
    successor = start(url, resume_from=5)
    successor.flush()
    record(zombie, range(6, 20), lambda step: -step)
    (zombie.directory / "checkpoint.npz").write_bytes(b"later")
    zombie.close()
    assert len(errors(caplog)) == 1 and "TAKEN OVER" in errors(caplog)[0]
    assert (curve(url), reporters.read_run(url).status) == (steps(1, 5), "running")
    record(successor, range(6, 9))
    successor.close()

    machine("first")
    with start(url, resume_from="last") as run:
        assert (curve(run.directory), reporters.load_dict({}, "checkpoint")) == (steps(1, 8), {"by": "zombie"})
    [aside] = run.directory.parent.glob("job-*")
    assert curve(aside)[19] == -19


def test_objects_never_change_and_stay_few(bucket, monkeypatch):
    monkeypatch.setattr(session, "MAX_SMALL_PIECES", 3)
    seen = {}
    with start(f"{bucket}/job") as run:
        reader = None
        for step in range(1, 11):
            record(run, [step])
            run.flush()
            reader = reader or reporters.read_run(f"{bucket}/job")
            now = objects(bucket)
            assert len(now) <= 6 and all(seen.setdefault(name, content) == content for name, content in now.items())
        assert [x["step"] for x in reader.refresh()] == list(range(2, 11))
    reader.refresh()
    assert (reader.status, reader.series("loss")[1].tolist()) == ("finished", list(range(1, 11)))


def test_records_arrive_within_the_interval_even_behind_a_large_file(bucket, monkeypatch):
    from reporters._bucket.store import Store

    monkeypatch.setattr(uploader, "INTERVAL", 0.1)
    put_file, uploading, large = Store.put_file, [], np.random.default_rng(0).bytes(17 * 2**20)

    def slowly(*arguments):
        uploading.append(True)
        wait_until(lambda: len(uploading) > 1)
        return put_file(*arguments)

    monkeypatch.setattr(Store, "put_file", slowly)
    with start(f"{bucket}/job") as run:
        with osc.AtomicFile(run.directory / "weights.bin") as file:
            file.write(large)
        wait_until(lambda: uploading)
        record(run, [1])
        wait_until(lambda: reporters.read_run(f"{bucket}/job").last_step == 1)
        uploading.append(True)
    assert large in objects(bucket).values()


_TRAINING = """
    import numpy as np
    how = sys.argv[2]
    if how == "a handler":
        signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    run = reporters.start_run(sys.argv[1], mlflow=False)
    run.flush()
    for step in range(1, 6):
        run.report(step, "loss", float(step))
    if how == "flush":
        run.flush()
    elif how == "save_dict":
        reporters.save_dict({}, {"w": np.ones(2)}, "checkpoint")
    print("ready")
    if how != "exit":
        time.sleep(300)
"""


@pytest.mark.slow
@pytest.mark.parametrize("how", ["flush", "save_dict", "SIGTERM", "a handler", "exit"])
def test_losing_the_machine_loses_nothing_from_before(bucket, machine, monkeypatch, how):
    with script(_TRAINING, f"{bucket}/job", how) as process:
        assert process.stdout.readline() == "ready\n", process.stderr.read()
        if how != "exit":
            process.send_signal(signal.SIGKILL if how in ("flush", "save_dict") else signal.SIGTERM)
        assert process.communicate(timeout=120)[1] == ""
    machine("second")
    monkeypatch.setattr(head, "SILENT_SECONDS", 0)
    status = {"SIGTERM": "killed", "exit": "finished"}.get(how, "crashed")
    assert (curve(f"{bucket}/job"), reporters.read_run(f"{bucket}/job").status) == (steps(1, 5), status)
    if how == "save_dict":
        assert reporters.load_dict({"save_location": bucket, "job_name": "job"}, "checkpoint")["w"].tolist() == [1, 1]


def test_the_commands_and_read_runs_take_urls(bucket, capsys):
    for rate in (1, 2):
        with start(f"{bucket}/sweep/lr-{rate}", params={"lr": rate}) as run:
            record(run, [1, 2], lambda step: step / rate)  # noqa: B023
    assert reporters.read_runs(bucket).best("loss").url == f"{bucket}/sweep/lr-2"
    main(["ls", bucket])
    assert f"{bucket}/sweep/lr-1 " in capsys.readouterr().out
    main(["show", f"{bucket}/sweep/lr-2", "--json"])
    assert json.loads(capsys.readouterr().out)["values"]["loss"]["last"] == {"step": 2, "value": 1}
    main(["compare", f"{bucket}/sweep", "--json"])
    assert [run["values"]["loss"]["value"] for run in json.loads(capsys.readouterr().out)] == [2, 1]
    main(["export", f"{bucket}/sweep/lr-2", "--out", "loss.csv"])
    assert Path("loss.csv").read_text().split() == ["step,loss", "1,0.5", "2,1.0"]
    with pytest.raises(FileNotFoundError, match=r"It has runs in it, such as .*lr-1"):
        reporters.read_run(f"{bucket}/sweep")


def test_a_run_is_amended_at_its_url(bucket, machine):
    with start(f"{bucket}/job") as run:
        record(run, [1, 2, 3])
    machine("second")
    with reporters.amend_run(f"{bucket}/job") as run:
        run.report(2, "accuracy", 0.5)
    assert (curve(f"{bucket}/job"), curve(f"{bucket}/job", "accuracy")) == (steps(1, 3), {2: 0.5})


def test_an_edit_of_the_local_log_is_uploaded_and_removes_nothing(bucket):
    with start(f"{bucket}/job") as run:
        record(run, [1, 2], lambda step: step + 0.5)
        run.flush()
        before, log = {x for x in objects(bucket) if x.endswith(".gz")}, run.directory / "log.jsonl"
        log.write_bytes(log.read_bytes().replace(b":1.5}", b":7.25}"))
    assert curve(f"{bucket}/job") == {1: 7.25, 2: 2.5} and before < objects(bucket).keys()


def test_a_damaged_piece_and_a_newer_format_are_errors(tmp_path):
    with start(url := f"file://{tmp_path}/job") as run:
        record(run, [1])
    [piece, *_], [newest] = Path("job").glob("*/*.gz"), Path("job/heads").iterdir()
    piece.write_bytes(piece.read_bytes()[:-9] + bytes(9))
    with pytest.raises(ValueError, match="is damaged"):
        reporters.read_run(url)
    newest.write_bytes(newest.read_bytes().replace(b'"format":1', b'"format":99'))
    with pytest.raises(ValueError, match="Upgrade"):
        reporters.read_run(url)


@pytest.mark.slow
def test_every_process_of_a_job_loads_the_checkpoint_and_only_the_chief_writes(bucket, machine):
    with start(f"{bucket}/job") as run:
        reporters.save_dict({}, {"step": 4}, "checkpoint")
        record(run, [4])
    machine("second")
    before = objects(bucket)
    source = """
        with reporters.start_run(sys.argv[1], resume_from=4, mlflow=False) as run:
            print(run.last_step, reporters.load_dict({}, "checkpoint"))
            run.report(5, "loss", 0.0)
    """
    code, output, _ = run_script(
        source, f"{bucket}/job", env={"OSCILLOSCOPE_RANK": "1", "OSCILLOSCOPE_WORLD_SIZE": "2"}
    )
    assert (code, output, objects(bucket)) == (0, "4 {'step': 4}\n", before)


@pytest.mark.parametrize("mode", ["refuse", "hang"])
def test_an_s3_outage_is_waited_for_once_and_then_made_up(s3_server, s3_bucket, monkeypatch, caplog, mode):
    monkeypatch.setattr(uploader, "PATIENCE", 2)
    monkeypatch.setattr(uploader, "INTERVAL", 600)
    sleep, naps = time.sleep, []
    with start(f"{s3_bucket}/job") as run:
        run.flush()
        s3_server.set(mode)
        record(run, [1])
        run.flush()
        with monkeypatch.context() as patch:
            patch.setattr(time, "sleep", lambda seconds: naps.append(seconds == uploader._POLL) or sleep(seconds))
            for step in range(2, 30):
                record(run, [step])
                run.flush()
        assert not any(naps) and len(errors(caplog)) == 1 and "CANNOT UPLOAD" in errors(caplog)[0]
        s3_server.set("up")
        monkeypatch.setattr(uploader, "PATIENCE", 60)
        wait_until(lambda: reporters.read_run(run.url).last_step == 29)
    assert curve(run.url) == steps(1, 29)


def test_a_run_that_ends_in_an_s3_outage_says_how_to_upload_the_rest(s3_server, s3_bucket, monkeypatch, caplog):
    with start(f"{s3_bucket}/job") as run:
        run.flush()
        monkeypatch.setattr(uploader, "PATIENCE", 0.5)
        s3_server.set("refuse")
        record(run, [1, 2])
    assert f"reporters.amend_run('{run.url}').close()" in errors(caplog)[-1]
    with pytest.raises(ConnectionError, match="cannot be reached"):
        start(f"{s3_bucket}/other")
    s3_server.set("up")
    monkeypatch.setattr(uploader, "PATIENCE", 60)
    reporters.amend_run(run.url).close()
    assert (curve(run.url), reporters.read_run(run.url).status) == (steps(1, 2), "finished")


def test_a_mistyped_s3_bucket_is_an_error_and_is_not_created(s3_server):
    with pytest.raises(FileNotFoundError, match="s3://no-such-bucket/job"):
        start("s3://no-such-bucket/job")
    assert not fsspec.filesystem("s3").exists("no-such-bucket")


def test_a_reader_fetches_from_s3_only_what_it_needs(s3_server, s3_bucket, capsys):
    url, values = f"{s3_bucket}/job", np.random.default_rng(0).standard_normal((400, 500), np.float32).tolist()
    names = [f"layer/{index}" for index in range(500)]
    with start(url) as run:
        for step, row in enumerate(values, start=1):
            run.report_all(step, dict(zip(names, row, strict=True)))
        run.report(400, "picture", osc.Image(PIXELS))
        reporters.save_dict({}, {"w": np.ones(10**5)}, "checkpoint")
    reporters.read_run(run.directory).series("layer/0")  # What the indexing process does for a longer run.
    reporters.amend_run(url).close()
    log_bytes = (run.directory / "log.jsonl").stat().st_size
    for read in (lambda: main(["ls", url]), lambda: curve(url, "layer/77")):
        s3_server.sent.clear()
        found = read()
        assert sum(size for _, size in s3_server.sent) < log_bytes / 20
        assert not any(path.endswith((".npz", ".png")) for path, _ in s3_server.sent)
    assert list(found.values()) == [row[77] for row in values]


def test_s3_credentials_reach_no_file(s3_bucket, tmp_path):
    with start(f"{s3_bucket}/job") as run:
        record(run, [1])
    files = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    assert files and not any(SECRET.encode() in content for content in (*files, *objects(s3_bucket).values()))


def test_a_password_in_the_url_reaches_no_file_name_or_message(tmp_path, caplog):
    from fsspec.implementations.memory import MemoryFileSystem

    class Guarded(MemoryFileSystem):
        protocol, is_down = "guarded", False

        @classmethod
        def _strip_protocol(cls, path):
            return "/" + path.rpartition("@")[2].lstrip("/")

        def ls(self, *arguments, **options):
            if Guarded.is_down:
                raise OSError("ada with hunter2 is refused")
            return super().ls(*arguments, **options)

    fsspec.register_implementation("guarded", Guarded, clobber=True)
    with start(url := "guarded://ada:hunter2@host/job") as run:
        record(run, [1])
    assert (run.url, reporters.read_run(url).url, curve(url)) == ("guarded://host/job", run.url, {1: 1})
    written = [bytes(path) + (path.read_bytes() if path.is_file() else b"") for path in tmp_path.rglob("*")]
    assert not any(b"hunter2" in content for content in (*written, *objects(url).values()))
    Guarded.is_down = True
    with pytest.raises(ConnectionError, match=r"ada with \*\*\* is refused") as caught:
        reporters.read_run(url)
    assert "hunter2" not in str(caught.value) + caplog.text and caught.value.__suppress_context__


def test_a_stored_run_in_the_first_format_of_buckets_opens_and_resumes(tmp_path):
    url = Path(shutil.copytree(Path(__file__).parents[2] / "fixtures/bucket-format-1", tmp_path / "job")).as_uri()
    with start(url, resume_from=2) as run:
        assert reporters.load_dict({}, "checkpoint")["w"].tolist() == [1, 1]
        record(run, [3])
    log = reporters.read_run(url)
    assert (curve(url), log.params) == ({1: 1, 2: 0.5, 3: 3}, {"lr": 0.1})
    assert np.array_equal(log.series("picture")[1][0], PIXELS)

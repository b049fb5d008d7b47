"""Odd names, odd files, and buckets that half work or have lost something."""

import os
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
from fsspec.implementations.local import LocalFileSystem

import reporters
from reporters._bucket import mirror, uploader
from reporters._bucket.store import Store
from reporters._bucket.urls import public_url, working_directory
from tests.processes import wait_until
from tests.reporters.bucket.test_bucket import errors, start, steps
from tests.reporters.logs import curve, record


@pytest.fixture
def url(tmp_path):
    return f"file://{tmp_path}/job"


def before_each_file(monkeypatch, action):
    put_file = Store.put_file
    monkeypatch.setattr(Store, "put_file", lambda *given: action(*given[1:]) or put_file(*given))


def restored(url, machine):
    machine("second")
    with start(url, resume_from="last") as run:
        return run.directory


def test_an_at_sign_that_follows_no_password_belongs_to_the_name():
    urls = [
        "memory://runs/recall@5",
        "memory://runs/precision@5",
        "memory://one@account/job",
        "memory://two@account/job",
    ]
    assert [public_url(url) for url in urls] == urls and len(set(map(working_directory, urls))) == 4
    assert {public_url(f"memory://ada:{word}@host/job?token=x") for word in ("a/b", "a?b", "a@b")} == {
        "memory://host/job"
    }


def test_a_run_that_was_deleted_from_its_bucket_starts_afresh(url):
    with start(url) as run:
        record(run, [1])
        reporters.save_dict({}, {"step": 1}, "checkpoint")
    shutil.rmtree("job")
    with start(url, resume_from="last") as run:
        assert run.last_step is None and not (run.directory / "checkpoint.npz").exists()
    assert [curve(aside) for aside in run.directory.parent.glob("job-*")] == [{1: 1}]


def test_a_run_whose_first_upload_failed_is_kept(url, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(uploader, "PATIENCE", 0.01)
        patch.setattr(uploader.Uploader, "start", lambda self: None)
        with start(url) as run:
            record(run, [1])
    start(url, resume_from="last").close()
    assert curve(url) == {1: 1}


def test_amending_where_a_longer_log_was_left_does_not_shut_out_its_successor(url, machine):
    first = start(url)
    first.flush()
    machine("second")
    with start(url, resume_from=0) as second:
        second.flush()
        record(first, range(1, 50))
        first.close()
        machine("first")
        with pytest.raises(BlockingIOError, match="still being written"):
            reporters.amend_run(url)
        record(second, [1])
    assert curve(url) == {1: 1}


def test_a_listing_during_which_a_head_is_removed_is_not_taken_for_empty(url, monkeypatch):
    with start(url) as run:
        record(run, [1])
    ls, vanished = LocalFileSystem.ls, [FileNotFoundError()]

    def racing(*arguments, **options):
        if vanished:
            raise vanished.pop()
        return ls(*arguments, **options)

    monkeypatch.setattr(LocalFileSystem, "ls", racing)
    assert curve(url) == {1: 1}


def test_a_file_that_cannot_be_kept_holds_up_nothing(url, machine, caplog):
    Path("outside").touch()
    with start(url) as run:
        for name in (os.fsdecode(b"caf\xe9"), "x" * 220):
            (run.directory / name).touch()
        (run.directory / "link").symlink_to(Path("outside").absolute())
        (run.directory / "media/videos").mkdir(parents=True)
        for content in ("old", "newer"):
            (run.directory / "media/mine.txt").write_text(content)
            (run.directory / "media/videos/clip.txt").write_text(content)
            run.flush()
        record(run, [1])
    assert ["IS NOT UPLOADED" in error for error in errors(caplog)] == [True] * 3
    directory = restored(url, machine)
    assert curve(directory) == {1: 1} and [x.read_text() for x in directory.rglob("*.txt")] == ["newer"] * 2


@pytest.mark.parametrize(("mode", "kept"), [("ab", b"first,second"), ("wb", b"first")])
def test_a_file_that_keeps_growing_is_uploaded_and_one_half_rewritten_is_not(url, machine, monkeypatch, mode, kept):
    put_file = Store.put_file

    def while_it_grows(*given):
        checksum = put_file(*given)
        file.write(b",more")
        return checksum

    with start(url) as run:
        (run.directory / "output").write_bytes(b"first")
        run.flush()
        monkeypatch.setattr(Store, "put_file", while_it_grows)
        with open(run.directory / "output", mode, buffering=0) as file:
            file.write(b",second")
            run.close()
    monkeypatch.setattr(Store, "put_file", put_file)
    assert (restored(url, machine) / "output").read_bytes().replace(b",more", b"") == kept


def test_an_upload_that_keeps_failing_halfway_is_not_waited_for_without_end(url, monkeypatch, caplog):
    tries = []

    def fail(key, file, on_progress):
        tries.append(key)
        if len(tries) < 200:
            on_progress()
            raise ConnectionError("over quota")

    monkeypatch.setattr(uploader, "_RETRY_SECONDS", 0.01)
    with start(url) as run, monkeypatch.context() as patch:
        patch.setattr(uploader, "PATIENCE", 0.2)
        before_each_file(patch, fail)
        (run.directory / "weights").touch()
        run.flush()
        assert len(tries) < 200 and "over quota" in errors(caplog)[0]


def test_flush_waits_again_once_the_bucket_is_up_to_date(url, monkeypatch, caplog):
    with start(url) as run:
        run.flush()
        with monkeypatch.context() as patch:
            patch.setattr(uploader, "PATIENCE", 0.05)
            patch.setattr(Store, "remove", lambda *_: wait_until(lambda: errors(caplog)))
            record(run, [1])
            run.flush()
            wait_until(lambda: "reached again" in caplog.text)
        before_each_file(monkeypatch, lambda *_: threading.Event().wait(0.05))
        reporters.save_dict({}, {"step": 1}, "checkpoint")
        assert list(Path("job").glob("*/*.npz"))


def test_the_end_of_a_run_does_not_wait_behind_a_large_file_and_no_thread_stays(url, monkeypatch):
    monkeypatch.setattr(uploader, "INTERVAL", 600)
    before, uploading = set(threading.enumerate()), []

    def until_the_end_is_there(*_):
        uploading.append(True)
        wait_until(lambda: reporters.read_run(url).status == "finished")

    before_each_file(monkeypatch, until_the_end_is_there)
    with start(url) as run:
        run.flush()
        (run.directory / "weights").touch()
        run._uploader.wait(at_most=0)
        wait_until(lambda: uploading)
        record(run, [1, 2])
    assert curve(url) == steps(1, 2)
    wait_until(lambda: set(threading.enumerate()) <= before)


def test_a_tree_is_fetched_for_the_call_and_one_that_is_lost_is_not_taken_for_none(url, tmp_path, machine):
    job = {"save_location": f"file://{tmp_path}", "job_name": "job"}
    with start(url):
        reporters.save_dict({}, {"w": np.ones(2)}, "checkpoint")
    machine("second")
    assert reporters.load_dict(job, "checkpoint")["w"].tolist() == [1, 1]
    assert not list(Path(mirror._scratch()).rglob("*.npz"))
    next(Path("job").glob("*/*.npz")).unlink()
    with pytest.raises(OSError, match="is damaged") as caught:
        reporters.load_dict(job, "checkpoint")
    assert not isinstance(caught.value, FileNotFoundError)


def test_the_tree_that_is_loaded_before_resuming_is_the_one_that_the_run_goes_on_with(url, tmp_path, machine):
    job = {"save_location": f"file://{tmp_path}", "job_name": "job"}
    with start(url) as run:
        reporters.save_dict({}, {"step": 1}, "checkpoint")
    reporters.save_dict({"save_location": run.directory.parent, "job_name": "job"}, {"step": 2}, "checkpoint")
    assert reporters.load_dict(job, "checkpoint") == {"step": 2}
    start(url, resume_from=2).close()
    machine("second")
    assert reporters.load_dict(job, "checkpoint") == {"step": 2}
    with start(url, resume_from=2):
        reporters.save_dict({}, {"step": 3}, "checkpoint")
    machine("first")
    assert reporters.load_dict(job, "checkpoint") == {"step": 3}


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(b"?")])
def test_a_damaged_index_is_passed_over(url, damage):
    with start(url) as run:
        record(run, range(1, 1501))
    damage(next(Path("job").glob("*/*_summary.jsonl.gz")))
    assert curve(url) == steps(1, 1500)

"""Makes ready the local directory of a run that is to be written in a bucket."""

from pathlib import Path

from oscilloscope import logging
from reporters._bucket.download import has_all, restore_directory, set_aside
from reporters._bucket.head import Head, latest_head, list_heads
from reporters._bucket.session import Session, claim
from reporters._bucket.store import Store
from reporters._bucket.urls import working_directory
from reporters._common import lock
from reporters._log.format import LOG_NAME
from reporters._log.reporter import close_for_reopening


def take_over(url: str, *, resumes: bool, must_have_ended: bool = False) -> tuple[Path, Session]:
    """Claims the run at a URL, and returns a directory that has all of it, with the session that uploads the rest."""
    store, directory = Store(url), working_directory(url)
    log, head = directory / LOG_NAME, latest_head(store)
    if head is not None and head.size and not resumes:
        raise FileExistsError(
            f'{store.url} already holds a run. To continue it pass resume_from="last", or the step of your checkpoint; '
            "to add values to it, use reporters.amend_run; otherwise choose another place."
        )
    if close_for_reopening(log):
        head = latest_head(store)
    if log.exists() and lock.is_held(log):
        raise BlockingIOError(f"Another process on this machine is writing to {store.url}.")
    if must_have_ended and head is None and not log.exists():
        raise FileNotFoundError(f"There is no run at {store.url}.")
    # A log here that has it all, and is not locked, shows that its writer is dead.
    if head is not None and head.is_live and not has_all(directory, head):
        if must_have_ended:
            raise BlockingIOError(f"{store.url} is still being written, or its writer died less than two minutes ago.")
        logging.warning("%s was written moments ago. If that writer still lives, it is now shut out.", store.url)
    # A claim without a head shows that the log here was never uploaded. With neither, the run has been deleted.
    keeps_log = must_have_ended or (resumes and bool(list_heads(store)))
    name = claim(store)
    if (head := latest_head(store)) is not None:
        restore_directory(store, head, directory)
    elif log.exists() and not keeps_log:
        set_aside(directory, f"is of one that {store.url} no longer has")
    return directory, Session(store, name, head or Head(), directory)

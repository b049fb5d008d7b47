"""What the training process and the feeder tell each other, as JSON lines on the feeder's standard streams."""

from typing import TypedDict


class Order(TypedDict):
    """From the training process."""

    finish: bool  # Deliver what is left, and end.
    id_request: int  # Numbers the requests for the MLflow run's id, which a rewind may change.


class Job(Order):
    """The first order, which says what to deliver."""

    log: str
    uri: str
    timeout: float
    parent: int  # The training process's id.
    sync: bool  # Whether `sync` started the feeder, and not the run itself.


class Message(TypedDict, total=False):
    """From the feeder."""

    progress: bool  # Less is left to do. Trying again, or redoing what was done, is no progress.
    waiting: int  # How many points are left.
    uploading: str | None
    run_id: tuple[str | None, int]  # With the number of the request that it answers.
    creating_schema: bool  # A kill now would leave the database unusable.
    page: str  # What follows the dashboard's address in the link to the run's charts.
    warning: str
    topic_warning: tuple[str, str]  # A topic, and a sentence. The user hears each topic once.
    item_refused: tuple[str, str]  # Likewise.
    outage: str | None  # Why the store takes nothing for now.
    run_refused: str  # The cause. The feeder then ends.
    stalled: bool  # The feeder gives up.
    done: list[str]  # The feeder has finished, and these sentences say what the store refused.

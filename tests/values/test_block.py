"""A block that one thread fills while another empties it."""

import threading

import numpy as np
import pytest

from oscilloscope._util.worker import Worker
from oscilloscope._values.block import Block
from oscilloscope._values.points import Cell
from oscilloscope._values.snapshot import Snapshot

LIKE = Snapshot([("a", ("a",), Cell(0, 1))], [np.zeros(2)])


@pytest.mark.parametrize("capacity", [8, 128])
def test_no_step_is_lost_or_repeated_while_the_thread_closes_blocks(capacity):
    worker, rows, done = Worker(capacity, lambda _: None), [], threading.Event()

    def drain_often():
        while not done.is_set():
            worker.drain()

    other = threading.Thread(target=drain_often)
    other.start()
    block, blocks = Block(LIKE, 0, worker, rows.extend), 1
    for step in range(1, 5001):
        while not block.add(step, [np.array([0, step])]):
            block, blocks = Block(LIKE, step - 1, worker, rows.extend), blocks + 1
    done.set()
    other.join()
    worker.stop()
    assert [(step, values) for step, _, values in rows] == [(step, {"a": step}) for step in range(1, 5001)]
    assert blocks >= 5000 / capacity


def test_a_block_takes_only_the_places_of_its_steps_and_none_once_the_thread_has_ended():
    worker, rows, go_on = Worker(1000, lambda _: None), [], threading.Event()
    worker.submit(lambda: go_on.wait(60))
    for step in range(1, 301):
        assert Block(LIKE, step - 1, worker, rows.extend).add(step, [np.zeros(2)])
    assert not rows
    go_on.set()
    worker.stop(lambda: None)
    assert len(rows) == 300 and not Block(LIKE, 300, worker, rows.extend).add(301, [np.zeros(2)])


def test_steps_keep_their_places_in_the_queue_until_they_are_dealt_with():
    worker, has_begun, go_on = Worker(100, lambda _: None), threading.Event(), threading.Event()
    worker.submit(lambda: has_begun.wait(60))
    is_storing = threading.Event()
    first = Block(LIKE, 0, worker, lambda rows: (is_storing.set(), go_on.wait(60)))
    assert all(first.add(step, [np.zeros(2)]) for step in range(1, 61))
    has_begun.set()
    assert is_storing.wait(60)
    second = Block(LIKE, 60, worker, lambda rows: None)
    added = sum(second.add(step, [np.zeros(2)]) for step in range(61, 161))
    go_on.set()
    worker.stop()
    assert 0 < added <= 100 - 60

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
    assert blocks >= 5000 / (capacity // 4)

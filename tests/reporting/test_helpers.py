"""The core's helpers for those who write a reporter."""

import os
from pathlib import Path

import pytest

import oscilloscope as osc


@pytest.mark.parametrize("durable", [True, False])
def test_an_atomic_file_appears_only_when_its_block_ends_well(durable):
    path = Path("new/file")
    with osc.AtomicFile(path, durable=durable) as file:
        file.write(b"first")
        file.flush()
        assert not path.exists()
    with pytest.raises(ZeroDivisionError), osc.AtomicFile(path, durable=durable) as file:
        file.write(b"second")
        raise ZeroDivisionError
    assert (os.listdir("new"), path.read_bytes()) == (["file"], b"first")


@pytest.mark.parametrize(("overwrite", "stays"), [(True, b"ours"), (False, b"theirs")])
def test_a_file_that_appears_meanwhile_is_replaced_only_with_overwrite(overwrite, stays):
    with osc.AtomicFile("file", overwrite=overwrite) as file:
        file.write(b"ours")
        Path("file").write_bytes(b"theirs")
    assert (os.listdir(), Path("file").read_bytes()) == (["file"], stays)


def test_leftovers_are_removed_and_a_file_in_use_is_not():
    Path("below").mkdir()
    for name in (".0a.partial", "below/.0b.partial", ".notes.partial"):
        Path(name).write_text("half")
    with osc.AtomicFile("file") as file:
        file.write(b"whole")
        file.flush()
        osc.AtomicFile.remove_leftovers(".")
    assert (sorted(os.listdir()), os.listdir("below")) == ([".notes.partial", "below", "file"], [".0b.partial"])
    osc.AtomicFile.remove_leftovers(".", recursive=True)
    assert os.listdir("below") == []


def test_did_you_mean_names_only_what_is_near_and_lists_the_first_twenty():
    assert osc.did_you_mean("loss", ["validation/loss"]).startswith("Did you mean 'validation/loss'?")
    assert osc.did_you_mean("x", range(1020)) == f"Known: {[str(n) for n in range(20)]} and 1,000 more."

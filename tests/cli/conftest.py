import logging

import pytest
from absl import flags

from oscilloscope.cli import main


@pytest.fixture
def cli(capsys, monkeypatch):
    """Runs the command in this process, checks its exit status, and returns its output, or its error if it fails."""
    monkeypatch.setattr(logging, "basicConfig", lambda **options: None)
    monkeypatch.setattr(flags.FlagValues, "mark_as_parsed", lambda self: None)

    def run(*arguments, status=0):
        capsys.readouterr()
        try:
            code = main(arguments)
        except SystemExit as exit:
            code = exit.code
        out, err = capsys.readouterr()
        assert code == status, err
        return err if status else out

    return run

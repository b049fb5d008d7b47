"""The `oscilloscope` command."""

from oscilloscope.cli._main import main

__all__ = ["main"]

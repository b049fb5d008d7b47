"""The JSON Lines log that is the record of a run: its format, writing and reading."""

"""Strings."""

from oscilloscope._util.checks import as_text
from oscilloscope._values.kinds.contract import Kind, check_size


class TextKind(Kind):
    host_type = str

    def check(self, name: str, value: str) -> str:
        check_size(name, len(value))
        return as_text(value, f"The value of {name!r}")

    def size(self, value: str) -> int:
        return len(value)


TEXT = TextKind()

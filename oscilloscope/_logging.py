"""`absl.logging`, loaded on first use: importing it takes a third as long as importing NumPy."""

import importlib
from typing import Any


class _Logging:
    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(importlib.import_module("absl.logging"), name)


logging = _Logging()

"""Imports optional packages when they are first needed."""

import importlib
from typing import Any


def require(module: str, extra: str, feature: str) -> Any:
    """Imports `module`, or says what `feature` needs installed. `extra` is the extra that brings it."""
    package = module.partition(".")[0]
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != package:
            raise
        raise ModuleNotFoundError(
            f"{feature} needs {package}, which is not installed. It comes with the {extra!r} extra of "
            f"oscilloscope-metrics: in a checkout, pip install '.[{extra}]'.",
            name=package,
        ) from None

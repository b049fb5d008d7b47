"""Reads what a function has captured."""

import types
from typing import Any


def cells_of(function: Any) -> dict[str, types.CellType]:
    """Returns a function's closure cells by name, but for those whose variable was never assigned."""
    function = getattr(function, "__func__", function)
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell for name, cell in cells if cell != types.CellType()}


def closure_of(function: Any) -> dict[str, Any]:
    """Returns the captured variables by name. `inspect.getclosurevars` raises if one was never assigned."""
    return {name: cell.cell_contents for name, cell in cells_of(function).items()}

"""Keeps values in a dict."""

from collections.abc import Mapping, MutableMapping
from typing import Any

import oscilloscope as osc


class MemoryReporter(osc.Reporter):
    """Appends each value to `store[name]` at once, and so waits for the device.

    Attributes:
        store: The lists of values by name. What was never reported has no key.
        params: The params reported.
        events: The events reported, each a dict of "step", "name" and "details".
    """

    def __init__(self, store: MutableMapping[str, list[Any]] | None = None) -> None:
        self.store = {} if store is None else store
        self.params: dict[str, Any] = {}
        self.events: list[dict[str, Any]] = []
        self._stepped = False

    def stepped(self) -> "MemoryReporter":
        """Returns a reporter on the same store whose entries are `{"step": step, "value": value}`."""
        other = MemoryReporter(self.store)
        other.params, other.events, other._stepped = self.params, self.events, True
        return other

    def report_all(self, step: int, values: Mapping[str, object]) -> None:
        step = osc.as_step(step)
        for name, value in osc.Values.of(values).flat().items():
            self.store.setdefault(name, []).append({"step": step, "value": value} if self._stepped else value)

    def report_params(self, params: Mapping[str, object]) -> None:
        self.params.update(osc.plain_data(params))

    def report_event(self, step: int, name: str, details: Mapping[str, object] | None = None) -> None:
        self.events.append({"step": osc.as_step(step), "name": name, "details": osc.plain_data(details or {})})

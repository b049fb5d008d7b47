"""A value that only some steps have, though compiled code returns it on all."""

import dataclasses
from collections.abc import Mapping

from oscilloscope.arrays._types import Array, Tree


@dataclasses.dataclass(frozen=True)
class Conditional:
    """A measurement's value, or a part of it, that is recorded only if `condition`, a boolean scalar, is true.

    It is what None is to a measurement that is not compiled. An adapter does not wait for the condition, but
    `scope.record` and `scope.measure` do, to know what to return.
    """

    condition: Array
    value: Tree

    def __post_init__(self) -> None:
        if type(inner := self.value) is Conditional:
            vars(self).update(condition=self.condition & inner.condition, value=inner.value)

    def by_item(self) -> Tree:
        """Returns itself; or, if its value is a mapping, a dict that has each item under the condition."""
        if not isinstance(self.value, Mapping):
            return self
        return {key: Conditional(self.condition, x) for key, x in self.value.items() if x is not None}

"""A dict that is filled when it is first read."""

import functools
from collections.abc import Callable, Iterable
from typing import Any


class Deferred(dict[str, Any]):
    """A dict whose values are made when it is first used. Most loops never look at what `record` returns."""

    _make: Callable[[], dict[str, Any]] | None = None

    @staticmethod
    def of(names: Iterable[str], make: Callable[[], dict[str, Any]]) -> "Deferred":
        deferred = Deferred(dict.fromkeys(names))
        deferred._make = make
        return deferred

    def __reduce__(self) -> Any:
        return dict, (dict(self),)


def _after_making(method: Any) -> Any:
    @functools.wraps(method)
    def call(self: Deferred, *args: Any, **kwargs: Any) -> Any:
        for one in (self, *args):
            if type(one) is Deferred and one._make is not None:
                dict.update(one, one._make())
                one._make = None
        return method(self, *args, **kwargs)

    return call


# With `__iter__` among them, `dict(x)` and `**x` go through `__getitem__` too.
for _name in vars(dict).keys() - {"__new__", "__init__", "__getattribute__", "__class_getitem__", "fromkeys"}:
    if callable(vars(dict)[_name]) and _name not in ("__len__", "__contains__"):
        setattr(Deferred, _name, _after_making(vars(dict)[_name]))

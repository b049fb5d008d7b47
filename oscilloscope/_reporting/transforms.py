"""What the combinators do to a report: each is a function from a step and its values to new values, or to None."""

from collections.abc import Callable

from oscilloscope._util.failures import Failures
from oscilloscope._values.kinds.contract import Value
from oscilloscope._values.points import Point, points_of
from oscilloscope._values.snapshot import Snapshot, fetch_points

# Given the failures to which it adds those of a user's function.
Transform = Callable[[int, Snapshot, Failures], Snapshot | None]


def prefixing(prefix: str) -> Transform:
    def rename(points: list[Point]) -> list[Point]:
        return [(prefix + name, (prefix + keys[0], *keys[1:]), value) for name, keys, value in points]

    return lambda step, values, failures: values.then(rename)


def filtering_steps(predicate: Callable[[int], bool]) -> Transform:
    _check_callable(predicate, "filter_step")
    return lambda step, values, failures: values if predicate(step) else None


def mapping_values(function: Callable[[int, Value], Value]) -> Transform:
    _check_callable(function, "map_values")

    def change(step: int, point: Point) -> list[Point]:
        name, keys, value = point
        return [(full, keys + rest[1:], x) for full, rest, x in fetch_points(points_of(name, function(step, value)))]

    return _for_each_point("map_values", change)


def filtering_values(predicate: Callable[[int, Value], bool]) -> Transform:
    _check_callable(predicate, "filter_values")
    return _for_each_point("filter_values", lambda step, point: [point] if predicate(step, point[2]) else [])


def _for_each_point(method: str, change: Callable[[int, Point], list[Point]]) -> Transform:
    """Changes each point where its value reaches the host: on the store's thread, if that has one."""

    def transform(step: int, values: Snapshot, failures: Failures) -> Snapshot:
        def change_all(points: list[Point]) -> list[Point]:
            changed = []
            for point in points:
                try:
                    changed += change(step, point)
                except Exception as error:
                    failures.add(f"The function given to {method}, on {point[0]!r},", error)
            return changed

        return values.then(change_all)

    return transform


def _check_callable(function: object, method: str) -> None:
    if not callable(function):
        raise TypeError(f"{method} takes a function, not {function!r}.")

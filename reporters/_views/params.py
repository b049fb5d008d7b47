"""Finds, compares and filters by the params of many runs."""

import contextlib
import json
import math
import operator
import re
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import oscilloscope as osc
from reporters._common.params import Params, flatten
from reporters._common.text import shortened
from reporters._log.reader import LogReader
from reporters._views.source import names_of

_CONDITION = re.compile(r"\s*(.+?)\s*(<=|>=|!=|==|=|<|>)\s*(.*?)\s*", re.DOTALL)
_ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_WORDS = {"true": True, "false": False, "none": None, "null": None}

_flattened: weakref.WeakKeyDictionary[LogReader, tuple[Params, Params]] = weakref.WeakKeyDictionary()


def params_of(runs: Sequence[LogReader]) -> list[Params]:
    """Returns each run's params, flattened once for as long as they stay the same. Do not change them."""
    for run in runs:
        if run not in _flattened or _flattened[run][0] is not run.params:
            _flattened[run] = run.params, flatten(run.params)
    return [_flattened[run][1] for run in runs]


def keys_of(params: Sequence[Params]) -> list[str]:
    return list(dict.fromkeys(key for own in params for key in own))


def differing(params: Sequence[Params]) -> list[str]:
    # By repr, since NaN is unequal to itself and True is equal to 1.
    return [key for key in keys_of(params) if len({repr(as_typed(x[key])) if key in x else None for x in params}) > 1]


def is_number(value: object) -> bool:
    return type(value) in (int, float)


def as_typed(value: Any) -> Any:
    """Undoes the rounding of a short decimal to float32, in which Keras keeps a learning rate."""
    if type(value) is float and 1e-37 < abs(value) < 1e38:
        short = float(f"{value:.6g}")
        return short if float(np.float32(short)) == value else value
    return value


def order_key(value: Any) -> tuple[int, float, str]:
    """Returns a key that is the same for equal params, and puts numbers first, in order."""
    if is_number(value) and value == value:
        return 0, as_typed(value), ""
    return 1, 0, repr(value)


def param_text(value: object) -> str:
    """Formats a param with all its typed digits. A string that could pass for something else is quoted."""
    if isinstance(value, str) and value[:1].isalpha() and value.lower() not in ("true", "false", "none", "nan", "inf"):
        return shortened(value, 200)
    return shortened(repr(as_typed(value)), 200)


def _candidates(name: str, keys: Sequence[str]) -> list[str]:
    spellings = [name, name.removeprefix("params/"), name.replace(".", "/")]
    exact = [key for key in spellings if key in keys]
    return exact[:1] or [key for key in keys if key.endswith(tuple(f"/{x}" for x in spellings))]


def find_param(name: str, params: Sequence[Params]) -> str:
    """Returns the param that a name means: "optim/lr", "optim.lr", or "lr" if that leaves no doubt."""
    if not isinstance(name, str):
        raise TypeError(f"A param's name must be a string, not {name!r}.")
    found = _candidates(name, keys := keys_of(params))
    if not found:
        raise KeyError(f"No run has the param {name!r}. {osc.did_you_mean(name, keys)}")
    if len(found) > 1:
        raise ValueError(f"{name!r} could be any of the params {found}. Give one in full.")
    return found[0]


def param_or_series(name: str, runs: Sequence[LogReader]) -> tuple[str, bool]:
    """Returns what a name means where either is allowed, and whether that is a param."""
    if not isinstance(name, str):
        raise TypeError(f"The name of a series or a param must be a string, not {name!r}.")
    names, params = names_of(runs), params_of(runs)
    if name in names:
        if _candidates(name, differing(params)):
            raise ValueError(f"{name!r} is a series and a param. Write 'values/{name}' or 'params/{name}'.")
        return name, False
    if name.removeprefix("values/") in names:
        return name.removeprefix("values/"), False
    if not _candidates(name, keys := keys_of(params)):
        raise KeyError(f"No series or param is named {name!r}. {osc.did_you_mean(name, names + keys)}")
    return find_param(name, params), True


def _equals(value: object, wanted: object) -> bool:
    return order_key(value) == order_key(wanted)


def _meanings(text: str) -> list[object]:
    """Returns what a value on a command line may stand for."""
    found: list[object] = [text, _WORDS.get(text.lower(), text)]
    for parse in (json.loads, float):
        with contextlib.suppress(ValueError, RecursionError):
            return [*found, parse(text)]
    return found


def matching(name: str, wanted: Any, params: Sequence[Params]) -> list[bool]:
    """Returns for each run whether its param is `wanted`, is among them, or passes that function."""
    key = find_param(name, params)
    if callable(wanted):
        return [key in own and bool(wanted(as_typed(own[key]))) for own in params]
    plain = osc.plain_data({"x": list(wanted) if isinstance(wanted, range) else wanted})["x"]
    choices = [plain, *plain] if isinstance(plain, list) else [plain]
    return [key in own and any(_equals(own[key], choice) for choice in choices) for own in params]


def satisfying(condition: str, runs: Sequence[LogReader]) -> list[bool]:
    """Returns for each run whether a condition such as "lr<0.1", "seed=0,1" or "status!=failed" holds."""
    if not (match := _CONDITION.fullmatch(condition)):
        raise ValueError(f"{condition!r} is no condition. Write a param, one of = != < <= > >=, and a value.")
    name, sign, text = match.groups()
    params = params_of(runs)
    if name == "status" and name not in keys_of(params):
        params = [{name: run.status} for run in runs]
    if sign in _ORDERS:
        bound: Any = _meanings(text)[-1]
        if not is_number(bound) or math.isnan(bound):
            raise ValueError(f"{condition!r} needs a number after {sign}.")
        compare: Callable[[Any, Any], bool] = _ORDERS[sign]
        return matching(name, lambda value: is_number(value) and compare(value, bound), params)
    choices = [meaning for part in (text, *text.split(",")) for meaning in _meanings(part.strip())]
    equal = matching(name, lambda value: any(_equals(value, choice) for choice in choices), params)
    return [holds != (sign == "!=") for holds in equal]

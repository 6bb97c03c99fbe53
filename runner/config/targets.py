"""Builds the object that a `_target_` node names. The only caller of Hydra's `instantiate`."""

import copy
import inspect
import os
import sys
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any

from hydra.errors import InstantiationException
from hydra.utils import get_object, instantiate

from runner.config import catalog
from runner.config.entries import Entry
from runner.config.secrets import redact
from runner.config.tree import Settings
from runner.errors import UserError, nearest

# These say which values fit an argument, by the name of its own type.
_FITTING: dict[str, tuple[str, list[type]]] = {
    "int": ("a whole number", [int]),
    "float": ("a number", [int, float]),
    "bool": ("true or false", [bool]),
    "str": ("text", [str]),
    "list": ("a list", [list]),
    "tuple": ("a list", [list]),
}


def allow_imports_from(folder: str) -> None:
    """Call this only for the user's own targets. A run without any must import nothing from a stranger's folder."""
    if folder not in sys.path:
        sys.path.insert(0, folder)


def locate(node: Settings, key: str) -> Callable[..., Any]:
    target = str(node["_target_"])
    if target not in catalog.ENTRIES:
        allow_imports_from(os.getcwd())
    try:
        found = get_object(target)
    except (ImportError, ValueError) as error:
        raise UserError(
            f"{key}._target_: cannot import {target} ({error.__cause__ or error}). "
            "Run from the folder that holds the module, or install it."
        ) from error
    if not callable(found):
        raise UserError(f"{key}._target_: {target} is not a class or function.")
    return found


def accepts(node: Settings, key: str, argument: str) -> bool:
    return argument in _parameters(locate(node, key))


def may_take(node: Settings, key: str, argument: str) -> bool:
    """Returns whether the target names the argument, or takes any keyword."""
    parameters = _parameters(locate(node, key))
    return argument in parameters or not parameters or any(one.kind is one.VAR_KEYWORD for one in parameters.values())


def runners_data_keys(data: Settings) -> Settings:
    """Returns the `data` keys as the runner reads them: those that the user's reader takes for itself are unset."""
    given = {name: unset for name, unset in readers_own_keys(data).items() if data.get(name, unset) != unset}
    return data | {name: unset for name, unset in given.items() if may_take(data, "data", name)}


def readers_own_keys(data: Settings) -> Settings:
    """Returns the runner's keys that a user's reader has to itself if it takes them, each with the value that is unset.

    Many readers have a `classes` argument of their own.
    """
    keys, classes = data.get("own_keys", {}), data.get("classes")
    if catalog.entry_of("data", data) or (isinstance(classes, str | dict) and not accepts(data, "data", "classes")):
        return keys
    return keys | {"classes": None}


def builtin_parent(node: Settings, key: str) -> Entry | None:
    """Returns the entry of the node's own class, or of the built-in class that it inherits from."""
    if entry := catalog.entry_of(key.partition(".")[0], node):
        return entry
    homes = {entry.home: entry for entry in catalog.ENTRIES.values()}
    ancestors = (f"{kind.__module__}.{kind.__qualname__}" for kind in getattr(locate(node, key), "__mro__", ()))
    return next((homes[name] for name in ancestors if name in homes), None)


def required_arguments(node: Settings, key: str) -> list[str]:
    return [
        name
        for name, parameter in _parameters(locate(node, key)).items()
        if parameter.default is parameter.empty
        and parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
    ]


def build(node: Settings, key: str, *positional: Any, **optional: Any) -> Any:
    call = bound(node, key, *positional, **optional)
    try:
        return call()
    except (TypeError, ValueError, AttributeError, RuntimeError) as error:
        if node["_target_"] in catalog.ENTRIES or not (suspects := _suspects(node, key, error)):
            raise
        frames = traceback.extract_tb(error.__traceback__)[1:]
        frame = next((one for one in reversed(frames) if "-packages" not in one.filename), None)
        place = f" {frame.filename}, line {frame.lineno}:" if frame else ""
        raise UserError(
            f"{node['_target_']} cannot be built with {', '.join(suspects)}.{place} {type(error).__name__}: "
            f"{str(error).partition(chr(10))[0]}\nHYDRA_FULL_ERROR=1 shows the traceback."
        ) from error


def _suspects(node: Settings, key: str, error: Exception) -> list[str]:
    """Returns the arguments whose type is not that of their annotation or default, or else any that could be wrong."""
    parameters, wrong, untyped = _parameters(locate(node, key)), [], []
    for name, value in redact(node).items():
        if parameter := parameters.get(name):
            hint = getattr(parameter.annotation, "__name__", parameter.annotation)
            kind = next((one for one in (hint, type(parameter.default).__name__) if one in _FITTING), None)
            if kind == "int" and not isinstance(error, TypeError):
                kind = "float"  # A default such as lr=1 does not mean that only whole numbers will do.
            if kind is None:
                untyped.append(f"{key}.{name}={value!r}")
            elif type(value) not in _FITTING[kind][1]:
                wrong.append(f"{key}.{name}={value!r}, where it takes {_FITTING[kind][0]}")
    return wrong or (untyped if isinstance(error, TypeError) else [])


def bound(node: Settings, key: str, *positional: Any, **optional: Any) -> Callable[..., Any]:
    """Returns the node's target, bound to its keys and to each optional argument that its signature names.

    An argument that is wrapped in `Lazy` is computed only if it is taken.
    """
    parameters = _parameters(target := locate(node, key))
    taken = {name: value for name, value in optional.items() if name in parameters and name not in node}
    _check(node, key, {*taken, *list(parameters)[: len(positional)]})
    values = {name: value for name, value in node.items() if name != "_target_"}
    if node["_target_"] in catalog.ENTRIES and "'_" not in repr(values):
        # No key starts with an underscore, so Hydra would have nothing to do, and would take milliseconds for it.
        target = partial(target, **copy.deepcopy(values))
    else:
        try:
            # A partial keeps the run's objects away from OmegaConf, which would wrap or reject them.
            target = instantiate(_literal(node), _partial_=True, _convert_="all")
        except InstantiationException as error:
            raise (error.__cause__ or UserError(f"{key}: {error}")) from None
    return partial(target, *positional, **{k: v.make() if isinstance(v, Lazy) else v for k, v in taken.items()})


class Lazy:
    def __init__(self, make: Callable[[], Any]) -> None:
        self.make = make


def _check(node: Settings, key: str, supplied: set[str]) -> None:
    parameters = _parameters(locate(node, key))
    for name, value in node.items():
        if not name.startswith("_") and not may_take(node, key, name):
            raise UserError(
                f"{key}.{name} is not an argument of {node['_target_']}.{nearest(name, parameters)} "
                f"It takes: {', '.join(parameters)}."
            )
        for inner in value if isinstance(value, list) else [value]:
            if isinstance(inner, dict) and "_target_" in inner:
                _check(inner, f"{key}.{name}", set())
    if "_args_" in node or (node.get("_partial_") and not supplied):
        return
    for name in required_arguments(node, key):
        if name not in node and name not in supplied:
            raise UserError(f"{node['_target_']} needs the argument {name}. Add {key}.{name} to its config.")


def _parameters(target: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    try:
        return dict(inspect.signature(target).parameters)
    except ValueError:
        return {}  # Python's own types have no signature.


def _literal(value: Any) -> Any:
    """Settings are resolved already, so a `${` left in one is text."""
    if isinstance(value, dict):
        return {key: _literal(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [_literal(inner) for inner in value]
    return value.replace("${", r"\${") if isinstance(value, str) else value

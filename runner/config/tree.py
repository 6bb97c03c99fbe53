"""Dotted-key access to nested settings."""

from collections.abc import Collection
from typing import Any

Settings = dict[str, Any]


def flatten(tree: Settings, prefix: str = "") -> Settings:
    """Returns the leaves by dotted key. A list is a leaf, and an empty mapping has none."""
    flat: Settings = {}
    for key, value in tree.items():
        if isinstance(value, dict):
            flat.update(flatten(value, f"{prefix}{key}."))
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def get(tree: Settings, key: str, default: Any = None) -> Any:
    node: Any = tree
    for part in key.split("."):
        if not isinstance(node, dict) or part not in node:
            return default
        node = node[part]
    return node


def put(tree: Settings, key: str, value: Any) -> None:
    *parents, last = key.split(".")
    for part in parents:
        if not isinstance(tree.get(part), dict):
            tree[part] = {}
        tree = tree[part]
    tree[last] = value


def merged(base: Settings, top: Settings) -> Settings:
    result = dict(base)
    for key, value in top.items():
        both = isinstance(value, dict) and isinstance(base.get(key), dict)
        result[key] = merged(base[key], value) if both else value
    return result


def without(tree: Settings, keys: Collection[str], prefix: str = "") -> Settings:
    """Returns a copy that lacks these dotted keys, and the sections that they leave empty."""
    kept = {}
    for name, value in tree.items():
        inner = without(value, keys, f"{prefix}{name}.") if isinstance(value, dict) else value
        if f"{prefix}{name}" not in keys and not (isinstance(value, dict) and value and not inner):
            kept[name] = inner
    return kept


def under(key: str, *prefixes: str) -> bool:
    """Returns whether the key is one of the prefixes or lies inside one."""
    return key in prefixes or ("." in key and under(key.rpartition(".")[0], *prefixes))


def call_text(value: Any) -> str:
    """Returns nested `_target_`s as a label with no spaces, such as ColorJitter(brightness=0.4)+RandomGrayscale."""
    if isinstance(value, dict) and "_target_" in value:
        arguments = ",".join(f"{name}={call_text(inner)}" for name, inner in value.items() if name != "_target_")
        called = str(value["_target_"]).rpartition(".")[2]
        return f"{called}({arguments})" if arguments else called
    if isinstance(value, list) and all(isinstance(inner, dict) for inner in value):
        return "+".join(map(call_text, value)) or "none"
    return str(value).replace(" ", "")

"""Labels of the kind `class`: exactly one class for each image."""

from pkgutil import resolve_name  # TRANSITION


def __getattr__(name: str) -> object:  # TRANSITION
    if name != "Classification":
        raise AttributeError(name)
    return resolve_name(f"{__name__}.task:{name}")

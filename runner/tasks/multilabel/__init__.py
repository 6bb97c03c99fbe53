"""Labels of the kind `tags`: any number of classes for each image."""

from pkgutil import resolve_name  # TRANSITION


def __getattr__(name: str) -> object:  # TRANSITION
    if name != "Multilabel":
        raise AttributeError(name)
    return resolve_name(f"{__name__}.task:{name}")

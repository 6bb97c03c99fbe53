"""Labels of the kind `objects`: boxes, with optional masks or keypoints."""

from pkgutil import resolve_name  # TRANSITION


def __getattr__(name: str) -> object:  # TRANSITION
    if name != "Detection":
        raise AttributeError(name)
    return resolve_name(f"{__name__}.task:{name}")

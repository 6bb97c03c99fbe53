"""Gives a run that recorded only its changed keys the list of its former settings."""

from typing import Any


def with_past(meta: dict[str, Any]) -> dict[str, Any]:
    """Undoing the changes one by one leads back to the first settings. Those of step 0 never took a step."""
    past = []
    for change in meta.get("changes", []):
        key, step = change["key"], change["step"]
        if key == "ranks" and step:
            past.append({"until": step, "values": {}, "ranks": change["old"]})
        elif " " not in key and step:  # The name of an ingredient, such as "code (mine)", has a space.
            past.append({"until": step, "values": {key: change["old"]}})
    return {"past": past} | meta

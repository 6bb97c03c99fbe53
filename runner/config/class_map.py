"""Reads and writes the value of `data.classes`.

It is saved as one line of text. As a nested mapping, a class's name would become part of a dotted key, and a dropped
class would look like a key that is not set.
"""

import json
import re
import unicodedata
from collections.abc import Iterator, Mapping
from typing import Any

ClassMap = Mapping[str, str | None]  # Each class gets its new name, or None if it is dropped.

_QUOTED = r"""(?:"(?:[^"\\]|\\.)*"|'[^']*')"""
_BARE = r"""[^\s"':,{}](?:[^:,{}]*[^\s:,{}])?"""
_ENTRY = re.compile(rf"\s*({_QUOTED}|{_BARE})\s*:\s*({_QUOTED}|{_BARE})\s*(?:,\s*|$)")
_NULL = ("null", "Null", "NULL", "~")
_FORM = (
    'should be a mapping such as "{rose: roses, junk: null}". Quote the whole argument for the shell, and '
    "inside it a name that has a comma, a colon or a brace"
)


def class_map(value: Any) -> dict[str, str | None]:
    """Returns the mapping that a YAML file or the command line gives. Raises ValueError for any other value."""
    if value is None:
        return {}
    names: dict[str, str | None] = {}
    for old, new in value.items() if isinstance(value, dict) else _entries(str(value).strip()):
        if _name(old) in names:
            raise ValueError(f"should name the class {old} only once")
        names[_name(old)] = None if new is None else _name(new)
    return names


def as_text(names: ClassMap) -> str | None:
    """Returns the one form in which a mapping is saved, or None if it changes nothing."""
    entries = [f"{_written(old)}: {_written(new)}" for old, new in sorted(names.items()) if old != new]
    return f"{{{', '.join(entries)}}}" if entries else None


def alternatives(typed: str) -> list[str]:
    """Splits a sweep's list, such as null,{junk: null}, into its values. Any other text is one value."""
    values = re.findall(rf"(\{{(?:{_QUOTED}|[^{{}}\"])*\}}|null)(?:,|$)", typed)
    return values if ",".join(values) == typed else [typed]


def _entries(text: str) -> Iterator[tuple[str, str | None]]:
    """Reads names as text. Hydra's grammar and YAML would make numbers of 007 and 1_2, and refuse or misread others."""
    if not (text.startswith("{") and text.endswith("}")):
        raise ValueError(_FORM)
    inner, position = text[1:-1].strip(), 0
    while position < len(inner):
        if not (entry := _ENTRY.match(inner, position)):
            raise ValueError(_FORM)
        old, new = entry.groups()
        if new.lower() == "none":
            raise ValueError(f"should say null to drop {old}. For a class that is called {new}, quote that name")
        yield _unquoted(old), None if new in _NULL else _unquoted(new)
        position = entry.end()


def _unquoted(name: str) -> str:
    if name.startswith('"'):
        return json.loads(name)
    return name[1:-1] if name.startswith("'") else name


def _name(value: Any) -> str:
    if isinstance(value, bool):
        raise ValueError("should have names such as yes, no, on and off in quotes, since YAML reads them as truths")
    if not isinstance(value, str | int | float) or not str(value).strip():
        raise ValueError(_FORM)
    return unicodedata.normalize("NFC", str(value))


def _written(name: str | None) -> str:
    if name is None:
        return "null"
    is_plain = re.fullmatch(r"\w([\w .-]*\w)?", name) and name.lower() not in ("null", "none")
    return name if is_plain else json.dumps(name, ensure_ascii=False)

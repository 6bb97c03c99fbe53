"""Loads a JSON file and reads columns from its records, naming the record when one is wrong."""

import gc
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypedDict

import msgspec
import numpy as np

from runner.errors import UserError, some
from runner.text import read_text

MAX_JSON_BYTES = 4 * 2**30


@contextmanager
def collector_paused() -> Iterator[None]:
    """Pauses the garbage collector, which would walk millions of new objects over and over, and find no garbage."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


class _Unmasked(TypedDict, total=False):
    """Lists every key of an annotation that is read, but for its segmentation."""

    id: Any
    image_id: Any
    category_id: Any
    bbox: Any
    area: Any
    iscrowd: Any
    keypoints: Any
    attributes: Any
    segments_info: Any


def load_json(path: Path, masks: bool = True) -> Any:
    """Without `masks`, segmentations may be left out: they are most of a large file's time and memory."""
    text = read_text(path, MAX_JSON_BYTES)
    if not masks:
        # Whatever this strict parser dislikes, such as NaN, is left to json, which reads it or says where it is wrong.
        with suppress(msgspec.MsgspecError, RecursionError, ValueError):
            document = {
                key: msgspec.json.decode(part, type=list[_Unmasked] if key == "annotations" else Any)
                for key, part in msgspec.json.decode(text, type=dict[str, msgspec.Raw]).items()
            }
            if all(item.get("bbox") for item in document.get("annotations", [])):  # Otherwise a mask is needed.
                return document
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        hint = " Is the file cut short?" if error.pos >= len(error.doc.rstrip()) or "Unterminated" in error.msg else ""
        raise UserError(
            f"{path}, line {error.lineno}, column {error.colno}: not valid JSON ({error.msg}).{hint}"
        ) from None
    except RecursionError:
        raise UserError(f"{path} is nested about a thousand levels deep or more, the limit. COCO needs five.") from None
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}") from None


def id_key(value: Any) -> int | str | None:
    """Returns one spelling for an id, which scripts write as 7, 7.0 or "7"."""
    if isinstance(value, str):
        text = value.strip()
        return int(text.partition(".")[0]) if re.fullmatch(r"(0|-?[1-9]\d{0,30})(\.0+)?", text) else text or None
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value if isinstance(value, int) and not isinstance(value, bool) else None


class RecordList:
    """Holds the images, categories or annotations of a file, which `kind` names in messages."""

    def __init__(self, items: Any, kind: str, origin: object) -> None:
        if isinstance(items, dict) and all(isinstance(item, dict) for item in items.values()):
            items = list(items.values())  # They are keyed by id, as pycocotools holds them in memory.
        if not isinstance(items, list):
            raise UserError(f"{origin}: the {kind} records must be a list.")
        self.items: list[dict[str, Any]] = items
        self._kind, self._origin = kind, origin
        if set(map(type, items)) - {dict}:
            place = next(index for index, item in enumerate(items) if not isinstance(item, dict))
            raise UserError(f"{origin}: {kind} number {place + 1} is not an object.")

    def __len__(self) -> int:
        return len(self.items)

    def label(self, index: int) -> str:
        if place := self.items[index].get("_place"):  # The record comes from a file of another format.
            return str(place)
        own = self.items[index].get("id")
        number = f"number {index + 1}"
        return f"{self._kind} {number}" if own is None else f"{self._kind} {str(own)[:40]} ({number})"

    def refuse(self, index: int, reason: str) -> UserError:
        return UserError(f"{self._origin}: {self.label(index)} {reason}.")

    def column(self, key: str) -> list[Any]:
        return [item.get(key) for item in self.items]

    def references(self, key: str, places: dict[Any, int], what: str) -> np.ndarray:
        """Returns each record's place among the things that its `key` refers to."""
        values = self.column(key)
        try:
            return np.fromiter(map(places.__getitem__, values), np.int64, len(values))
        except (KeyError, TypeError):
            found = [places.get(id_key(value), -1) for value in values]
        if -1 in found:
            index = found.index(-1)
            if values[index] is None:
                raise self.refuse(index, f"has no {key}")
            known = f"the {what} ({some(list(places))})"
            raise self.refuse(index, f"has {key} {_brief(values[index])}, which is not among {known}")
        return np.array(found, dtype=np.int64)

    def numbers(self, key: str, values: Sequence[Any], width: int | None = None) -> np.ndarray:
        """Returns one finite number for each record, or `width` of them. Numbers written as text are read too."""
        shape = (len(values),) if width is None else (len(values), width)
        if (array := _finite(values)) is not None and (array.shape == shape or not len(values)):
            return array.reshape(shape)
        array = np.empty(shape)
        for index, value in enumerate(values):
            if (row := _finite(value)) is None or row.size != (1 if width is None else width):
                wanted = "a finite number" if width is None else f"{width} finite numbers"
                reason = f"has no {key}" if value is None else f"has {key} {_brief(value)}, not {wanted}"
                raise self.refuse(index, reason)
            array[index] = row.reshape(shape[1:])
        return array


def _finite(values: Any) -> np.ndarray | None:
    """Returns the values as an array, or None unless all are finite numbers."""
    try:
        array = np.array(values, dtype=np.float64)
    except (TypeError, ValueError, OverflowError):
        return None
    return array if np.isfinite(array).all() else None


def _brief(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) < 80 else f"{text[:77]}..."

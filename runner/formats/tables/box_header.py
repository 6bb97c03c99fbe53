"""Tells from a table's header whether each row is a box, and which columns hold it."""

import re
from dataclasses import dataclass
from pathlib import Path

from runner.data.listing import Listing
from runner.formats.tables.columns import plain

# A bare width and height come last, because beside any other pair they are the image's.
_SIZES = ("boxwidth boxheight", "bboxwidth bboxheight", "boxw boxh", "bboxw bboxh", "w h", "width height")
_STARTS = {
    **dict.fromkeys(["bboxx bboxy", "boxx boxy", "x y", "xmin ymin", "left top"], "xywh"),
    **dict.fromkeys(["xcenter ycenter", "cx cy", "centerx centery"], "centre"),
}
_FORMS = {  # in order of preference
    "xmin ymin xmax ymax": "xyxy",
    "x1 y1 x2 y2 x3 y3 x4 y4": "corners",
    "x0 y0 x1 y1 x2 y2 x3 y3": "corners",
    "x1 y1 x2 y2": "xyxy",
    "x0 y0 x1 y1": "xyxy",
    "left top right bottom": "xyxy",
    "bboxx1 bboxy1 bboxx2 bboxy2": "xyxy",
    **{f"{start} {size}": form for size in _SIZES for start, form in _STARTS.items()},
    "bbox": "list",
}
_ANGLES = ("angle", "theta", "rotation")


@dataclass(frozen=True)
class BoxColumns:
    places: list[int]
    form: str
    angle: int | None


def box_columns(header: list[str]) -> BoxColumns | None:
    names = [plain(cell) for cell in header]
    found = next((wanted for wanted in _FORMS if set(wanted.split()) <= set(names)), None)
    if not found or len(names) < 2:
        return None
    angle = next((names.index(name) for name in _ANGLES if name in names), None)
    return BoxColumns([names.index(name) for name in found.split()], _FORMS[found], angle)


def holds_boxes(file: Path) -> bool:
    start = Listing(file).start_of(file.name)
    if file.suffix.lower() == ".jsonl":
        return b'"bbox' in start
    return any(box_columns(re.split(r"[,;\t|]", line)) for line in start.decode(errors="ignore").splitlines()[:30])

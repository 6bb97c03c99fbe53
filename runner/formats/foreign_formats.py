"""Names the label formats that the runner does not read, and says what to export in their place."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from runner.data.listing import Listing

_IMAGE = rb"\.(?i:jpe?g|png|bmp|tiff?|webp)"
_NUMBER = rb"-?\d+(\.\d+)?"
_CONVERT = "Convert it to COCO or YOLO, for example with Datumaro or FiftyOne."
_TO_CSV = "For classes, list each file and its label in a CSV table."


@dataclass(frozen=True)
class ForeignFormat:
    name: str
    endings: tuple[str, ...]
    marks: tuple[bytes, ...]  # patterns that are all in the file's start
    advice: str
    is_for_one_image: bool = False  # If so, the file must have an image's name, since numbers alone tell too little.


_LABEL_STUDIO = "In Label Studio, export boxes as COCO or YOLO, and choices as CSV."
_VIA = "In VIA, choose Annotation, then Export Annotations (COCO format)."
_FORMATS = [
    ForeignFormat(
        "CVAT's XML",
        (".xml",),
        (rb"<annotations>", rb"<(meta|image|track)[\s>]"),
        "In CVAT, export boxes and polygons as COCO 1.0, and tags as ImageNet 1.0.",
    ),
    ForeignFormat(
        "the XML of MIT's LabelMe",
        (".xml",),
        (rb"<polygon>", rb"<pt>", rb"(?s)\A(?!.*<bndbox>)"),
        "Export it as COCO or Pascal VOC from the tool that wrote it.",
    ),
    ForeignFormat("dlib's XML", (".xml",), (rb"<dataset>", rb"<image file="), _CONVERT),
    ForeignFormat(
        "CreateML's JSON",
        (".json",),
        (rb"\A\W*\[", rb'"annotations?"\s*:', rb'"coordinates"\s*:'),
        "Export it as COCO, YOLO or Pascal VOC from the tool that wrote it, such as Roboflow or labelImg.",
    ),
    ForeignFormat("VIA's JSON", (".json",), (rb'"(shape_attributes|_via_settings|file_attributes)"\s*:',), _VIA),
    ForeignFormat("VIA's CSV", (".csv",), (rb"region_shape_attributes",), _VIA),
    ForeignFormat(
        "Label Studio's JSON",
        (".json",),
        (rb"\A\W*[\[{]", rb'"(from_name|lead_time|rectanglelabels|polygonlabels)"\s*:'),
        _LABEL_STUDIO,
    ),
    ForeignFormat("Label Studio's CSV of regions", (".csv", ".tsv"), (rb'""original_width""',), _LABEL_STUDIO),
    ForeignFormat(
        "Datumaro's JSON",
        (".json",),
        (rb'"categories"\s*:\s*\{\s*"label"',),
        "Export it as COCO 1.0 from CVAT or Datumaro.",
    ),
    ForeignFormat(
        "Supervisely's JSON", (".json",), (rb'"classTitle"\s*:',), "In Supervisely, run the app Export to COCO."
    ),
    ForeignFormat("VoTT's JSON", (".json",), (rb'"assets?"\s*:', rb'"regions"\s*:'), "In VoTT, export Pascal VOC."),
    ForeignFormat("the JSON of BDD100K and Scalabel", (".json",), (rb'"box2d"\s*:',), _CONVERT),
    ForeignFormat("Cityscapes' JSON", (".json",), (rb'"imgHeight"\s*:', rb'"objects"\s*:'), _CONVERT),
    ForeignFormat("Labelbox's export", (".ndjson", ".json"), (rb'"(data_row|Labeled Data)"\s*:',), _CONVERT),
    ForeignFormat("a SageMaker manifest", (".manifest", ".json", ".jsonl"), (rb'"source-ref"\s*:',), _CONVERT),
    ForeignFormat(
        "Keras YOLO text",
        (".txt",),
        (_IMAGE + rb" +(" + _NUMBER + rb",){4}\d+",),
        "Export it as YOLO Darknet, YOLOv8 or COCO from the tool that wrote it, such as Roboflow.",
    ),
    ForeignFormat(
        "a table of boxes with no header",
        (".csv", ".txt"),
        (rb"\A[^\n]*" + _IMAGE + rb"(,[^,\n]+)?(?=[^\n]*\d\d)([, ]" + _NUMBER + rb"){4}",),
        "Save it as CSV under a header that names the columns, such as file,xmin,ymin,xmax,ymax,label.",
    ),
    ForeignFormat("WIDER FACE's text", (".txt",), (_IMAGE + rb"\s*\n\d+\s*\n(\d+ ){4}",), _CONVERT),
    ForeignFormat("KITTI's text", (".txt",), (rb"\A[A-Za-z_]+( " + _NUMBER + rb"){14}",), _CONVERT),
    ForeignFormat("DOTA's text", (".txt",), (rb"(?m)^(" + _NUMBER + rb" ){8}[A-Za-z]",), _CONVERT),
    ForeignFormat("the text of MOT or VisDrone", (".txt",), (rb"\A\d+,\d+,(" + _NUMBER + rb",){5}",), _CONVERT),
    ForeignFormat(
        "text with boxes in pixels",
        (".txt",),
        (rb"\A\w[^\n]{0,40}?(?=[^\n]* [1-9]\d)( " + _NUMBER + rb"){4}\s*?(\n|\Z)",),
        "YOLO's lines hold a class's number and fractions of the image's size. Export the labels as YOLO or COCO.",
        is_for_one_image=True,
    ),
    ForeignFormat("TFRecord", (".tfrecord", ".tfrecords", ".record"), (), "Export it as COCO or as class folders."),
    ForeignFormat("a workbook", (".xlsx", ".xls", ".ods", ".numbers"), (), "Save its sheet as CSV."),
    ForeignFormat(
        "MATLAB's format", (".mat",), (), f"If it holds boxes or outlines, write them out as COCO. {_TO_CSV}"
    ),
    ForeignFormat(
        "LabelMe's flags",
        (".json",),
        (rb'"shapes"\s*:\s*\[\s*\]', rb'"flags"\s*:\s*\{[^}]*true'),
        f"LabelMe has no export for them. {_TO_CSV}",
    ),
]


def foreign_format_of(name: str, start: bytes) -> ForeignFormat | None:
    for kind in _FORMATS:
        if name.lower().endswith(kind.endings) and all(re.search(mark, start) for mark in kind.marks):
            return kind
    return None


def files_with(listing: Listing, names: Iterable[str], mark: bytes, size: int = 2**14) -> Iterator[str]:
    """Yields the files that have the pattern in their first `size` bytes, and are in no foreign format."""
    for name in names:
        if re.search(mark, start := listing.start_of(name, size)) and not foreign_format_of(name, start[: 2**14]):
            yield name


def foreign_labels(listing: Listing, names: Iterable[str] | None = None) -> str | None:
    """Returns a message about the first file, of all or of those `names`, that is in such a format."""
    if names is None:
        names = listing.ending_in(*dict.fromkeys(ending for kind in _FORMATS for ending in kind.endings))
    for name in names:
        kind = foreign_format_of(name, listing.start_of(name))
        if kind and (not kind.is_for_one_image or listing.is_named_after_an_image(name)):
            return f"{listing.folder / name} is {kind.name}, which the runner does not read. {kind.advice}"
    return None

"""Tells the masks of a set for segmentation from the photographs that they belong to."""

import re
from bisect import bisect_left
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from runner.data.images import UnreadableImage, read_image
from runner.data.listing import folded, folder_of, stem_of
from runner.errors import UserError
from runner.formats.index_cache import cached
from runner.machine import in_threads

_WORD = (
    r"masks?|labels?|labelids|annot(ation)?s?|gt(fine|coarse)?|manual|ground[\W_]?truths?|trimaps?|"
    r"seg(mentation|map)?s?|segmentation(class|object)"
)
_WORD_STARTS = ("mask", "label", "annot", "gt", "manual", "ground", "trimap", "seg")
_MASK_FOLDER = re.compile(rf"(.*[\W_]|train|valid|val|test)?({_WORD})([\W_].*)?")
_MASK_FILE = re.compile(rf"(.+?)[\W_]({_WORD})([\W_]?\d)?|({_WORD})[\W_](.+)")
_PHOTO_WORD = re.compile(r"^(image|img)[\W_]|[\W_](image|img|sat|rgb)$")
_LOSSLESS = (".png", ".bmp", ".gif", ".tif", ".tiff", ".pgm", ".pbm")


def masks_among(root: Path, images: Sequence[str], most: int | None = None) -> list[str]:
    """Returns the images that are named after another and look like its mask, among the `most` first suspects.

    Names alone do not tell, since mask/1.jpg and no_mask/1.jpg are faces of two classes.
    """
    pairs = _suspects(images)[:most]
    if not pairs:
        return []

    def find() -> list[str]:
        answers = in_threads(lambda index: _is_mask_of(*(root / name for name in pairs[index])), range(len(pairs)))
        return [mask for (mask, _), is_mask in zip(pairs, answers, strict=True) if is_mask]

    return cached(("masks", str(root), most), (root / name for pair in pairs for name in pair), find, list[str])


def segmentation_refusal(mask: Path) -> UserError:
    return UserError(
        f"{mask} is a mask of another image, so this seems to be a set for semantic segmentation, and the runner does "
        "not train on masks as pictures. To find objects, export the labels as COCO or YOLO polygons and use "
        "experiment=detect."
    )


def _suspects(images: Sequence[str]) -> list[tuple[str, str]]:
    """Returns each image that its name, its folder or its format marks as a mask, with the photograph of that name."""
    names = "\n".join([*images, ""]).lower()
    lossless = sum(names.count(f"{suffix}\n") for suffix in _LOSSLESS)
    if lossless in (0, len(images)) and not any(start in names for start in _WORD_STARTS):
        return []  # Most sets end here, which spares them the slower test of each name.
    folders = set(map(folder_of, images))
    mask_folders = {folder for folder in folders if any(map(_MASK_FOLDER.fullmatch, folded(folder).split("/")))}
    photographs: dict[str, list[str]] = {}
    named: list[tuple[str, str]] = []
    for image in images:
        stem = folded(stem_of(image))
        if match := _MASK_FILE.fullmatch(stem):
            named.append((image, match.group(1) or match.group(match.re.groups)))
        elif folder_of(image) in mask_folders:
            named.append((image, stem))
        else:
            photographs.setdefault(_PHOTO_WORD.sub("", stem), []).append(image)
    beside = {
        image.rpartition(".")[0]: image for own in photographs.values() for image in own if not _is_lossless(image)
    }
    pairs = [
        (image, beside[stem])
        for own in photographs.values()
        for image in own
        if _is_lossless(image) and (stem := image.rpartition(".")[0]) in beside
    ]
    stems = sorted(photographs)
    for mask, stem in named:
        if candidates := photographs.get(_PHOTO_WORD.sub("", stem)) or photographs.get(_with_its_number(stem, stems)):
            top = mask.partition("/")[0]
            pairs.append((mask, next((one for one in candidates if one.partition("/")[0] == top), candidates[0])))
    return pairs


def _with_its_number(stem: str, stems: list[str]) -> str:
    """Returns one of the sorted `stems` that starts with the same number, as 21_training does for 21_manual1."""
    if match := re.match(r".*\d[\W_]", stem) or re.match(r".*\d_", f"{stem}_"):
        place = bisect_left(stems, match.group())
        if place < len(stems) and stems[place].startswith(match.group()):
            return stems[place]
    return ""


def _is_lossless(name: str) -> bool:
    return name.lower().endswith(_LOSSLESS)


def _is_mask_of(mask: Path, photograph: Path) -> bool:
    """A mask is made of a few flat areas, even if JPEG has blurred their edges, and its photograph is not."""
    try:
        return (flatness := _flatness(mask)) > 0.8 and _flatness(photograph) < flatness - 0.15
    except UnreadableImage:  # The checks report that.
        return False


def _flatness(file: Path) -> float:
    """Returns the fraction of the pixels that equal their right neighbour."""
    pixels = read_image(file, 1)[0].numpy()
    return float(np.mean(pixels[:, 1:] == pixels[:, :-1])) if pixels.shape[1] > 1 else 0.0

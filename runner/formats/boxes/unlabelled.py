"""Decides what an image means that the labels say nothing about: it has no objects, or nobody has labelled it."""

from collections.abc import Sequence
from typing import Literal

from runner.errors import UserError, are_many, some
from runner.formats.builder import SourceBuilder

# It says what a format's own tools do with such an image. `marked` means that the export vouches for its being empty.
Usual = Literal["empty", "marked", "skip"]


def count_as_empty(
    builder: SourceBuilder, setting: str | None, split: str, images: Sequence[str], total: int, usual: Usual
) -> bool:
    """Returns whether those `images`, of a split's `total`, have no objects. Otherwise they are to be left out.

    `setting` is data.unlabelled. Leaving images out teaches a model nothing wrong, so only many empty ones need the
    user's word.
    """
    is_empty = usual != "skip" if setting in (None, "usual") else setting == "empty"
    found = f"{len(images):,} of the {total:,} {split} images have no labels ({some(images, 3)})"
    is_to_predict = split == "test" and len(images) == total
    if setting is None and usual == "empty" and not is_to_predict:
        question = (
            f"In {builder.root}, {found}. If they show no object, set data.unlabelled=empty. If they have not been "
            "labelled, or their labels are lost, set data.unlabelled=skip."
        )
        if are_many(len(images), total):
            raise UserError(question)
        if len(images) >= 3 and 3 * len(images) > total:  # In a small split, a few decide the score.
            builder.doubt(question)
    if is_empty:
        builder.inform(f"{found}, and count as having no objects. data.unlabelled=skip leaves them out.")
    else:
        builder.inform(f"{found}, and are left out. data.unlabelled=empty counts them as having no objects.")
    return is_empty


def usual_for_unlisted(images: Sequence[str]) -> Usual:
    """Roboflow exports an image with no annotation or row only if someone has marked it as empty."""
    return "marked" if all(".rf." in image for image in images) else "empty"

"""Turns `predict`'s answers into labels in a folder, which also gets the images and frames that it lacks."""

import io
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from PIL import Image

from runner.data.frames import is_video_name
from runner.data.images import deep_values, opened_image, upright_picture
from runner.data.listing import is_image_name, name_in
from runner.data.stores import ImageFile
from runner.formats.writers import WRITERS
from runner.formats.writers.label_set import LabelSet, Vocabulary
from runner.inference.answers import Answer
from runner.inference.inputs import Inputs
from runner.inference.load import Trained
from runner.setup.data import renames_of
from runner.tasks.builtin import require_builtin
from runner.terminal import shell_path

log = logging.getLogger(__name__)


@contextmanager
def labels_out(
    trained: Trained, inputs: Inputs, context: dict[str, Any], label_format: str, folder: Path
) -> Iterator[Callable[[Answer], dict[str, Any]]]:
    """Gives a function that labels an answer's image, and returns the cells that name it in the ranking."""
    store, threshold = inputs.store, require_builtin(trained.task, "--format").label_threshold(context)
    vocabulary = Vocabulary(
        trained.classes,
        context["category_ids"],
        context.get("keypoints", []),
        context.get("skeleton", []),
        renames_of(trained.config.settings),
    )
    files = [Path(name) for index, name in enumerate(store.names) if index not in store.blobs and is_image_name(name)]
    # No writer replaces a label. A COCO file is written again with more in it, which needs no --overwrite.
    outputs = trained.outputs("predict", overwrite=True, given=store.names)
    labels = WRITERS[label_format](Path(os.path.abspath(folder)), vocabulary, files, outputs)

    def label(answer: Answer) -> dict[str, Any]:
        image = _image_in(labels, inputs, answer)
        objects = [one for one in answer.record["detections"] if one["score"] >= threshold]
        status = "predicted" if labels.add(image, objects) else "existing"
        return {"file": name_in(labels.folder, image), **answer.frame_cells, "status": status}

    try:
        yield label
    except BaseException:
        labels.finish()
        if labels.written:
            log.warning(f"The labels of {labels.written:,} image(s) are kept. Repeating the command adds the others.")
        raise
    labels.finish()
    log.info(
        f"Wrote {label_format} labels for {labels.written:,} image(s) to {shell_path(labels.folder)}: "
        f"{labels.objects:,} object(s) with a score of at least {threshold:.3g}."
    )
    if labels.copied:
        log.info(f"{labels.copied:,} image(s) or frame(s) were not in that folder, and are saved there.")
    if labels.kept:
        log.info(f"{labels.kept:,} image(s) had labels already, which are left as they are.")


def _image_in(labels: LabelSet, inputs: Inputs, answer: Answer) -> Path:
    """Returns the answer's image as a file of the set, and saves it there if it is none yet."""
    name, frame = inputs.store.names[answer.index], answer.frame
    is_file = answer.index not in inputs.store.blobs
    own = labels.own(Path(name)) if is_file else None
    # Training reads the first frame of a GIF or TIFF, so one that lies in the set needs that frame's labels.
    if own and is_image_name(name) and not (frame and frame.number):
        return own
    wanted = own or labels.place_for(inputs.relative_name(answer.index))
    if is_file and is_image_name(name) and not frame:
        return labels.save(wanted, Path(name).read_bytes())
    suffix, content = _as_file(answer.image, may_be_lossy=is_video_name(name))
    stem = f"{wanted.stem}_{frame.number:06}" if frame else wanted.stem
    return labels.save(wanted.with_name(stem + suffix), content)


def _as_file(image: ImageFile, may_be_lossy: bool) -> tuple[str, bytes]:
    """Returns the extension and the content of a file that labelling tools open. A deep image keeps its values."""
    with opened_image(image) as source:
        if deep_values(image) is not None:
            with image.open("rb") as stream:
                return f".{str(source.format).lower()}", stream.read()
        picture: Image.Image = upright_picture(source, image)
        suffix, options = (".jpg", {"format": "JPEG", "quality": 95}) if may_be_lossy else (".png", {"format": "PNG"})
        picture.save(buffer := io.BytesIO(), **options)  # type: ignore[arg-type]
    return suffix, buffer.getvalue()

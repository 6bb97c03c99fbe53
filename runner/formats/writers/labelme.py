"""Writes LabelMe's JSON files, each beside its image."""

import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from runner.errors import UserError
from runner.formats.boxes.labelme import LabelMeFiles
from runner.formats.writers.label_set import Found, SidecarSet, Size, keypoints_of, training_folder
from runner.formats.writers.outlines import outlines

_VERSION = "5.0.1"  # Older releases of LabelMe refuse a file with no version.


class LabelMeSet(SidecarSet):
    format = "labelme"

    def _open(self, given: Sequence[Path]) -> None:
        self._copies = training_folder(self._images, self.folder) or self.folder
        files = LabelMeFiles(str(self.folder))
        files.read_labels()
        self._follow_spellings(one["label"] for one in files.objects())
        self._note_labels({self.folder / image: self.folder / label for image, label in files.owners.items()})
        for image in self._unlabelled(given):
            if os.path.lexists(other := image.with_suffix(".json")):
                raise UserError(
                    f"{other} is not LabelMe's, but has the name that the labels of {image.name} need. Move it, or "
                    "choose another folder with --out."
                )

    def _write(self, image: Path, size: Size, objects: list[Found]) -> bool:
        document: dict[str, object] = {
            "version": _VERSION,
            "flags": {},
            "shapes": [shape for group, found in enumerate(objects, 1) for shape in self._shapes(found, group)],
            "imagePath": image.name,
            "imageData": None,
            "imageHeight": size[1],
            "imageWidth": size[0],
        }
        if self._run.keypoints:  # LabelMe keeps this key, which gives the reader their order.
            document["keypoints"] = self._run.keypoints
        # Older releases read a file in the system's encoding, so it is all ASCII.
        return self._write_new(image.with_suffix(".json"), json.dumps(document, indent=2) + "\n")

    def _shapes(self, found: Found, group: int) -> Iterator[dict[str, Any]]:
        """Yields the object's rectangle or polygons, and its keypoints. If they are several, they share the `group`."""
        x, y, width, height = found["bbox"]
        parts: list[tuple[str, str, Any]] = [(found["label"], "rectangle", [[x, y], [x + width, y + height]])]
        if "segmentation" in found:
            parts = [(found["label"], "polygon", polygon) for polygon in outlines(found)]
        names = self._run.keypoints
        points = zip(names, keypoints_of(found, len(names)), strict=True)
        parts += [(name, "point", [point]) for name, point in points if point]
        for label, kind, corners in parts:
            yield {
                "label": label,
                "points": np.round(corners, 2).tolist(),
                "group_id": group if len(parts) > 1 or names else None,
                "description": "" if kind == "point" else f"score {found['score']:.2f}",
                "shape_type": kind,
                "flags": {},
            }

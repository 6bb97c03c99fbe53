"""Notices coordinates that follow another convention than COCO's, which would train and score without complaint."""

from typing import Any

import numpy as np

from runner.errors import Problem, UserError

_WANTED = "COCO boxes are [x, y, width, height] in pixels."


def doubt_box_format(boxes: np.ndarray, areas: np.ndarray, sizes: np.ndarray, origin: object) -> list[Problem]:
    """Refuses what is plainly another format. `areas` are the file's own, and `sizes` those of each box's image."""
    if len(boxes) and 0 < np.abs(boxes).max() <= 1.01 and sizes.max() > 4:
        raise UserError(f"{origin}: every box lies between 0 and 1, so they are fractions of the image. {_WANTED}")
    could_be_corners = (boxes[:, 2:] >= boxes[:, :2]).all() and (boxes[:, 2:] <= sizes + 1).all()
    far_outside = (boxes[:, :2] + boxes[:, 2:] > 1.1 * sizes).any(axis=1)
    if not could_be_corners or far_outside.sum() < max(3, 0.2 * len(boxes)):
        return []
    message = f"{origin}: {far_outside.sum()} boxes lie far outside their images, and all fit as [x1, y1, x2, y2]."
    if np.allclose(areas, boxes[:, 2] * boxes[:, 3], rtol=0.01):
        return [Problem("warning", f"{message} Their areas say width and height, so they are read so. {_WANTED}")]
    raise UserError(f"{message} {_WANTED}")


def refuse_fractions(boxes: np.ndarray, shapes: list[Any] | None, keypoints: np.ndarray | None, origin: object) -> None:
    """Refuses polygons or keypoints from 0 to 1. Converters from YOLO sometimes scale only the boxes to pixels."""
    if not len(boxes) or (boxes[:, :2] + boxes[:, 2:]).max() <= 4:
        return
    polygons = [polygon for shape in shapes or () if isinstance(shape, list) for polygon in shape]
    if polygons and all(max(polygon) <= 1.01 for polygon in polygons):
        raise UserError(f"{origin}: every polygon lies between 0 and 1, in fractions of the image, not pixels.")
    if keypoints is not None and 0 < keypoints[..., :2].max() <= 1.01:
        raise UserError(f"{origin}: every keypoint lies between 0 and 1, in fractions of the image, not pixels.")

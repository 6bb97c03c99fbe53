"""Adds a detector's predictions to a folder as labels, which that format's tools and readers take."""

from runner.formats.writers.coco import CocoSet
from runner.formats.writers.label_set import LabelSet
from runner.formats.writers.labelme import LabelMeSet
from runner.formats.writers.yolo import YoloSet

WRITERS: dict[str, type[LabelSet]] = {writer.format: writer for writer in (YoloSet, CocoSet, LabelMeSet)}

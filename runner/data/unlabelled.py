"""Images to predict on, as a split of the kind that the model was trained on."""

import numpy as np

from runner.coco.reading import parse_coco
from runner.data.images import upright_size
from runner.data.objects import ObjectSplit
from runner.data.photos import PhotoSplit
from runner.data.preprocessing import Preprocessing
from runner.data.splits import Split
from runner.data.stores import Store


def unlabelled_split(store: Store, preprocessing: Preprocessing, classes: list[str]) -> Split:
    """The images must be readable."""
    if preprocessing.kind != "detection":
        return PhotoSplit(store, np.zeros(len(store), dtype=np.int64), classes)
    sizes = (upright_size(store.file(index)) for index in range(len(store)))
    images = [{"id": index, "width": width, "height": height} for index, (width, height) in enumerate(sizes)]
    return ObjectSplit(parse_coco({"images": images, "categories": []}, "images").annotations, store)

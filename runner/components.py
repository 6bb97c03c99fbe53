"""Everything that a shipped config names as a `_target_`.

Saved configs outlive refactors, so these names and their arguments never change.
"""

from runner.data.builtin import cifar10, cifar100, digits, fashion_mnist
from runner.data.coco import coco
from runner.data.custom import custom_data
from runner.data.folders import image_folder
from runner.data.samplers import (
    BalancedSampler,
    EpochSampler,
    EpochSubsetSampler,
    RepeatFactorSampler,
    StreamSampler,
    StreamSubsetSampler,
)
from runner.data.shapes import shapes
from runner.data.table import label_table
from runner.models.classifiers import timm_classifier, torchvision_classifier
from runner.models.detectors import backbone_detector, torchvision_detector
from runner.models.small import mlp, small_cnn
from runner.runs.loggers import TensorBoardLogger
from runner.runs.wandb_logger import WandbLogger
from runner.tasks.classification import Classification
from runner.tasks.detection import Detection

__all__ = [
    "BalancedSampler",
    "Classification",
    "Detection",
    "EpochSampler",
    "EpochSubsetSampler",
    "RepeatFactorSampler",
    "StreamSampler",
    "StreamSubsetSampler",
    "TensorBoardLogger",
    "WandbLogger",
    "backbone_detector",
    "cifar10",
    "cifar100",
    "coco",
    "custom_data",
    "digits",
    "fashion_mnist",
    "image_folder",
    "label_table",
    "mlp",
    "shapes",
    "small_cnn",
    "timm_classifier",
    "torchvision_classifier",
    "torchvision_detector",
]

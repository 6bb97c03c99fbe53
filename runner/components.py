"""Everything that a shipped config names as a `_target_`.

Saved configs outlive refactors, so these names and their arguments never change.
"""

from runner.data.custom import custom_data
from runner.data.readers.cifar import cifar10, cifar100
from runner.data.readers.coco import coco
from runner.data.readers.digits import digits
from runner.data.readers.fashion_mnist import fashion_mnist
from runner.data.readers.folders import image_folder
from runner.data.readers.shapes import shapes
from runner.data.readers.table import label_table
from runner.data.samplers import (
    BalancedSampler,
    EpochSampler,
    EpochSubsetSampler,
    RepeatFactorSampler,
    StreamSampler,
    StreamSubsetSampler,
)
from runner.loggers.tensorboard import TensorBoardLogger
from runner.loggers.wandb_logger import WandbLogger
from runner.models.classifiers import timm_classifier, torchvision_classifier
from runner.models.detectors import backbone_detector, torchvision_detector
from runner.models.small import mlp, small_cnn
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

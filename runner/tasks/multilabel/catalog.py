"""The keys and entry of the multi-label task, which takes classification's readers and models."""

from typing import TYPE_CHECKING

from runner.config.entries import TaskEntry
from runner.config.tree import Settings
from runner.tasks.classification.catalog import ClassData, ClassifierKeys, ClassTaskKeys, FolderKeys

if TYPE_CHECKING:
    from runner.config.schema import Config


class MultilabelKeys(ClassTaskKeys):
    def implied(self, config: "Config") -> Settings:
        return {"data.labels": "multi"} if isinstance(config.data, FolderKeys) else {}

    def check(self, config: "Config") -> None:
        self.check_monitor(config, "loss|mAP|macro_f1|micro_f1", "val/mAP, val/macro_f1, val/micro_f1, val/loss")


ENTRIES = [
    TaskEntry(
        "runner.tasks.multilabel.task.Multilabel",
        "multilabel",
        MultilabelKeys,
        readers=ClassData,
        models=ClassifierKeys,
    )
]

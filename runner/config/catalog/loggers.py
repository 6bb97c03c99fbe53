"""The loggers. A logger's keys lie under its file's name, as in logger.wandb.project."""

from typing import Annotated, Literal

from runner.config.entries import LoggerEntry
from runner.config.keys import Name, Section, Spelling
from runner.config.values import ListOf, Text, Word, matching

Project = Annotated[Text, matching(r"[^/\\,#?%:]{1,128}", r"a name without any of / \ , # ? % :")]


class WandbKeys(Section):
    project: Annotated[Project | None, Spelling.TEXT]
    entity: Name
    name: Name
    group: Name
    job_type: Name
    tags: ListOf[Annotated[Text, matching(r".{1,64}", "tags of at most 64 characters")]]
    images: bool
    log_model: bool
    dashboard: bool
    mode: Word[Literal["auto", "online", "offline", "disabled"]]


ENTRIES = [
    LoggerEntry("runner.loggers.wandb_logger.WandbLogger", "wandb", WandbKeys),
    LoggerEntry("runner.loggers.tensorboard.TensorBoardLogger", "tensorboard", extra=("tensorboard", "tensorboard")),
]

"""The loggers. A logger's keys lie under its file's name, as in logger.wandb.project."""

from runner.config.catalog.entry import Entry
from runner.config.keys import Key, Spelling
from runner.config.rules import boolean, list_of, matching, one_of, optional, text

_NAME = Key(optional(text), spelling=Spelling.TEXT)
_PROJECT = matching(r"[^/\\,#?%:]{1,128}", r"a name without any of / \ , # ? % :")

ENTRIES = [
    Entry(
        "logger",
        "runner.loggers.wandb_logger.WandbLogger",
        "wandb",
        {
            "project": Key(optional(_PROJECT), spelling=Spelling.TEXT),
            "entity": _NAME,
            "group": _NAME,
            "name": Key(optional(text), spelling=Spelling.TEXT, released=None),
            "job_type": Key(optional(text), spelling=Spelling.TEXT, released=None),
            "images": Key(boolean, released=False),  # older runs sent pictures unasked, and must stop
            "log_model": Key(boolean, released=False),
            "tags": Key(list_of(matching(r".{1,64}", "of at most 64 characters"))),
            "mode": Key(one_of("auto", "online", "offline", "disabled")),
        },
    ),
    Entry(
        "logger",
        "runner.loggers.tensorboard.TensorBoardLogger",
        "tensorboard",
        extra=("tensorboard", "tensorboard"),
    ),
]

"""What the runner knows about a component without importing it. Each group has its own type of entry."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

from runner.config.data_keys import DataKeys
from runner.config.keys import Section
from runner.config.tree import Settings


@dataclass(frozen=True)
class Entry:
    """An entry without a `home` stands for a component of the user's own."""

    group: ClassVar[str]

    home: str = ""  # This is where the class or function lives today.
    file: str = ""  # This YAML file of the group gives the keys that a config leaves out.
    keys: type[Section] = Section
    _: KW_ONLY
    alias: str | None = None  # This is the name in runner.components for another library's class.
    extra: tuple[str, str] | None = None  # These are the module that it needs, and the extra that provides it.

    @property
    def is_builtin(self) -> bool:
        return bool(self.home)

    @property
    def name(self) -> str:
        return self.alias or self.home.rpartition(".")[2]

    @property
    def target(self) -> str:
        """The name that saved configs hold, which outlives any move of `home`."""
        return f"runner.components.{self.name}" if self.alias or self.home.startswith("runner.") else self.home

    @property
    def place(self) -> str:
        """The dotted key of the component's section."""
        return self.group


@dataclass(frozen=True)
class Reader(Entry):
    group = "data"

    keys: type[DataKeys] = DataKeys
    _: KW_ONLY
    format: str | None = None  # A reader that can recognise its data says here what that is called.
    is_general: bool = False  # It hands data that is not its own to the reader that recognises it.
    is_small: bool = False  # With a small model, it gains little from more threads.
    shareable: bool = True  # A sweep's jobs may share what it has read.


@dataclass(frozen=True)
class ModelFamily(Entry):
    group = "model"

    _: KW_ONLY
    describe: str | None = None  # This function gives the `Description` of a model without building it.
    is_small: bool = False  # With a small data set, it gains little from more threads.
    channels_last: bool = False  # That memory layout is its default.
    fixed_graph: bool = False  # Every step uses the same parameters.
    # Given the model's settings, this returns whether naming pretrained weights also changes what is built.
    shaped_by_weights: Callable[[Settings], bool] = lambda model: False


@dataclass(frozen=True)
class TaskEntry(Entry):
    group = "task"

    _: KW_ONLY
    readers: type[DataKeys] = DataKeys  # It takes the readers whose keys derive from these.
    models: type[Section] = Section  # It takes the model families whose keys derive from these.
    recipe: str | None = None  # This experiment suits a user's own data.
    purpose: str = ""  # These words complete "Add experiment=RECIPE to ...".


@dataclass(frozen=True)
class OptimizerEntry(Entry):
    group = "optimizer"

    _: KW_ONLY
    # Given the optimizer's settings, this returns whether it multiplies matrices in bf16, whatever trainer.amp is.
    uses_bf16: Callable[[Settings], bool] = lambda optimizer: False
    takes_any_layout: bool = True  # It is known to work on channels-last weights.


@dataclass(frozen=True)
class SamplerEntry(Entry):
    group = "sampler"


@dataclass(frozen=True)
class LoggerEntry(Entry):
    group = "logger"

    @property
    def place(self) -> str:
        return f"{self.group}.{self.file}"


@dataclass(frozen=True)
class WatcherEntry(LoggerEntry):
    group = "watch"

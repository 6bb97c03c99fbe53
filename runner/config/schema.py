"""`Config`, the typed view of validated settings."""

import copy
from collections.abc import Mapping
from typing import Any

from runner.config.catalog import Entries
from runner.config.catalog.samplers import SamplerKeys
from runner.config.catalog.schedulers import SCHEDULERS, SchedulerKeys
from runner.config.data_keys import DataKeys
from runner.config.keys import Role, Section
from runner.config.root_keys import RootKeys
from runner.config.tree import Settings, put


class Config(RootKeys):
    """Each component's section is the struct that its entry names."""

    settings: Settings  # This is the saved form, which also holds the arguments of the user's own components.
    data: DataKeys
    task: Section
    model: Section
    optimizer: Section
    sampler: SamplerKeys
    scheduler: SchedulerKeys

    @staticmethod
    def of(settings: Settings) -> "Config":
        """Returns the view of settings that were validated before. It checks nothing and imports nothing."""
        structs = {group: entry.keys for group, entry in vars(Entries.of(settings)).items()}
        structs["scheduler"] = SCHEDULERS.get(str(settings["scheduler"].get("name")), SchedulerKeys)
        sections = {group: struct.view(settings[group]) for group, struct in structs.items()}
        return Config.model_construct(settings=settings, **dict(RootKeys.view(settings)), **sections)

    @property
    def entries(self) -> Entries:
        return Entries.of(self.settings)

    @property
    def is_pretrained(self) -> bool:
        """Whether the run starts from trained weights."""
        return bool(self.init_from or self.node("model").get("pretrained"))

    def node(self, group: str) -> Settings:
        """Returns a component's `_target_` and arguments."""
        return dict(self.settings.get(group) or {})

    def keys_with(self, *roles: Role) -> list[str]:
        """Returns the keys that have one of these roles in this config's own components."""
        marks = RootKeys.marks()
        for entry in vars(self.entries).values():
            marks |= entry.keys.marks(f"{entry.place}.")
        return [name for name in marks if any(role in marks[name] for role in roles)]

    def with_values(self, values: Mapping[str, Any]) -> "Config":
        """Returns a copy in which these dotted keys have these values."""
        settings = copy.deepcopy(self.settings)
        for name, value in values.items():
            put(settings, name, value)
        return Config.of(settings)

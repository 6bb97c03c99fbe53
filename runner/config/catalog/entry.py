# TRANSITION
from runner.config.schema import Config
from runner.config.tree import Settings


def rank_count(settings: Settings) -> int:
    return Config.of(settings).trainer.ranks

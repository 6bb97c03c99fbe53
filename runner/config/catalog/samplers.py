"""The samplers."""

from functools import partial

from runner.config.catalog.entry import Entry, IdleCases
from runner.config.keys import Key
from runner.config.rules import optional, share, whole
from runner.config.tree import Settings

_SUBSET = {"subset_ratio": Key(share), "subset_size": Key(optional(whole())), "subset_seed": Key(whole(0))}


def _counted(settings: Settings) -> IdleCases:
    return [(settings["sampler"].get("subset_size"), "sampler.subset_ratio", "while sampler.subset_size is set")]


_sampler = partial(Entry, "sampler")

ENTRIES = [
    _sampler("runner.data.samplers.EpochSampler", "epoch"),
    _sampler("runner.data.samplers.StreamSampler", "stream"),
    _sampler("runner.data.samplers.EpochSubsetSampler", "epoch_subset", _SUBSET, idle=_counted),
    _sampler("runner.data.samplers.StreamSubsetSampler", "stream_subset", _SUBSET, idle=_counted),
    _sampler("runner.data.samplers.BalancedSampler", "balanced"),
    _sampler("runner.data.samplers.RepeatFactorSampler", "repeat_factor", {"threshold": Key(share)}),
]

"""The samplers."""

from functools import partial

from runner.config.catalog.entry import Entry, IneffectiveKeys
from runner.config.keys import Key
from runner.config.rules import optional, share, whole
from runner.config.tree import Settings

_SUBSET = {"subset_ratio": Key(share), "subset_size": Key(optional(whole())), "subset_seed": Key(whole(0))}


def _counted(settings: Settings) -> IneffectiveKeys:
    return [(settings["sampler"].get("subset_size"), "sampler.subset_ratio", "while sampler.subset_size is set")]


_sampler = partial(Entry, "sampler")

ENTRIES = [
    _sampler("runner.loading.samplers.EpochSampler", "epoch"),
    _sampler("runner.loading.samplers.StreamSampler", "stream"),
    _sampler("runner.loading.samplers.EpochSubsetSampler", "epoch_subset", _SUBSET, ineffective=_counted),
    _sampler("runner.loading.samplers.StreamSubsetSampler", "stream_subset", _SUBSET, ineffective=_counted),
    _sampler("runner.loading.samplers.BalancedSampler", "balanced"),
    _sampler("runner.loading.samplers.RepeatFactorSampler", "repeat_factor", {"threshold": Key(share)}),
]

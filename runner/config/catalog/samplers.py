"""The samplers."""

from typing import TYPE_CHECKING

from runner.config.entries import SamplerEntry
from runner.config.keys import IneffectiveKeys, Section
from runner.config.values import Count, Fraction, Whole

if TYPE_CHECKING:
    from runner.config.schema import Config


class SamplerKeys(Section):
    group_by_aspect: bool = False  # A user's own file need not have it.

    def ineffective(self, config: "Config") -> IneffectiveKeys:
        return [(self.group_by_aspect and config.data.one_shape, "sampler.group_by_aspect", "on images of one size")]


class SubsetKeys(SamplerKeys):
    subset_ratio: Fraction
    subset_size: Count | None
    subset_seed: Whole

    def ineffective(self, config: "Config") -> IneffectiveKeys:
        counted = (self.subset_size, "sampler.subset_ratio", "while sampler.subset_size is set")
        return [*super().ineffective(config), counted]


class RepeatFactorKeys(SamplerKeys):
    threshold: Fraction


ENTRIES = [
    SamplerEntry(keys=SamplerKeys),
    SamplerEntry("runner.loading.samplers.EpochSampler", "epoch", SamplerKeys),
    SamplerEntry("runner.loading.samplers.StreamSampler", "stream", SamplerKeys),
    SamplerEntry("runner.loading.samplers.EpochSubsetSampler", "epoch_subset", SubsetKeys),
    SamplerEntry("runner.loading.samplers.StreamSubsetSampler", "stream_subset", SubsetKeys),
    SamplerEntry("runner.loading.samplers.BalancedSampler", "balanced", SamplerKeys),
    SamplerEntry("runner.loading.samplers.RepeatFactorSampler", "repeat_factor", RepeatFactorKeys),
]

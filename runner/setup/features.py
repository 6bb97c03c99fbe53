"""Gives a probe its images' features in place of the images, computing only those that no run has cached."""

import hashlib
import logging
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import torch

from runner.data.features import FeatureCache, Features
from runner.data.splits import Split
from runner.errors import UserError
from runner.formats.downloads import download_folder
from runner.loading.batches import EvalBatches, Loader
from runner.loading.workers import Workers
from runner.models.probe import Probe
from runner.setup.batches import Feeder
from runner.setup.experiment import Experiment
from runner.storage.own_code import own_code
from runner.storage.provenance import runner_digest, versions
from runner.tasks.builtin import BuiltinTask
from runner.tasks.task import Task
from runner.training import torch_flags
from runner.training.display import progress_bar
from runner.training.hardware import Placement, device_name

log = logging.getLogger(__name__)


def with_features(experiment: Experiment) -> Experiment:
    """Returns a probe's experiment with features in place of images, and any other experiment unchanged.

    Every rank must call this. Images that are augmented still pass through the backbone at each step.
    """
    config, probe, splits = experiment.config, experiment.state.model, experiment.data.splits
    if not isinstance(probe, Probe):
        return experiment
    features = FeatureMaker(experiment.feeder, probe, experiment.definition).of(splits)
    probe.standardise_for(features["train"])
    for copy in (experiment.state.ema, experiment.state.eval_weights):
        if copy:
            copy.model.standardise_for(features["train"])  # type: ignore[operator]

    def loader(name: str) -> Loader:
        return feature_loader(splits[name], features[name], experiment.feeder.place.device)

    if splits["train"].is_custom:  # A user's dataset may augment, and has its own form of batch.
        return experiment
    if not takes_features(task := experiment.state.task):
        log.info("Your task may need the images themselves, so they pass through the backbone at every step.")
        return experiment
    mixes = isinstance(task, BuiltinTask) and task.mixes_images
    if config.data.augment == "none" and not config.node("data").get("transforms") and not mixes:
        experiment.train_batches.loader = loader("train")
    scored = {name: EvalBatches(loader(name), batches.batch_size) for name, batches in experiment.eval_batches.items()}
    return replace(experiment, eval_batches=scored)


def takes_features(task: Task) -> bool:
    """Returns whether the task can be given features in place of images.

    That is so if only the runner's own methods touch a batch, because they do nothing with an image but give it to the
    model.
    """
    methods = (getattr(task, name, task) for name in ("collate", "augment", "losses", "predict", "logits_of"))
    return all(getattr(method, "__module__", "").startswith("runner.tasks.") for method in methods)


@dataclass(frozen=True)
class FeatureMaker:
    feeder: Feeder
    probe: Probe
    definition: dict[str, Any] | None

    def of(self, splits: dict[str, Split]) -> dict[str, torch.Tensor]:
        """Returns each split's features, with a row for each image."""
        file, identity = download_folder() / "features.sqlite", self._identity(next(iter(splits.values())))
        # The workers would be idle from here on. Those that are needed after all start again.
        with (
            closing(FeatureCache(file, identity, self.feeder.config.trainer.feature_cache_mb)) as cache,
            closing(self.feeder.workers),
        ):
            return {name: self._features_of(name, split, cache) for name, split in splits.items()}

    def _identity(self, example: Split) -> bytes:
        """Returns a digest of everything that decides an image's features, besides the image itself."""
        config, probe, place = self.feeder.config, self.probe, self.feeder.place
        model = {key: value for key, value in config.node("model").items() if key not in ("pretrained", "revision")}
        facts = [
            model,
            self.definition,
            asdict(self.feeder.preprocessing),
            [config.node("data").get(key) for key in ("pixel_min", "pixel_max")],
            self.feeder.channels_last,
            device_name(place.device).rpartition("(")[2],
            torch_flags.in_effect(place.device)["tf32"],
            torch.backends.cpu.get_cpu_capability(),
            versions(),
            runner_digest(),
            own_code([model["_target_"], config.node("task")["_target_"]]).digests,
        ]
        hashed = hashlib.sha256(repr(facts).encode())
        if not config.entries.model.is_builtin:
            # The code of a user's model may lie in any module, so only its output is sure to show a change.
            alone = replace(self.feeder, place=Placement(place.device), workers=Workers(0))
            ((images, _),) = alone.evaluation(example.take(np.arange(1))).shard()
            noise = torch.randn(images.shape, generator=torch.Generator().manual_seed(0))
            hashed.update(probe.features(noise.to(images.device)).cpu().numpy().tobytes())
        for name, value in probe.backbone.state_dict().items():
            hashed.update(name.encode())
            hashed.update(value.cpu().contiguous().flatten().view(torch.uint8).numpy())
        return hashed.digest()

    def _features_of(self, name: str, split: Split, cache: FeatureCache) -> torch.Tensor:
        """Returns the split's features. The first rank reads the cache, and all ranks compute what it lacks."""
        probe, world, keys = self.probe, self.feeder.place.world, split.content_hashes()
        features = np.empty((len(split), len(probe.mean)), dtype=np.float32)
        found = cache.read(keys, features) if keys and world.leads else np.zeros(len(split), dtype=bool)
        features, missing = world.share(features), np.flatnonzero(~world.share(found))
        if not len(missing):
            return torch.from_numpy(features)
        log.info(f"Computing the features of {len(missing):,} {name} image(s).")
        mine, done = missing[world.rank :: world.size], 0
        if len(mine):
            batches = self.feeder.evaluation(split.take(mine))
            with progress_bar(len(mine), wanted=world.leads) as bar, closing(batches.shard()) as shard:
                for images, _ in shard:
                    rows, done = mine[done : done + len(images)], done + len(images)
                    features[rows] = probe.features(images).cpu().numpy()
                    if len(bad := rows[~np.isfinite(features[rows]).all(axis=1)]):
                        raise UserError(
                            f"The model's features are not finite for {split.name(bad[0])}. Check its weights."
                        )
                    if keys:
                        cache.write([keys[row] for row in rows], features[rows])
                    bar.update(bar.task_ids[0], completed=done)
        for rank, part in enumerate(world.gather(features[mine])):
            features[missing[rank :: world.size]] = part
        return torch.from_numpy(features)


def feature_loader(split: Split, features: torch.Tensor, device: torch.device) -> Loader:
    return Loader(Features(split, features, device), None, device, Workers(0))

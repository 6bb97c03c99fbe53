"""Training and loading speed."""

import itertools
from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks import contenders
from benchmarks.contenders import Work, the_runner
from benchmarks.measuring import (
    Row,
    Rows,
    Setup,
    against_others,
    at_best_workers,
    interleaved,
    isolated,
    ratio,
    row,
)
from runner import components
from runner.clock import ceil_div
from runner.machine import available_cores, reusing_memory

CNN = Work("small_cnn", (1, 28, 28), 10, 128, 20, 80, ("data=fashion_mnist",))
MLP = replace(CNN, model="mlp", steps=400)
AS_THE_PEERS = ("data.resize=crop", "data.flip=true")  # Every contender augments in the same way.
RESNET = Work("resnet18", (3, 160, 160), 5, 16, 2, 12, ("data=image_folder", "data.image_size=160", *AS_THE_PEERS))
DETECTOR = Work(
    "fasterrcnn_resnet18",
    (3, 320, 320),
    0,
    2,
    2,
    12,
    ("data=coco", "data.image_size=320", "data.scale_range=[1,1]", "data.flip=true", "task.pictures=0"),
)


def _longer(work: Work) -> Work:
    """A few seconds of steps would show the machine's mood more than the contender's speed."""
    return replace(work, steps=3 * work.steps)


def _peer(name: str, contender: Callable[..., float], work: Work, *more: Any) -> dict[str, Callable[[], float]]:
    ((label, best),) = at_best_workers(name, partial(contender, work, *more)).items()
    return {label: partial(contender, _longer(work), *more, **best.keywords)}


def _over_the_floor(measure: str, work: Work, setup: Setup, turn: int, *more: str) -> Row:
    paired = partial(contenders.over_the_floor, work, setup.scratch, turn, *more)
    return row(measure, [isolated(paired) for _ in range(setup.repeats)])


def _on_fashion(work: Work, setup: Setup) -> Rows:
    entrants: dict[str, Any] = {"runner": partial(the_runner, _longer(work), setup.scratch)}
    entrants |= _peer("Lightning", contenders.lightning, work)
    entrants |= _peer("a plain DataLoader loop", contenders.plain, work)
    return against_others(interleaved(entrants, setup.repeats))


def cnn(setup: Setup) -> Rows:
    return _on_fashion(CNN, setup)


def mlp(setup: Setup) -> Rows:
    return _on_fashion(MLP, setup)


def floors(setup: Setup) -> Rows:
    """Each speed over its floor's. A turn spans several rows where W&B's work on one would fall in the floor's turn."""
    own = replace(CNN, model="own_cnn")
    yield _over_the_floor("CNN", CNN, setup, 20)
    yield _over_the_floor("MLP", replace(MLP, steps=1200), setup, 60)
    yield _over_the_floor("an own CNN", own, setup, 20)
    yield _over_the_floor("the same with trainer.channels_last=false", own, setup, 20, "trainer.channels_last=false")


def resnet_floor(setup: Setup) -> Rows:
    photos, first, later = _resnet_epochs(setup)
    yield _over_the_floor("first epoch", first, setup, 2, f"data.root={photos}")
    yield _over_the_floor("later", later, setup, 2, f"data.root={photos}")


def watching(setup: Setup) -> Rows:
    """The default watch costs less than a machine drifts, so it is timed itself and not as the gap between two runs."""
    work = replace(RESNET, steps=6, overrides=(*RESNET.overrides, f"data.root={photographs(setup.scratch, 160)}"))
    costs = [isolated(partial(contenders.cost_of_watching, work, setup.scratch)) for _ in range(setup.repeats)]
    yield row("ResNet-18: % of the steps' time, with a row every 20 steps", [100 * cost / 20 for cost in costs])


def photographs(folder: Path, count: int = 480) -> Path:
    """640x480 JPEGs cut from the two photographs that scikit-learn ships."""
    from sklearn.datasets import load_sample_images

    originals, random = [Image.fromarray(image) for image in load_sample_images().images], np.random.RandomState(0)
    for split, number in [("train", count), ("val", 5)]:
        for index in range(number):
            file = folder / f"{split}/{index % 5}/{index}.jpg"
            file.parent.mkdir(parents=True, exist_ok=True)
            left, top = random.uniform(0, 60), random.uniform(0, 25)
            originals[index % 2].resize((640, 480), box=(left, top, left + 533, top + 400)).save(file, quality=90)
    return folder


def _resnet_epochs(setup: Setup) -> tuple[Path, Work, Work]:
    """The photographs, and the work of steps in the first epoch and of steps from the cache."""
    folder, first = setup.photos or photographs(setup.scratch / "photos", 640), _longer(RESNET)
    images = len(components.image_folder(str(folder)).splits["train"])
    return folder, first, replace(first, warm_steps=2 * ceil_div(images, 2 * first.batch))


def resnet(setup: Setup) -> Rows:
    folder, first, later = _resnet_epochs(setup)
    entrants: dict[str, Any] = {"runner, first epoch": partial(the_runner, first, setup.scratch, f"data.root={folder}")}
    entrants |= _peer("a timm-loader loop", contenders.timm_loop, RESNET, folder)
    entrants["runner, later"] = partial(the_runner, later, setup.scratch, f"data.root={folder}")
    return against_others(interleaved(entrants, setup.repeats))


def detector(setup: Setup) -> Rows:
    if setup.coco:
        entrants: dict[str, Any] = {"runner": partial(_without_test_split, setup)}
        entrants |= _peer("a plain torchvision loop", contenders.torchvision_loop, DETECTOR, setup.coco)
        yield from against_others(interleaved(entrants, setup.repeats))


def _without_test_split(setup: Setup) -> float:
    """Scoring it would take longer than the steps that are timed."""
    from runner.formats.boxes.coco import label_files
    from runner.formats.builder import SourceBuilder

    assert setup.coco
    files = label_files(SourceBuilder(setup.coco), {}, "bbox")
    return the_runner(
        _longer(DETECTOR),
        setup.scratch,
        *(f"data.{name}_annotations={files[name]}" for name in files if name != "test"),
    )


def precision(setup: Setup) -> Rows:
    photos = f"data.root={photographs(setup.scratch / 'photos', 160)}"
    for name, work, more in [
        ("CNN", replace(CNN, warm_steps=5, steps=20), ()),
        ("ResNet-18", replace(RESNET, steps=4), (photos,)),
    ]:
        entrants = {
            amp: partial(the_runner, work, setup.scratch, f"trainer.amp={amp}", *more)
            for amp in ("fp32", "bf16", "fp16")
        }
        speeds = interleaved(entrants, setup.repeats)
        for amp in ("bf16", "fp16"):
            yield ratio(f"{name}: {amp} step time over fp32's", speeds["fp32"], speeds[amp])


def _two_epochs(batches: Iterable[Any], steps: int) -> tuple[float, ...]:
    speeds, stream = [], iter(batches)
    for _ in range(2):
        start = contenders.now()
        images = sum(len(batch[0]) for batch in itertools.islice(stream, steps))
        speeds.append(images / (contenders.now() - start))
    return tuple(speeds)


def _timm_loading(folder: Path, workers: int) -> tuple[float, ...]:
    loader = contenders.timm_loader(folder, replace(RESNET, batch=32), workers)
    return _two_epochs(contenders.endless(loader), len(loader))


def runner_experiment(folder: Path, workers: int) -> Any:
    from runner.config.compose import Composer
    from runner.config.overrides import prepare
    from runner.jobs.single import make_job
    from runner.setup.data import load_data
    from runner.setup.experiment import build_experiment
    from runner.setup.resolve import resolve
    from runner.training.hardware import Placement

    overrides = prepare(
        [*RESNET.overrides, f"data.root={folder}", "data.batch_size=32", "trainer.epochs=2", f"data.workers={workers}"],
        sweeping=False,
    )
    config = make_job(composer := Composer(), composer.compose(overrides), []).config
    return build_experiment(resolve(config, load_data, available_cores()), Placement(contenders.device()))


def _runner_loading(folder: Path, workers: int) -> tuple[float, ...]:
    built = runner_experiment(folder, workers)
    with reusing_memory(), closing(built.workers):  # as in a run
        batches = (step[0] for step in built.train_batches.from_step(0))
        return _two_epochs(batches, int(built.state.clock.steps_per_epoch))


def loading(setup: Setup) -> Rows:
    """With no model to feed, each loader gets the worker count that suits it best."""
    folder = photographs(setup.scratch / "photos", 960)
    entrants = at_best_workers("runner", partial(_runner_loading, folder)) | at_best_workers(
        "timm's loader", partial(_timm_loading, folder)
    )
    (ours, mine), (theirs, others) = interleaved(entrants, setup.repeats).items()
    for epoch, name in enumerate(["first epoch", "later"]):
        yield row(f"{ours}, {name}, images/s", [speeds[epoch] for speeds in mine])
        yield ratio(f"times {theirs}, {name}", [speeds[epoch] for speeds in mine], [speeds[epoch] for speeds in others])

"""Every built-in recipe, in miniature, with the defaults of a 16-core machine and an empty cache.

Only the data, the sizes and the weights are stand-ins. A new recipe is covered as soon as its file exists.
"""

import multiprocessing
from pathlib import Path

import onnxruntime
import pytest

from runner.config.compose import Composer, resolve
from runner.loading import workers
from runner.training import hardware
from support import ROOT, cli, train
from support.cards import RefusingAsCuda
from support.data import coco_document, fashion_files, photo_folder, write_coco
from support.machine import large_machine
from support.repositories import stand_in_for

RECIPES = sorted(file.stem for file in (ROOT / "conf/experiment").glob("[!_]*.yaml"))
TWO_SMALL_STEPS = ("data.batch_size=2", "trainer.max_steps=2", "lr_scale=1e-6")  # a large batch's lr would diverge


@pytest.fixture
def loaders(monkeypatch):
    """Pretends to be the large machine, and lists the number of workers of each loader that starts."""
    counts, choose, loader = [], hardware.choose_workers, workers.DataLoader

    def noted(*arguments, **options):
        counts.append(options["num_workers"])
        return loader(*arguments, **options)

    # A set as small as ours would get no worker on any machine.
    monkeypatch.setattr(hardware, "choose_workers", lambda place, images, *more: choose(place, 10**4 * images, *more))
    monkeypatch.setattr(workers, "DataLoader", noted)
    with large_machine(16):
        yield counts


def small_data(settings):
    """Writes a few images of the kind that the recipe reads, and returns the overrides for them."""
    if settings["data"]["_target_"].endswith("fashion_mnist"):
        fashion_files("set")
        return ["data.root=set"]
    if settings["task"]["_target_"].endswith("Detection"):
        for split, seed in [("train", 0), ("val", 9)]:
            write_coco(f"set/{split}/_annotations.coco.json", coco_document(2), f"set/{split}", seed)
        return ["data.root=set", "data.image_size=64", "data.max_size=96"]
    photo_folder("set", [("train", 2), ("val", 1), ("test", 1)])
    sized = [key for key in ("image_size", "eval_size") if isinstance(settings["data"][key], int)]
    return ["data.root=set", *(f"data.{key}=64" for key in sized)]


def small_model(model):
    """Returns the overrides for weights that need no download."""
    if model["_target_"].endswith("huggingface_classifier"):
        return [f"model.name={stand_in_for(model['name'])}"]
    if model["_target_"].endswith("huggingface_detector"):
        return [f"model.name={stand_in_for(model['name'])}", "trainer.accumulate=1"]
    overrides = ["model.pretrained=false"] if "pretrained" in model else []
    if model.get("name", "").startswith("convnext"):
        overrides.append("model.name=test_convnext")
    if "head_width" in model:
        overrides.append("model.head_width=16")
    if "widths" in model:
        overrides.append(f"model.widths={[8] * len(model['widths'])}")
    if "rcnn" in model.get("name", model.get("detector", "")):
        overrides += [f"++model.options.{key}=8" for key in ("box_batch_size_per_image", "rpn_post_nms_top_n_test")]
    return overrides


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_trains_resumes_scores_predicts_and_exports(recipe, loaders, shallow_resnets):
    settings = resolve(Composer().compose([f"experiment={recipe}", "name=run"]))
    miniature = [*small_data(settings), *small_model(settings["model"]), *TWO_SMALL_STEPS]
    images = sorted(photo_folder("new", [("", 1)]).rglob("*.jpg"))
    reads_files = "cache_mb" in settings["data"]

    def used_workers():
        """Whether the last command started the four workers of 16 cores. It must have left none."""
        started, loaders[:] = set(loaders), []
        assert not set(multiprocessing.active_children()) - others
        return started == {4}

    others = set(multiprocessing.active_children())
    run = train("trainer.stop_after_steps=1", base=(f"experiment={recipe}", "trainer.device=cpu", *miniature))
    assert (run.summary["status"], run.summary["step"], used_workers()) == ("paused", 1, reads_files)

    cli("resume", run.path)
    assert (run.summary["status"], run.summary["step"]) == ("finished", 2)
    assert used_workers() == (reads_files and not settings["trainer"]["probe"])  # a probe's features are cached by now

    best = run.summary["best"]
    scores = cli("eval", run.path, "--json").json["metrics"]
    assert scores[best["metric"].replace("val_ema/", "val/")] == best["value"]
    used_workers()

    predictions = cli("predict", run.path, "new", "--json").json
    assert [Path(one["file"]).absolute() for one in predictions] == images
    used_workers()

    cli("export", run.path, "--out", "model.onnx")  # which compares the file's answers with the model's
    assert onnxruntime.InferenceSession("model.onnx").get_inputs()
    used_workers()


# docs/machines.md lists these. Every other recipe must run.
NOT_DETERMINISTIC = {
    "finetune_vit": "upsample_bicubic2d_backward",
    "detect_detr": "nll_loss2d_forward",
    "detect_dfine": "grid_sampler_2d_backward",
    "detect_rfdetr": "grid_sampler_2d_backward",
}


@pytest.mark.parametrize("recipe", RECIPES)
def test_with_deterministic_kernels_a_recipe_runs_or_is_refused_at_once(recipe, shallow_resnets):
    settings = resolve(Composer().compose([f"experiment={recipe}", "name=run"]))
    base = [f"experiment={recipe}", *small_data(settings), *small_model(settings["model"]), *TWO_SMALL_STEPS]
    base += ["trainer.device=cpu", "trainer.deterministic=true", "trainer.amp=fp32", "data.workers=0"]
    if "dinov2" in settings["model"].get("name", ""):
        base.append("data.image_size=24")  # The published model too takes another size than its position table has.
    with RefusingAsCuda():
        if recipe in NOT_DETERMINISTIC:
            run = train(base=base, code=2)
            assert NOT_DETERMINISTIC[recipe] in run.text and not run.path.exists()
            if recipe == "finetune_vit":
                cli("check", *base, "param_groups.freeze=[position_embeddings]")
        else:
            cli("check", *base)  # It takes a step, and evaluates a batch.

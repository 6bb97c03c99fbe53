"""Runs every block of code in the README and the manual, page by page, on a few generated images.

A command gets further overrides that shrink it. `check` stands in for a sweep whose results the page does not use, and
for what a cluster would start. A block or a program that this file cannot run fails the test.
"""

import json
import os
import re
import shutil
import tomllib
from functools import partial
from pathlib import Path

import pytest
from torch.distributed.run import get_args_parser as torchrun_parser

from support import ROOT, TINY, TINY_DETECTOR, Process, SavedRun, cli, once, python, train, trained
from support.data import COLOURS, PHOTOS, coco_document, fashion_files, photo_folder, picture, write_coco, write_files
from support.docs import PAGES, blocks, commands_in
from support.downloads import run_locally
from support.painted import painted, video
from support.projects import own_modules  # noqa: F401
from support.repositories import publish, repository

TWO_STEPS = ["trainer.max_steps=2", "trainer.device=cpu"]
SMALL_DETECTOR = [line for line in TINY_DETECTOR if line.startswith(("model", "data.image_size"))]
HUB = {"facebook/dinov2-small": "dinov2", "google/vit-base-patch16-224": "vit", "facebook/detr-resnet-50": "detr"}
HUB |= {"Roboflow/rf-detr-small": "rf_detr"}
# The overrides that a command gets if it has a word that starts so.
SHRINKERS = {
    "experiment=detect_rfdetr": ["data.batch_size=2", "trainer.accumulate=1"],
    "experiment=detect ": [*SMALL_DETECTOR, "model.pretrained=false"],
    "experiment=finetune ": [
        "model.name=test_convnext",
        "model.pretrained=false",
        "data.image_size=32",
        "data.batch_size=2",
    ],
    "data.root=panels": ["data.near_copies=false", "task.pictures=0"],
    "experiment=finetune_vit": ["data.batch_size=2"],
    "experiment=fashion_mnist": ["data.root=fashion", "data.batch_size=4"],
    "data=fashion_mnist": ["data.root=fashion", "data.batch_size=4", "sampler.subset_size=8"],
    "model=dinov2_small,resnet50": ["model.pretrained=false", "data.image_size=32"],
    "model=resnet18": ["data.batch_size=4"],
    "data._target_=mymodule.read": ["data.batch_size=2", "data.image_size=16"],
    "data.root=/data/photos": ["data.root=photos"],
    "data=digits,fashion_mnist": [
        *("model=mlp", "data.batch_size=4", "data.eval_subset=4", "hydra/launcher=basic"),
        *("tune.trials=3", "decide.seeds=[2]"),
    ],
    "sweeps=decide": ["decide.seeds=[2]", "trainer.threads=1"],
}


def class_folders(name):
    photo_folder(name, [("", 6)], dict(list(COLOURS.items())[:2]))


def yolo_zip(name):
    write_files({"yolo/data.yaml": "train: images\nnames: [cell]"})
    for index in range(4):
        picture(f"yolo/images/{index}.jpg", size=(64 + index, 64))
        write_files({f"yolo/labels/{index}.txt": "0 .5 .5 .4 .4"})
    shutil.make_archive(Path(name).stem, "zip", "yolo")


def coco_set(name):
    for split, seed in [("train", 0), ("val", 9)]:
        document = coco_document(2)
        for one in document["annotations"]:
            one["bbox"][1] += seed  # Otherwise the splits would hold strict copies of each other.
        write_coco(f"{name}/{split}/_annotations.coco.json", document, f"{name}/{split}", seed)


@once
def photo_run(name):
    class_folders("trained-on")
    train("data.root=trained-on", "logger=wandb", base=PHOTOS, name=Path(name).name)


def sweep(name):
    cli("-m", *TINY, *TWO_STEPS, "trainer.amp=fp32,bf16", f"name={Path(name).name}")


def digits_run(name):
    train(*TWO_STEPS, f"lr_scale={ord(name[-1]) / 100}", name=Path(name).name)


# What the pages take for granted, and what makes it when an example names it.
STAND_INS = {
    **dict.fromkeys(["photos", "flowers"], class_folders),
    **dict.fromkeys(["export.zip", "squirrels.zip"], yolo_zip),
    **dict.fromkeys(["bccd", "coco", "labels_v1", "labels_v2"], coco_set),
    **dict.fromkeys(["outputs/precision", "outputs/grid"], sweep),
    **dict.fromkeys(["outputs/a", "outputs/b"], digits_run),
    "outputs/mine": photo_run,
    **dict.fromkeys(["fashion", "fashion_mnist"], fashion_files),
    "new_photos": lambda name: picture(f"{name}/a.jpg"),
    "photo.jpg": picture,
    "clip.mp4": lambda name: video(name, [painted({})] * 12),
    "outputs/first_detector": lambda name: trained(base=TINY_DETECTOR, name=Path(name).name),
    "examples/two_views": lambda name: shutil.copytree(ROOT / name, name),
}


def provide(text):
    for word in re.findall(r"[\w./-]+", text):
        if word in STAND_INS and not Path(word).exists():
            STAND_INS[word](word)


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("hub"))
        for name, kind in HUB.items():
            publish(repository(kind), name, "0" * 40)


def shrunk(arguments):
    extra = [line for start, lines in SHRINKERS.items() if f" {start}" in f" {' '.join(arguments)} " for line in lines]
    provide(" ".join(extra))
    has_own_logger = "experiment=discs" in arguments
    return [*arguments, *extra, *TWO_STEPS, *([] if has_own_logger else ["logger=none"])]


def run_runner(arguments, page):
    name = next((word.removeprefix("name=") for word in arguments if word.startswith("name=")), None)
    is_used = any(re.search(rf"(?m)^(\$ )?runner .*outputs/{name}\b", text) for _, text in blocks(page))
    if arguments[0] == "sync":  # W&B's client reads its server's address once in a process.
        Process(*arguments).finish()
    elif arguments[0] in ("check", "rerun"):
        cli(*shrunk(arguments))
    elif arguments[0] == "fork":  # Its parent took only two steps.
        cli(*re.sub(r"--at \d+", "--at 1", " ".join(arguments)).split())
    elif arguments[0].isalpha():
        cli(*arguments)
    elif any(word.startswith("sweeps=") for word in arguments) and not is_used:
        cli("check", *shrunk(arguments))
    else:
        cli(*shrunk(arguments))
    for flag, value in zip(arguments, [*arguments[1:], None], strict=True):
        if flag in ("--out", "--draw", "--html", "--csv", "--latex", "--figures"):
            assert Path(value).exists(), arguments


def run_python(arguments, page):
    match arguments:
        case ["run.py", *rest]:
            run_runner(rest, page)
        case ["-m", "benchmarks.panels", _, out]:  # Its source is laid out as the public set is.
            for seed, split in enumerate(["train", "val"]):
                image = {"id": 1, "file_name": f"{split}.jpg", "width": 40, "height": 30}
                one = {"id": 1, "image_id": 1, "category_id": 1, "bbox": [2 + seed, 2, 26, 26]}
                picture(f"to-paste/images/{split}.jpg", (250 * seed,) * 3)
                document = {"images": [image], "annotations": [one], "categories": [{"id": 1, "name": "cell"}]}
                write_files({f"to-paste/{split}.json": json.dumps(document)})
            assert "1.0000" in python("-m", "benchmarks.panels", "to-paste", out).out
        case ["-m", "benchmarks", *rest]:
            known = python("-m", "benchmarks", "--help").out
            assert [word for word in rest if word not in STAND_INS and word not in known] == []
        case _:
            assert arguments == ["-m", "venv", ".venv"]


def run_pip(arguments, page):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert arguments[0] == "install"
    assert set(re.findall(r"\w+", arguments[-1].partition("[")[2])) <= set(project["optional-dependencies"])


def run_torchrun(arguments, page):
    parsed = torchrun_parser().parse_args(arguments)
    assert (ROOT / parsed.training_script).is_file()
    cli("check", *shrunk(parsed.training_script_args))


def run_sbatch(arguments, page):
    assert (ROOT / arguments[0]).is_file()
    cli("check", *shrunk(arguments[1:]))


def run_head(arguments, page):
    """The page shows the file's header."""
    assert any(Path(arguments[-1]).read_text().splitlines()[0] in text.splitlines() for _, text in blocks(page))


def run_pytest(arguments, page):
    assert " ".join(["pytest", *arguments]) in (ROOT / ".ci/run").read_text()


PROGRAMS = {
    "runner": run_runner,
    "python": run_python,
    "python3": run_python,
    "pip": run_pip,
    "torchrun": run_torchrun,
    "sbatch": run_sbatch,
    "head": run_head,
    "pytest": run_pytest,
    "cp": lambda arguments, page: shutil.copytree(*arguments[1:]),
    "cd": lambda arguments, page: os.chdir(*arguments),
}


def shell_block(language, text, page):
    for program, *arguments in commands_in(language, text):
        if program in ("curl", "tar", "git", "mkdir", "mv"):  # These make the data themselves.
            run_locally([program, *arguments])
            continue
        provide(" ".join(arguments))
        PROGRAMS[Path(program).name](arguments, page)


def python_block(text, page):
    provide(text)
    if re.search(r"(?m)^(def|class) ", text):  # A later command names it.
        with open("mymodule.py", "a") as module:
            module.write(f"{text}\n\n{CELLS}")
    if text.startswith("def read("):
        for seed, name in enumerate(re.findall(r"\w+\.jpg", text)):
            picture(f"photos/{name}", seed=seed)
    exec(text, {})


CELLS = """
def Cells(split):
    from support.parts import Points
    return Points(12 if split == "train" else 6)
"""


def yaml_block(text, page):
    if path := re.match(r"# (\S+\.yaml)\n", text):  # The next command chooses it.
        write_files({path[1]: text})
        return
    if re.search(r"(?m)^strategy:", text):
        write_files({"shown/sweeps/shown.yaml": text})
        assert cli("check", "--config-dir", "shown", "sweeps=shown", "--json").json["jobs"] > 1
        return
    group = "experiment" if text.startswith("# @package _global_") else "data"
    write_files({f"shown/{group}/shown.yaml": text})
    run = train(f"{group}=shown", *TWO_STEPS, "data.batch_size=4", base=("--config-dir", "shown", *TINY[:2]))
    saved = (run.path / "config.yaml").read_text()
    assert all(target in saved for target in re.findall(r"_target_: ([\w.]+)", text))


def text_block(text, page):
    """It is a table of labels, whose one row is repeated for more images and classes."""
    header, row = text.splitlines()
    root, (name, rest) = Path(f"table-of-{header.count(',')}"), row.split(",", 1)
    names = [name.replace(".", f"{index}.") for index in range(8)]
    lines = [f"{name},{rest.replace('cat', 'dog') if index % 2 else rest}" for index, name in enumerate(names)]
    write_files({root / "labels.csv": "\n".join([header, *lines])})
    for seed, name in enumerate(names):
        picture(root / name, size=(640, 480), seed=seed)
    detects = ["experiment=detect"] if "xmin" in header else ["data.image_size=16"]
    assert (
        len(cli("check", *shrunk([*detects, f"data.root={root}", "data.batch_size=2"]), "--json").json["classes"]) > 1
    )


def latex_block(text, page):
    without_figures = [line.strip() for line in text.splitlines() if not re.search(r"\d\.\d", line)]
    assert [line for line in without_figures if line not in Path("table.tex").read_text()] == []


LANGUAGES = {
    "bash": partial(shell_block, "bash"),
    "console": partial(shell_block, "console"),
    "python": python_block,
    "yaml": yaml_block,
    "text": text_block,
    "latex": latex_block,
}


@pytest.mark.parametrize(
    "page", [pytest.param(page, marks=[pytest.mark.charts] * (page == "README.md")) for page in PAGES if blocks(page)]
)
def test_the_examples_run(page, request, monkeypatch, own_modules, shallow_resnets):  # noqa: F811
    monkeypatch.setattr("runner.formats.builtin.fashion_mnist.DEBIAN_FASHION_MNIST", Path("fashion_mnist"))
    code = "".join(text for _, text in blocks(page))
    if re.search("probe|vit|detr", code):
        request.getfixturevalue("hub")
    server = request.getfixturevalue("server") if "runner sync" in code else None
    for language, text in blocks(page):
        LANGUAGES[language](text, page)
    for file in Path().glob("**/outputs/*/summary.json"):
        assert SavedRun(file.parent).summary["status"] == "finished", file
    assert server is None or server.runs

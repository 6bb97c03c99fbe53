import inspect
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from hydra.utils import get_object

from runner.config import builtin, catalog
from runner.config.catalog.schedulers import SCHEDULERS
from runner.config.compose import Composer, resolve
from runner.config.entries import Reader
from runner.config.keys import Spelling
from runner.config.overrides import key_of, prepare
from runner.config.secrets import redact, redact_argument
from runner.config.tree import flatten, get
from runner.config.validate import validate
from runner.errors import UserError
from runner.storage.upgrade.defaults import ADDED_KEYS
from support import ROOT, TINY, TINY_DETECTOR, cli, refused, train, trained
from support.data import PHOTOS, photo_folder, write_coco, write_files
from support.repositories import stand_in_for

SMALL_GROUPS = ["optimizer", "trainer", "sampler", "scheduler", "logger"]


def validated(*overrides):
    return validate(resolve(Composer().compose(prepare(overrides, sweeping=False))), set(map(key_of, overrides)))


@pytest.mark.parametrize("choice", [f"{group}={name}" for group in SMALL_GROUPS for name in builtin.options(group)])
def test_every_option_takes_a_step(choice):
    assert train(choice, "trainer.max_steps=1").summary["step"] == 1


@pytest.mark.parametrize("name", builtin.options("model"))
@pytest.mark.usefixtures("shallow_resnets")
def test_every_model_takes_a_step(name):
    options = ["model.options={box_batch_size_per_image:4,box_detections_per_img:2,rpn_post_nms_top_n_test:4}"]
    base = TINY[:2]
    if "detector" in builtin.option("model", name)["_target_"]:
        base = (*TINY_DETECTOR[:7], "data.val_images=1", *(options if "rcnn" in name or "detector" in name else []))
    if "huggingface" in (target := builtin.option("model", name)["_target_"]):  # even their definitions download
        base = (
            *(line for line in base if "options" not in line),
            f"model.name={stand_in_for(builtin.option('model', name)['name'] if 'detector' in target else 'dinov2')}",
            "data.image_size=64",
        )
    if "convnext" in name:
        base = (*base, "data.batch_size=2", "data.eval_subset=2")
        assert "data.image_size" in refused("check", *base, f"model={name}")  # Digits have 8 px.
        base = (*base, "data.image_size=32")
    assert cli("check", *base, f"model={name}", "--json").json["step"]["loss"] > 0


@pytest.mark.usefixtures("shallow_resnets")
def test_the_published_recipes_take_steps_on_small_data():
    small = ("logger=none", "data.batch_size=2", "data.image_size=32", "trainer.max_steps=1")
    config = train(
        "experiment=imagenet_resnet50", f"data.root={photo_folder('set')}", "data.eval_size=32", base=small
    ).checkpoint()["config"]
    assert (config["optimizer"]["lr"], config["optimizer"]["weight_decay"], config["trainer"]["epochs"]) == (
        0.5,
        2e-5,
        600,
    )
    write_coco("coco/train.json", images="coco")
    few = "model.options={box_batch_size_per_image:4,rpn_post_nms_top_n_test:4}"
    for recipe in ("coco_fasterrcnn", "detect"):
        assert (
            cli(
                "check", *small, f"experiment={recipe}", "data.root=coco", "model.pretrained=false", few, "--json"
            ).json["step"]["loss"]
            > 0
        )


def test_recipes_leave_the_optimizer_and_precision_to_the_sweep():
    for file in (ROOT / "conf/experiment").glob("*.yaml"):
        recipe = yaml.safe_load(file.read_text())
        from_authors = {"weight_decay"} if file.stem in ("detect_rfdetr", "detect_dfine") else set()
        assert set(recipe.get("optimizer", {})) == from_authors and "amp" not in recipe.get("trainer", {}), file


def test_the_yaml_files_and_the_structs_have_the_same_keys():
    named = {v for group in builtin.GROUPS for k, v in flatten(builtin.options(group)).items() if "_target_" in k}
    assert named == set(catalog.ENTRIES)
    for target, entry in catalog.ENTRIES.items():
        component, defaults = get_object(target), builtin.defaults_of(entry)
        assert defaults.pop("_target_") == target
        fields = entry.keys.model_fields
        assert {name for name in fields if fields[name].is_required()} <= set(defaults) <= set(fields)
        assert set(fields) - set(defaults) - {"own_keys"} <= set(inspect.signature(component).parameters)
        for name, marks in entry.keys.marks(f"{entry.place}.").items():  # The command line reads a key in one way.
            assert all(mark in marks for mark in catalog.KEYS[name] if isinstance(mark, Spelling)), name
    assert set(builtin.options("scheduler")) == set(SCHEDULERS)


@pytest.mark.parametrize(
    ("override", "plain"),
    [
        ("trainer.epochs='1'", 1),
        ("trainer.max_steps=1e4", 10000),
        ("trainer.max_steps='1e4'", 10000),
        ("optimizer.lr='1e-2'", 0.01),
        ("lr_scale=2", 2.0),
        ("trainer.amp=off", "fp32"),
        ("trainer.amp=false", "fp32"),
        ("trainer.amp=32", "fp32"),
        ("trainer.amp=BFloat16", "bf16"),
        ("trainer.amp=16-mixed", "fp16"),
        ("trainer.clip.mode=false", "none"),
        ("trainer.clip.p=inf", float("inf")),
        ("trainer.compile=yes", True),
        ("trainer.device=CUDA:1", "cuda:1"),
        ("data.image_size=Auto", "auto"),
        ("data.eval_subset=1", 1),
        ("data.eval_subset=1.0", 1.0),
        ("data.eval_subset=2e2", 200),
        ("monitor.metric=loss", "val/loss"),
        ("param_groups.freeze=head", ["head"]),
        ("param_groups.lr_factors={backbone:{body:2}}", {"backbone.body": 2.0}),
        ("task.class_weights=Balanced", "balanced"),
        ("model.pretrained=no", False),
        ("name=7", "7"),
    ],
)
def test_a_value_gets_its_one_plain_form(override, plain):
    value = get(validated(override)[0].settings, override.partition("=")[0])
    assert (value, type(value)) == (plain, type(plain))


@pytest.mark.parametrize(
    "override",
    [
        "trainer.epochs=true",
        "trainer.epochs=0",
        "trainer.epochs=null",
        "trainer.compile=perhaps",
        "trainer.ema_decay=1",
        "trainer.device=gpu",
        "trainer.clip.p=nan",
        "lr_scale=inf",
        "data.image_size=large",
        "data.eval_subset=1.5",
        "data.eval_subset=0",
        "data.transforms=[1]",
        "model.widths=[]",
        "model.widths=[8,x]",
        "model.depth=[1,0,1]",
        "task.class_weights={rare:many}",
        "param_groups.lr_factors.head=-1",
        "scheduler.final_factor=2",
    ],
)
def test_a_bad_value_is_refused_by_its_key(override):
    key = override.partition("=")[0].removesuffix(".head")
    with pytest.raises(UserError, match=rf"^{key}=.* is not valid: .*should"):
        validated(override)


def test_a_general_reader_has_the_added_keys_of_those_that_it_hands_data_to():
    """Otherwise a stored run would be read with today's default, unless that behaves as the runner always has."""
    for general in filter(lambda reader: reader.is_general, catalog.entries(Reader)):
        for other in catalog.entries(Reader):
            if other.format and catalog.task_for(other) is catalog.task_for(general):
                for name, default in builtin.defaults_of(other).items():
                    assert name in general.keys.model_fields or ADDED_KEYS.get(f"data.{name}", default) == default


@pytest.mark.parametrize("data", ["shapes", "coco", "digits", "image_folder"])
def test_an_own_reader_may_start_from_any_data_file(data):
    config, _ = validated(f"data={data}", "data._target_=mine.read", "data.batch_size='4'")
    assert (config.data.batch_size, config.data.one_shape) == (4, data in ("digits", "image_folder"))


def test_a_model_file_runs_as_it_is_shown():
    model = ("model=timm_detector", "model.backbone=test_resnet", "model.fpn_channels=8", "model.head_width=8")
    shown = yaml.safe_load(cli("--cfg", "job", "data=shapes", *model).out)["model"]
    run = train(*model, "trainer.stop_after_steps=1", base=TINY_DETECTOR[:7])
    assert run.checkpoint()["config"]["model"] == shown and shown["options"] == {}


MISTAKES = [
    ("trainer.ampp=bf16", "trainer.amp?"),
    ("+trainer.ampp=bf16", "trainer.amp?"),
    ("+optimizer.momentun=0.5", "optimizer.momentum?"),
    ("+trainer.clip.treshold=1", "trainer.clip.threshold"),
    ("epochs=3", "trainer.epochs"),
    ("+lr=0.1", "optimizer.lr"),
    ("trainer.amp=fp8", "bf16"),
    ("optimizer=adamww", "adamw?"),
    ("optimizer.lr=-1", "optimizer.lr=-1"),
    ("optimizer.lr=nan", "optimizer.lr=nan"),
    ("trainer.epochs=1.5", "trainer.epochs=1.5"),
    ("trainer.clip=1", "trainer.clip.mode"),
    ("trainer.accumulate=5", "data.batch_size=64"),
    ("optimizer=sgd,adamw", "--multirun"),
    ("data=image_folder", "data.root"),
    ("data=shapes model=mlp", "fasterrcnn_resnet18"),
    ("task=detection", "data=coco"),
    ("monitor.metric=accuracy", "val/top1"),
    ("monitor.metric=test/top1", "val/loss"),
    ("logger.wandb.project=a/b", "logger.wandb.project=a/b"),
    ("seed=${nothing}", "nothing"),
    ("data=shapes model=ssdlite320_mobilenet_v3_large data.batch_size=1", "data.batch_size"),
    ("-m trainer.amp=fp32,fp8", "job trainer.amp=fp8"),
    ("evall", "eval?"),
    ("seed=1 epochs", "key=value"),
]


@pytest.mark.parametrize(("arguments", "message"), MISTAKES)
def test_mistakes_are_refused_with_the_fix(arguments, message):
    assert message in refused(*arguments.split())
    assert not Path("outputs").exists()


def test_mistakes_help_and_compare_never_import_torch():
    trained()
    cases = [arguments.split() for arguments, _ in MISTAKES[::2]] + [
        ["--help"],
        ["--cfg", "job"],
        ["compare", "outputs", "--html", "a.html"],
        ["seed=1", "name=run"],
    ]
    program = f"import sys; from runner.cli.main import main; list(map(main, {cases})); exit('torch' in sys.modules)"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    "overrides",
    [
        "trainer.clip.threshold=2",
        "sampler.subset_ratio=0.1",
        "optimizer.eps=0.1",
        "data=digits data.root=photos",
        "logger.wandb.project=p",
        "task.mixup_off_epoch=1",
    ],
)
def test_a_setting_with_no_effect_is_warned_of(overrides):
    (warning,) = validated("logger=none", *overrides.split())[1]
    assert warning.startswith(overrides.split()[-1].partition("=")[0].removesuffix("project"))


def test_help_lists_groups_but_no_internals():
    Path("outputs/old").mkdir(parents=True)
    text = cli("--help").out
    assert (
        "sweeps: decide, fair_optimizers" in text
        and "optimizer: adam," in text
        and "_shared" not in text
        and "outputs/old" not in text
    )


def test_tab_completion(monkeypatch):
    monkeypatch.setenv("COMP_LINE", "runner optimizer=adamw_")
    assert "optimizer=adamw_amsgrad" in cli("-sc", "query=bash").out


@pytest.mark.parametrize("folder", ["Données (v2)/set", "a,b=c [1]", "it's", "2024_01", "null set"])
def test_paths_and_names_as_people_type_them(folder, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    root = photo_folder(folder)
    run = train(f"data.root=~/{folder}", base=PHOTOS, name=folder)
    assert run.checkpoint()["config"]["data"]["root"] == str(root)


def test_hydras_own_directory_is_honoured_and_unnamed_runs_never_meet():
    cli(*TINY, "hydra.run.dir=else where/${seed}")
    assert Path("else where/0/summary.json").exists()
    cli(*TINY)
    cli(*TINY)
    assert len(list(Path("outputs").iterdir())) == 2


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_yaml_saved_on_windows(encoding):
    Path("own/experiment").mkdir(parents=True)
    text = "# @package _global_\n# café\nname: été\ntrainer:\n  amp: off\n  clip: {mode: off}\nlr_scale: 1e-3\n"
    Path("own/experiment/mine.yaml").write_text(text, encoding, newline="\r\n")
    cli(*TINY, "--config-dir", "own", "experiment=mine")
    assert yaml.safe_load(Path("outputs/été/config.yaml").read_text())["lr_scale"] == 0.001


@pytest.mark.parametrize("line", ["\tlr: 1", "lr: a: b", 'root: "C:\\Users"', "\u00a0 lr: 1", "_target_: twice"])
def test_a_yaml_error_names_file_and_line(line):
    write_files({"own/optimizer/mine.yaml": f"_target_: torch.optim.SGD\n# fine\n{line}\n"})
    assert "mine.yaml, line 3" in refused("--config-dir", "own", "optimizer=mine")


@pytest.mark.parametrize(
    ("content", "fix"),
    [
        ("trainer.epochs: 1", "dotted key trainer.epochs"),
        ("optimizer: adamw", "override /optimizer: adamw"),
        ("defaults: [{optimizer: adamw}]", "override /optimizer: adamw"),
        ("trainer: {max_steps: None}", "null"),
        ("decide: {margin: 0.1}", "sweeps=decide"),
        ("logger: {mine: {_target_: a.B}, file: x}", "+logger.mine.file="),
    ],
)
def test_a_mistake_in_a_recipe_of_ones_own_names_its_fix(content, fix):
    write_files({"own/experiment/mine.yaml": f"# @package _global_\n{content}\n"})
    assert fix in refused("--config-dir", "own", "experiment=mine")


def test_a_sweeps_file_need_not_set_hydras_mode():
    write_files({"own/sweeps/mine.yaml": "# @package _global_\nhydra: {sweeper: {params: {lr_scale: '0.1,1'}}}\n"})
    cli("--config-dir", "own", *TINY, "sweeps=mine", "name=sweep", "trainer.stop_after_steps=1")
    assert sorted(file.parent.name for file in Path("outputs/sweep").glob("*/meta.json")) == [
        "lr_scale=0.1",
        "lr_scale=1",
    ]


def test_a_config_dir_replaces_a_builtin_file():
    write_files({"own/optimizer/sgd.yaml": "_target_: torch.optim.RMSprop\nlr: 0.003\n"})
    assert train("scheduler=constant", base=("--config-dir", "own", *TINY)).rows[-1]["lr/default"] == 0.003
    assert "Did you mean alpha?" in refused("--config-dir", "own", "+optimizer.alfa=0.9")
    assert "cannot import no.Such" in refused("optimizer._target_=no.Such")


def test_a_missing_extra_names_its_install_command(monkeypatch):
    monkeypatch.setattr("runner.extras.is_installed", lambda module: False)
    assert "-m pip install 'tensorboard>=" in refused("logger=tensorboard")
    assert "vision-runner[timm]" in refused("model=timm")


def test_a_users_optimizer_file_gets_torchs_defaults():
    write_files({"own/optimizer/plain.yaml": "_target_: torch.optim.SGD\nlr: 0.1\n"})
    (group,) = train("optimizer=plain", base=("--config-dir", "own", *TINY)).checkpoint()["optimizer"]["param_groups"]
    assert (group["momentum"], group["weight_decay"]) == (0, 0)


@pytest.mark.parametrize(
    "node",
    [
        {"password": 31337},
        {"credentials": {"user": "a", "pin": "31337"}},
        {"apiKey": "31337"},
        {"accessToken": "a31337"},
        {"private_key": "31337"},
        {"wandb_key": "31337"},
        {"headers": {"X-Api-Key": "31337"}},
    ],
)
def test_credentials_are_hidden_in_settings_and_commands(node):
    assert "31337" not in str(redact({"data": node}))
    assert "31337" not in str([redact_argument(f"+data.{key}={value}") for key, value in flatten(node).items()])
    assert "31337" not in redact_argument(f"+data={node}".replace("'", ""))


def test_settings_that_only_sound_like_credentials_stay():
    node = {"class_token": True, "cls_token": 0.1, "label_key": "y", "author": "x", "token": None}
    assert redact(node) == node
    assert all(redact_argument(line) == line for line in ("+model.options.class_token=false", "+a.cls_token=0.1"))

"""Every key, option, flag, metric, file and Python name that the README or the manual mentions exists."""

import inspect
import pkgutil
import re
import shlex
from functools import cache
from pathlib import Path

import yaml

import runner
from runner.cli.commands import parsers
from runner.config.compose import Composer
from runner.jobs.composing import compose_command
from runner.jobs.single import make_job
from runner.training.watching import WatchedStep
from support import ROOT, TINY_DETECTOR, cli, train, trained
from support.data import photo_folder, tagged
from support.docs import spans, spans_in, tables

GROUPS = {folder.name: folder for folder in [*(ROOT / "conf").glob("*/"), ROOT / "sweeps"] if folder.name != "hydra"}
# These stand for something of the reader's own, or belong to another program.
EXAMPLES = {"model.x", "+model.width=16", "--key=value", "base_lr", "clip_001", "eye_L", "left_eye", "seg_test"}
EXAMPLES |= {"legL1", "image_path", "is_valid", "IsGroupOf", "Dog", "mymodule.py"}
EXAMPLES |= {"NA", "patient_nbr", "pt_id", "source_"}
FOREIGN = {"--nnodes", "--max-restarts", "--shm-size", "train.py", "WANDB_DIR", "WANDB_RESUME", "max_num_timeout"}
NEEDS = {"monitor.metric=val_ema/top1": ["trainer.ema_decay=0.9"], ("task=detection",): ["data=shapes"]}
NEEDS |= {"model.loss=transformers": ["data=shapes"]}
SPANS = [span for span in spans() if span not in EXAMPLES | FOREIGN]


def dotted(tree, prefix=""):
    for name, value in tree.items():
        yield f"{prefix}{name}"
        if isinstance(value, dict):
            yield from dotted(value, f"{prefix}{name}.")


@cache
def homes_of_keys():
    """Returns each key of the config files, with an override that chooses a file which has it."""
    homes = dict.fromkeys(dotted(yaml.safe_load((ROOT / "conf/config.yaml").read_text())), ())
    for group, folder in GROUPS.items():
        for file in sorted(folder.glob("*.yaml"), key=lambda file: file.stem != "default"):
            prefix = "" if file.read_text().startswith("# @package _global_") else f"{group}."
            option = {"_photos": "image_folder", "_objects": "coco"}.get(file.stem, file.stem)
            for key in dotted(yaml.safe_load(file.read_text()) or {}, prefix):
                if group != "experiment":
                    homes.setdefault(key, (f"{group}={option}",) if option[0] != "_" else ())
    return homes


@cache
def source():
    patterns = (
        "runner/**/*.py",
        "conf/**/*.yaml",
        "sweeps/*.yaml",
        "benchmarks/*.py",
        "examples/*.*",
        "pyproject.toml",
    )
    return "\n".join(f"{file.name}\n{file.read_text()}" for pattern in patterns for file in ROOT.glob(pattern))


def is_key(key):
    """A key of the reader's choice may follow tune.space."""
    return key in homes_of_keys() or key.startswith("tune.space.") or (key.startswith("hydra") and is_hydras(key))


def is_hydras(key):
    return f"{key.rpartition('.')[2]}:" in hydra_settings() or key == "hydra.sweeper.custom_search_space"


@cache
def hydra_settings():
    return cli("sweeps=search", "--cfg", "hydra").out


def is_option(group, name):
    return (GROUPS[group] / f"{name.replace('+', '_')}.yaml").is_file()


def settings_in(span):
    """Returns the `key=value` words of inline code whose keys belong to the config."""
    sections = {key.partition(".")[0] for key in homes_of_keys()} | set(GROUPS)
    words = [word.strip("'") for word in span.split()]
    return [word for word in words if re.fullmatch(r"[\w.]+=.+", word) and re.match(r"\w+", word)[0] in sections]


def test_keys():
    sections = "|".join({key.partition(".")[0] for key in homes_of_keys() if "." in key})
    keys = {match[1] for span in SPANS if (match := re.fullmatch(rf"((?:{sections})(?:\.\w+)+)(=.*)?", span))}
    keys = {key for key in keys if Path(key).suffix not in (".py", ".yaml", ".json", ".onnx", ".pdf")}
    assert len(keys) > 50 and {key for key in keys if not is_key(key)} == set()


def test_the_values_of_keys_are_accepted():
    root = photo_folder("photos")
    settings = {word for span in SPANS for word in settings_in(span)}
    assert len(settings) > 30
    for setting in sorted(settings):
        key, _, value = setting.partition("=")
        if value.isupper() or "${" in value or key == "data.root":  # The value is a placeholder.
            assert key in GROUPS or is_key(key)
        elif key in GROUPS:
            assert all(is_option(key, name) for name in value.strip("[]").split(",")), setting
        elif key.startswith(("tune.", "decide.")):
            cli("sweeps=study", setting, "--cfg", "job")
        elif "," not in value:
            home = homes_of_keys()[key]
            given = [*home, *([f"data.root={root}"] if home and home[0].startswith("data=") else []), setting]
            given = [*given, *NEEDS.get(setting, NEEDS.get(home, ()))]
            make_job(*compose_command(Composer(), given, multirun=False), given)


def test_the_tables_of_options_keys_and_methods():
    checked = set()
    for header, rows in tables():
        title = header[0].strip("`")
        names = [name for row in rows for name in spans_in(row[0])]
        if title == "Group":
            options = [(row[0].strip("`"), name) for row in rows for name in spans_in(row[1]) if "=" not in name]
            missing = [option for option in options if not is_option(*option)]
        elif title.endswith("=") and title[:-1] in GROUPS:
            missing = [name for name in names if not is_option(title[:-1], name)]
        elif title == "step.":
            members = {*dir(WatchedStep), *re.findall(r"self\.(\w+)", inspect.getsource(WatchedStep.__init__))}
            missing = [name for name in names if name.removesuffix("()") not in members]
        elif title.endswith(".") and title != "runner.":  # test_doc_python.py checks that one.
            missing = [name for name in names if not is_key(title + name)]
        elif header[0].startswith("`") and title in runner.__all__:
            # An interface need not define an optional member, but something must look for it.
            members = [name.partition("(")[0] for name in names]
            missing = [n for n in members if not hasattr(getattr(runner, title), n) and f'"{n}"' not in source()]
            missing = [name for name in missing if name not in getattr(runner, title).__annotations__]
        else:
            continue
        checked.add(title)
        assert missing == [], title
    assert checked >= {"Group", "data=", "model=", "sweeps=", "logger.wandb.", "Task", "Sampler", "Logger"}


def test_commands_and_flags():
    flags = {name: set(re.findall(r"--[\w-]+", parser.format_help())) for name, parser in parsers().items()}
    others = set(re.findall(r"--[\w-]+", cli("--hydra-help").out + (ROOT / "benchmarks/__main__.py").read_text()))
    for span in SPANS:
        words = span.removeprefix("runner ").split()
        if span.startswith("runner ") and words[0].isalpha():
            assert words[0] in flags, span
        if span.startswith(("runner ", "--")) or words[0] in flags:
            known = flags.get(words[0], others.union(*flags.values()))
            assert {word for word in words if word.startswith("--")} <= known, span
        if len(words) == 2 and words[0].startswith("--") and words[1].isalpha() and words[1].islower():
            actions = [action for parser in parsers().values() for action in parser._actions]
            choices = [action.choices for action in actions if words[0] in action.option_strings]
            assert not any(choices) or any(words[1] in (allowed or ()) for allowed in choices), span


def test_every_help_leads_with_an_example_that_parses():
    overview = cli("--help").out
    for name, parser in parsers().items():
        label, program, command, *arguments = shlex.split(parser.format_help().partition("\n")[0])
        assert (label, program, command) == ("example:", "runner", name) and f"runner {name} " in overview
        parser.parse_intermixed_args(arguments)


def test_metrics():
    runs = [
        trained("trainer.ema_decay=0.9"),
        train("trainer.max_steps=1", base=tagged(), name="tags"),
        trained("data.test_images=1", "model.detector=keypointrcnn", base=TINY_DETECTOR, name="boxes"),
    ]
    logged = {name for run in runs for name in run.summary["metrics"]}
    documented = [span for span in SPANS if re.fullmatch(r"(train|val|val_ema|test|perf|lr)/[\w<>/]*(\.\.\.)?", span)]
    elsewhere = {"perf/gpu_memory_mb", "train/underflow", "val/mistakes"}  # These need a GPU, fp16 and W&B.
    assert len(documented) > 20 and all(f'"{name}"' in source() for name in elsewhere)
    for name in set(documented) - elsewhere:
        pattern = re.sub(r"<\w+>|\.\.\.|(?<=/)$", ".+", name)
        assert any(re.fullmatch(pattern, one) for one in logged), name


def test_python_names():
    names = {match[0] for span in SPANS if (match := re.match(r"runner(\.\w+)+", span))}
    assert len(names) > 5 and all(map(pkgutil.resolve_name, names))
    for span in SPANS:
        if match := re.match(r"run\.(\w+)", span):
            assert match[1] == "py" or hasattr(runner.Run, match[1]), span


def test_source_files():
    files = [span for span in SPANS if re.fullmatch(r"[\w/]+\.py", span)]
    places = [ROOT / "runner", ROOT / "tests"]
    assert [file for file in files if not (ROOT / file).exists() and not any(any(p.rglob(file)) for p in places)] == []


def test_other_names_are_words_of_the_source():
    """This covers arguments, variables, classes, file names and the keys of JSON documents."""
    words = set(re.findall(r"\w+", source()))
    names = {match[1] for span in SPANS if (match := re.fullmatch(r"([A-Za-z]\w*)(\(.*\)|=.*|\.jsonl?|\.pt)?", span))}
    names = {name for name in names if "_" in name or not name.islower()}
    names |= {name for span in SPANS if span.startswith(("{", "[{")) for name in re.findall(r'"(\w+)"', span)}
    assert len(names) > 100 and sorted(names - words) == []


def test_links_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for link in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text()):
            assert (page.parent / link).exists(), (page, link)

"""No image is both trained on and scored."""

import hashlib
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from runner import components
from runner.data.assembly import Splitting, assemble
from support import ROOT, SavedRun, cli, refused, train, trained
from support.data import PHOTOS, photo_folder, picture


def split_files(root, fraction=0.3, by=None):
    data = assemble(components.image_folder(str(root)), Splitting(fraction, None, split_by=by))
    files = {name: [split.store.file(i) for i in range(len(split))] for name, split in data.splits.items()}
    return {name: sorted(file.read_bytes() for file in found) for name, found in files.items()}, data.problems


def test_the_automatic_split_survives_any_renaming():
    root = photo_folder("set", [("", 10)])
    before, _ = split_files(root)
    for file in list(root.glob("*/*")):
        file.rename(file.with_stem(f"x{random.Random(str(file)).random()}"))
    (root / "red").rename(root / "a red one")
    assert split_files(root)[0] == before and len(before["val"]) == 9


def test_the_held_out_images_are_those_with_the_lowest_hash():
    root = photo_folder("set", [("", 10)])  # small files, which are hashed whole
    by_hash = [
        sorted((file.read_bytes() for file in folder.iterdir()), key=lambda raw: hashlib.sha1(raw).digest())
        for folder in root.iterdir()
    ]
    assert split_files(root)[0]["val"] == sorted(raw for ranked in by_hash for raw in ranked[:3])


def test_a_large_file_is_known_by_its_size_and_three_pieces():
    raw = b"\xff\xd8" + random.Random(0).randbytes(20_000)
    for name in ("a", "b"):
        Path("set", name).mkdir(parents=True)
        Path("set", name, "x.jpg").write_bytes(raw)
    pieces = raw[:2048] + (20_002).to_bytes(8, "big") + raw[10_001:12_049] + raw[-2048:]
    key = int(hashlib.sha1(pieces).hexdigest()[:16], 16)
    assert components.image_folder("set").splits["train"].content_keys().tolist() == [key, key]


def test_copies_stay_on_one_side():
    root = photo_folder("set", [("", 10)])
    for file in list(root.glob("*/*")):
        shutil.copy(file, file.with_stem(f"copy of {file.stem}"))
    files, problems = split_files(root)
    assert len(files["val"]) == 18 and not set(files["val"]) & set(files["train"])
    assert [problem.level for problem in problems] == ["info"]
    assert "identical image(s)" in split_files(root, by="path")[1][-1].message


def test_raw_images_that_differ_in_one_pixel_are_not_copies():
    for index in range(20):
        pixels = np.zeros((200, 200), dtype=np.uint8)
        pixels[40, index] = 255
        Path("set", "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(f"set/{'ab'[index % 2]}/{index}.bmp")
    files, problems = split_files("set")
    assert len(files["val"]) == 6 and len(problems) == 1


def test_copies_are_found_in_a_set_too_large_to_check_whole(monkeypatch):
    monkeypatch.setattr("runner.data.checks.QUICK_CHECK_FILES", 4)
    root = photo_folder("set")
    shutil.copy(root / "train/red/3.jpg", root / "val/red/1.jpg")
    assert train("data.root=set", base=PHOTOS).meta["data"]["images"] == {"train": 11, "val": 6}


def recoded(source, target):
    image = Image.open(source)
    image.resize((2 * image.width, 2 * image.height), Image.Resampling.LANCZOS).save(target, quality=90)


def used(root="set", only=None, **options):
    source = components.image_folder(root)
    data = assemble(
        source, Splitting(0.25, **{"eval_subset": None, "near_copies": True, "drop_leaks": True} | options), only=only
    )
    return {name: set(split.store.names) for name, split in data.splits.items()}, data.problems


def test_training_leaves_out_what_the_users_own_splits_share():
    root = photo_folder("set", [("train", 4), ("val", 2), ("test", 2)])
    clean, problems = used()
    assert not problems
    shutil.copy(root / "train/red/0.jpg", root / "val/red/0.jpg")
    recoded(root / "train/blue/1.jpg", root / "test/blue/0.jpg")
    gone = {name for name in clean["train"] if name.endswith(("red/0.jpg", "blue/1.jpg"))}
    splits, (problem,) = used()
    assert splits == clean | {"train": clean["train"] - gone} and problem.level == "info" and "2 " in problem.message
    assert used(only="train")[0] == {"train": splits["train"]} == {"train": used(eval_subset=1)[0]["train"]}
    assert len(used(near_copies=False)[0]["train"]) == 11
    splits, (problem,) = used(drop_leaks=False)
    assert splits == clean and problem.level == "warning"


def test_a_leak_into_the_test_split_does_not_move_the_automatic_split():
    root = photo_folder("set", [("train", 8), ("test", 1)])
    before, _ = used()
    leaked = min(before["train"])
    recoded(root / "train" / leaked, root / "test/blue/0.jpg")
    assert used()[0] == before | {"train": before["train"] - {leaked}}


def test_the_same_pattern_in_another_colour_is_no_strict_copy():
    root = photo_folder("set")
    picture(root / "train/red/0.jpg", (200, 60, 60), seed=99)
    picture(root / "val/blue/0.jpg", (60, 60, 200), seed=99)
    splits, (problem,) = used()
    assert len(splits["train"]) == 12 and problem.level == "info" and "blue/0.jpg" in problem.message


def save_pattern(path, pattern):
    """Writes the pattern as a smooth grey image, and returns its pixels from before they were enlarged."""
    pixels = (128 + 35 * pattern).clip(0, 255).astype(np.uint8)
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).resize((96, 96), Image.Resampling.BICUBIC).save(path)
    return pixels


def production_line(root):
    """Writes 60 different parts of six designs. Parts of one design are as alike as copies of a photograph."""
    random, pixels = np.random.RandomState(0), {}
    common = random.normal(size=(16, 16))
    for design in range(6):
        pattern = common + 0.3 * random.normal(size=(16, 16))
        for part in range(10):
            path = Path(root, "val" if part < 2 else "train", "ab"[part % 2], f"{design}-{part}.png")
            pixels[path] = save_pattern(path, pattern + 0.08 * random.normal(size=(16, 16)))
    first, second = (pixels[Path(root, name)].ravel() for name in ("val/a/0-0.png", "train/a/0-2.png"))
    assert 0.99 < np.corrcoef(first, second)[0, 1] < 0.997


def test_parts_that_look_alike_stay_in_training_and_copies_among_them_leave():
    production_line("set")
    clean, problems = used()
    assert len(clean["train"]) == 48 and any("12 scored image(s) resemble" in one.message for one in problems)
    recoded("set/train/a/3-4.png", "set/val/a/recoded.jpg")
    assert used()[0]["train"] == clean["train"] - {"a/3-4.png"}


@pytest.mark.parametrize("count", [12, 24, 120])
@pytest.mark.parametrize("difference", [0.04, 0.1])
def test_under_a_fixed_camera_copies_leave_and_other_images_stay(count, difference):
    random = np.random.RandomState(0)
    scene = random.normal(size=(16, 16))
    for index in range(count):
        path = Path("set", "train" if index % 3 else "val", "ab"[index % 2], f"{index}.png")
        save_pattern(path, scene + difference * random.normal(size=(16, 16)))
    clean = used()[0]["train"]
    assert len(clean) == 2 * count // 3
    Image.open("set/train/a/2.png").save("set/val/a/same-pixels.bmp")
    recoded("set/train/b/5.png", "set/val/b/recoded.jpg")
    assert used()[0]["train"] == clean - {"a/2.png", "b/5.png"}


def test_parts_that_look_like_trained_ones_stay_in_the_score():
    production_line("set")
    run = train("data.root=set", base=PHOTOS)
    shutil.copytree("set/val", "later")
    assert cli("eval", run.path, "data.root=later", "--json").json["images"] == 12
    recoded("set/train/a/3-4.png", "later/a/recoded.jpg")  # It leaves, and takes the two of its design with it.
    assert cli("eval", run.path, "data.root=later", "--json").json["images"] == 10


def test_training_leaves_out_a_patient_who_validates():
    rows = [(f"{n}.png", "ab"[n % 2], f"p{n // 2}", "val" if n >= 7 else "train") for n in range(10)]
    for seed, row in enumerate(rows):
        picture(f"set/{row[0]}", seed=seed)
    Path("set/labels.csv").write_text("\n".join(["file,label,patient,split", *map(",".join, rows)]))
    run = train("data=csv", "data.root=set", "data.group_column=patient", base=PHOTOS)
    assert run.meta["data"]["images"] == {"train": 6, "val": 3} and "Warning" not in run.text


def test_nothing_left_to_train_on_or_to_score_is_refused():
    root = photo_folder("set")
    run = train("data.root=set", base=PHOTOS, name="first")
    assert "data.drop_leaks=false" in refused("eval", run.path, "data.root=set/train")
    assert "Warning" in cli("eval", run.path, "data.root=set/train", "data.drop_leaks=false").text
    cli("eval", run.path, "--split", "train")
    shutil.copytree(root / "train", root / "test")
    picture(root / "test/red/new.jpg", seed=99)
    assert "data.drop_leaks=false" in refused(*PHOTOS, "data.root=set")


def test_a_validation_split_that_repeats_training_gives_way_to_a_held_out_one():
    root = photo_folder("set", [("train", 8)])
    alone, _ = used()
    shutil.copytree(root / "train", root / "val")
    splits, problems = used()
    assert splits == alone and {problem.level for problem in problems} == {"info"}
    assert len(used(drop_leaks=False)[0]["val"]) == 24
    run = train("data.root=set", base=PHOTOS)
    root.rename("moved")
    assert cli("eval", run.path, "data.root=moved", "--json").json["images"] == run.meta["data"]["images"]["val"] == 3


def test_init_from_after_a_rename_keeps_the_split():
    root = photo_folder("set", [("", 10)])
    first = train("data.root=set", base=PHOTOS, name="first")
    (root / "red").rename(root / "reds")
    assert "Warning" not in train("data.root=set", f"init_from={first.path}", base=PHOTOS).text


@pytest.mark.parametrize("way", ["init_from", "through another run", "resume", "eval", "check"])
def test_earlier_training_images_and_their_copies_leave_the_score(way):
    photo_folder("set")
    first = train("data.root=set", base=PHOTOS, name="first")
    if way == "through another run":
        for seed, name in enumerate(["train/a/0", "train/b/0", "val/a/0", "val/b/0"], 100):
            picture(f"between/{name}.jpg", seed=seed)
        first = train("data.root=between", f"init_from={first.path}", base=PHOTOS, name="second")
    Path("set/train/red/0.jpg").rename("set/val/red/renamed.jpg")
    recoded("set/train/blue/0.jpg", "set/val/blue/recoded.jpg")
    Path("set/train/blue/0.jpg").unlink()
    command = {
        "resume": ("resume", first.path, "trainer.epochs=3", "allow_changes=true"),
        "eval": ("eval", first.path),
        "check": ("check", *PHOTOS, "data.root=set", f"init_from={first.path}"),
    }.get(way, (*PHOTOS, "data.root=set", f"init_from={first.path}", "name=next"))
    text = cli(*command).text
    assert "2 of the 8 val images" in text and "red/renamed.jpg" in text and "blue/recoded.jpg" in text
    if way == "eval":
        (table,) = first.path.glob("**/predictions.csv")
        assert len(table.read_text().splitlines()) == 1 + 6
    elif way != "check":
        run = first if way == "resume" else SavedRun(Path("outputs/next"))
        assert run.meta["data"]["images"]["val"] == 6


def test_a_built_in_set_is_not_scored_on_what_init_from_trained_on():
    first = trained(name="first")
    run = train(f"init_from={first.path}", "data.val_fraction=0.3")
    assert run.meta["data"]["images"]["val"] == first.meta["data"]["images"]["val"] and "Warning" not in run.text


def test_a_run_keeps_its_score_when_the_run_that_it_started_from_is_gone():
    root = photo_folder("set")
    first = train("data.root=set", base=PHOTOS, name="first")
    for name in ("red", "green", "blue"):
        (root / f"train/{name}/0.jpg").rename(root / f"val/{name}/moved.jpg")
    command = (*PHOTOS, "data.root=set", f"init_from={first.path}")
    unbroken = train(base=command, name="unbroken")
    run = train("trainer.stop_after_steps=1", base=command)
    shutil.rmtree(first.path)
    cli("resume", run.path)
    assert run.meta["data"] == unbroken.meta["data"] and run.meta["data"]["images"]["val"] == 6
    assert (
        run.column("val/loss") == unbroken.column("val/loss") and "nothing was trained" in cli("resume", run.path).text
    )
    shutil.copy(run.path / "checkpoints/last.pt", "alone.pt")
    scored = cli("eval", "alone.pt", "--out", "scored", "--json")
    assert (
        scored.json["metrics"]["val/loss"] == pytest.approx(run.column("val/loss")[-1]) and "Warning" not in scored.text
    )


def test_init_from_a_released_run_splits_as_it_did_and_doubts_a_rename():
    saved = Path(shutil.copytree(ROOT / "tests/fixtures/format-1", "saved"))
    base = (*PHOTOS, "data.root=saved/photos", "data.val_fraction=0.25", "model.widths=[4]", "init_from=saved/folder")
    run = train(base=base)
    assert "Warning" not in run.text and run.checkpoint()["config"]["data"]["split_by"] == "path"
    assert "nothing was trained" in train(base=base).text
    (saved / "photos/cat").rename(saved / "photos/cats")
    assert "could not be compared" in train(base=base, name="renamed").text


def test_a_lone_checkpoint_is_not_scored_on_another_split_of_its_own_data():
    photo_folder("set", [("", 10)])
    shutil.copy(train("data.root=set", base=PHOTOS, name="first").path / "checkpoints/best.pt", "alone.pt")
    command = (*PHOTOS, "data.root=set", "init_from=alone.pt", "data.val_fraction=0.5")
    assert "data.drop_leaks=false" in refused(*command)
    assert "Warning" in cli("check", *command, "data.drop_leaks=false").text


def test_init_from_splits_as_the_earlier_run_did_also_beside_a_test_folder():
    photo_folder("set", [("train", 10), ("test", 2)])
    first = train("data.root=set", "data.split_by=path", base=PHOTOS, name="first")
    assert train("data.root=set", f"init_from={first.path}", base=PHOTOS).meta["data"] == first.meta["data"]


def test_an_unknown_past_stays_unknown():
    saved = Path(shutil.copytree(ROOT / "tests/fixtures/format-1", "saved"))
    other = photo_folder("other", classes={"cat": (9, 9, 9), "dog": (99, 99, 99)})
    run = train(f"data.root={other}", "model.widths=[4]", "init_from=saved/folder", base=PHOTOS)
    assert "no full list" in cli("eval", run.path, f"data.root={saved / 'photos'}").text
    assert "Warning" not in cli("eval", run.path).text

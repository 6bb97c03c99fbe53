"""Near copies are found by their content, and stay together."""

import logging
import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageEnhance
from scipy.sparse.csgraph import connected_components

from benchmarks.groups import OPTIONS, false_winners, frames, write_scenes
from runner import components
from runner.data import likeness
from runner.data.assembly import Splitting, assemble
from runner.data.groups import members_of
from runner.data.likeness import LEVELS, LOOSE, SIGNATURE, STRICT, CopySearch
from runner.data.stores import DiskStore
from runner.packed import Names
from runner.reports.runs import load_runs
from support import cli, refused, train
from support.data import PHOTOS, coco_document, photo_folder, write_coco
from support.labels import read, write_tar


def scenes_in(split):
    return Counter(Path(split.name(index)).name.partition("_")[0] for index in range(len(split)))


def split_up(root="set", cache=None, **options):
    return assemble(components.image_folder(root), replace(OPTIONS, **options), cache=cache).splits


def chains_of(*files):
    return CopySearch().chains(CopySearch().signatures(DiskStore(Path(), Names(files))))


def test_edits_are_copies_and_other_images_are_not():
    (image,), (other,) = frames(0, 1, 400), frames(1, 1, 400)
    image.save("0.png")
    image.save("1.jpg", quality=40)
    image.resize((200, 200)).save("2.webp")
    ImageEnhance.Brightness(image).enhance(1.2).save("3.jpg")
    Image.fromarray(np.asarray(image.convert("L")).astype(np.uint16)).save("4.png")  # 8 bits in a 16-bit file
    image.crop((4, 4, 400, 400)).save("5.jpg")
    other.save("6.jpg")
    for name in ("7.png", "8.bmp"):
        Image.new("RGB", (9, 9), "grey").save(name)
    Path("9.jpg").write_text("damaged")
    chains = chains_of(*sorted(file.name for file in Path().glob("?.*")), "missing.jpg")
    assert len(set(chains[STRICT, :4])) == len(set(chains[LOOSE, :6])) == 1 and len(set(chains[0])) == 6


def test_the_quick_search_finds_what_comparing_all_pairs_does_in_any_order():
    random = np.random.RandomState(0)
    terms = random.normal(size=(2500, 256))
    noise = np.concatenate([np.geomspace(1e-4, 0.05, 150), np.linspace(0.05, 0.7, 150)])
    terms[2000:2300] = terms[:300] + noise[:, None] * terms[2000:2300]
    terms[2300:] = terms[300] + 0.3 * terms[2300:]  # a crowd, in which every pair is close
    rows = np.pad(np.rint(20 * terms), [(0, 0), (0, 3)]).astype(np.int8)
    unit = rows / np.linalg.norm(rows, axis=1, keepdims=True)
    signatures, order, correlations = rows.view(SIGNATURE)[:, 0], random.permutation(2500), unit @ unit.T
    chains = CopySearch().chains(signatures)
    for level, found in zip(LEVELS, chains, strict=True):
        count, right = connected_components(correlations >= level)
        assert count == len(set(found)) == len(set(zip(right, found, strict=True))) < 2450
    assert (CopySearch().chains(signatures[order]) == chains[:, order]).all()


def test_a_second_start_decodes_and_compares_nothing_and_a_slow_one_shows_progress(monkeypatch, caplog):
    write_scenes(Path("set"), dict.fromkeys(range(12), 2))
    monkeypatch.setattr(likeness, "_SECONDS_BETWEEN_LINES", 0)
    with caplog.at_level(logging.INFO):
        first = split_up(cache=Path("cache"))
    assert "24 images" in caplog.text
    shutil.move("set", "moved")
    monkeypatch.setattr(likeness, "signature", None)
    monkeypatch.setattr(likeness, "_chains", None)
    assert scenes_in(split_up("moved", Path("cache"))["val"]) == scenes_in(first["val"])


@pytest.mark.parametrize("by", ["content", "path"])
def test_scenes_stay_whole_and_the_classes_even(by):
    counts = {scene: 1 + scene % 5 for scene in range(60)} | {60: 40}  # The last is longer than a chain may be.
    write_scenes(Path("set"), counts)
    held = split_up(cache=Path("cache"), val_fraction=0.2, split_by=by)["val"]
    folds = [split_up(cache=Path("cache"), folds=3, fold=fold)["val"] for fold in range(3)]
    assert all(counts[int(scene)] == count for val in (held, *folds) for scene, count in scenes_in(val).items())
    assert held.class_counts().tolist() == pytest.approx([26, 18], abs=1) and sum(map(len, folds)) == 220


def test_images_without_copies_split_as_they_do_without_the_search():
    photo_folder("set", [("", 10)])
    for options in ({}, {"folds": 3}, {"split_by": "path"}):
        new, old = split_up(**options), split_up(near_copies=False, drop_leaks=False, **options)
        assert list(new["val"].store.names) == list(old["val"].store.names) and new["val"].groups is None


def test_plain_images_form_no_giant_groups_and_lose_nothing():
    random = np.random.RandomState(0)
    for index in range(360):
        image, (x, y) = Image.new("L", (128, 128)), random.uniform(-3, 3, 2)
        shape = ImageDraw.Draw(image).ellipse if index % 2 else ImageDraw.Draw(image).rectangle
        shape((30 + x, 30 + y, 98 + x, 98 + y), fill=200)
        file = Path("set", "train" if index < 300 else "test", "ab"[index % 2], f"{index}.png")
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.asarray(image) + random.randint(0, 20, (128, 128), np.uint8)).save(file)
    assert len(set(chains_of(*map(str, Path("set").glob("*/*/*")))[LOOSE])) <= 2  # Each class is one chain.
    splits = split_up()
    assert splits["val"].class_counts().tolist() == [15, 15] and len(splits["train"]) == 270


def test_a_column_names_and_content_merge_into_one_grouping():
    Path("set").mkdir()
    names = ["a.jpg", "b.jpg", "c_jpg.rf.1.jpg", "c_jpg.rf.2.jpg", *(f"{number}.jpg" for number in range(16))]
    images = [*frames(0, 1), *frames(1, 2), *(next(frames(scene, 1)) for scene in range(2, 19))]
    for name, image in zip(names, images, strict=True):
        image.save(f"set/{name}")
    rows = (f"{name},{'xy'[index % 2]},p{max(index, 1)},{index % 2}" for index, name in enumerate(names))
    Path("set/labels.csv").write_text("\n".join(["file,label,patient,site", *rows]))
    command = ("check", *PHOTOS, "data=csv", "data.root=set", "data.group_column=patient")
    report = cli(*command, "--json").json
    assert [sorted(group) for found in report["groups"].values() for group in found] == [names[:4]]
    assert {problem["level"] for problem in report["problems"]} == {"info"} and "a.jpg" in cli(*command).text
    assert "data.group_column=none" in refused(*command[1:-1], "data.group_column=site")


@pytest.mark.parametrize("kind", ["boxes", "tags", "shards"])
def test_every_kind_of_label_and_store_is_grouped(kind):
    write_scenes(Path("set"), dict.fromkeys(range(10), 3))
    files = sorted(Path("set").glob("*/*"))
    if kind == "boxes":
        document = coco_document(30)
        for record, file in zip(document["images"], files, strict=True):
            record |= {"file_name": str(file.relative_to("set")), "height": 64}
        write_coco("set/labels.json", document)
    elif kind == "tags":
        rows = (f"{file.relative_to('set')},{file.parent.name}|c" for file in files)
        Path("set/labels.csv").write_text("\n".join(["file,labels", *rows]))
    else:
        parts = [
            (f"{file.stem}.{end}", raw)
            for file in files
            for end, raw in [("jpg", file.read_bytes()), ("cls", file.parent.name.encode())]
        ]
        shutil.rmtree("set")
        Path("set").mkdir()
        write_tar("set/train.tar", parts)
    source = read("set", *(["data=csv"] if kind == "tags" else []), detecting=kind == "boxes")
    for options in (replace(OPTIONS, val_fraction=0.3), replace(OPTIONS, folds=3)):
        val = assemble(source, options).splits["val"]
        assert set(scenes_in(val).values()) == {3} and len(members_of(val)) == len(val) // 3


def test_a_given_validation_split_leaves_the_jackknife_by_scene():
    photo_folder("set", [("train", 4)], {"a": (60, 60, 60), "b": (160, 160, 160)})
    write_scenes(Path("set/val"), dict.fromkeys(range(25), 10))
    base = (*PHOTOS, "data.root=set", "trainer.epochs=1", "data.eval_batch_size=250")
    runs = [train(base=base), train("data.near_copies=false", base=base, name="alone")]
    assert [len(run.read("jackknife.json")["last"]["val/top1"]) for run in runs] == [25, 50]
    first, second = (load_runs([run.path])[0].scored_images("val") for run in runs)
    assert first != second  # A verdict must not pair the two jackknives.


def test_equal_arms_on_a_few_scenes_seldom_give_a_winner():
    grouped, alone = false_winners(Path("set"), 150)
    assert grouped <= 0.065 and alone > 0.2


def colours_of(image):
    return np.histogramdd(image.flatten(1).T.numpy(), 4, [(0, 256)] * 3, density=True)[0].ravel() ** 0.5


def test_folds_of_roboflows_copies_score_near_chance(real_data):
    source, right = components.image_folder(str(real_data / "label-cases/roboflow-copies")), Counter()
    for grouped in (True, False):
        for fold in range(5):
            options = Splitting(0.1, None, folds=5, fold=fold, group_copies=grouped, near_copies=grouped)
            train, val = assemble(source, options).splits.values()
            known, asked = (np.array([colours_of(part.picture(i)) for i in range(len(part))]) for part in (train, val))
            nearest = np.linalg.norm(asked[:, None] - known, axis=2).argmin(axis=1)
            right[grouped] += (train.labels()[nearest] == val.labels()).sum() / 60
    assert right[True] < 0.7 < right[False]

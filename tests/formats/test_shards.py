import json
import random
import shutil
import tarfile
import zipfile
from pathlib import Path

import pyarrow as pa
import pytest
from pyarrow import parquet

from runner.errors import UserError
from support import assert_same_run, cli, once, train
from support.data import PHOTOS, photo_folder, picture, write_files
from support.labels import boxes_of, folder_as_parquet, folder_as_tars, read, refusal, said, write_tar

SET = Path("set")
TWO_RANKS = ("trainer.processes=2", "sampler=stream")


def contents(source):
    def image(split, index):
        with split.store.file(index).open("rb") as stream:
            return stream.read()

    return {
        name: [(split.classes[label], image(split, index)) for index, label in enumerate(split.labels())]
        for name, split in source.splits.items()
    }


@pytest.mark.parametrize("seed", range(12))
def test_any_packing_gives_each_image_and_its_label(seed):
    draw = random.Random(seed)
    folder = photo_folder("folder", (("train", draw.randint(2, 9)), ("val", 2)))
    shutil.copy(folder / "train/red/0.jpg", folder / "train/red/twin.jpg")
    if seed % 3:
        options = {"compression": draw.choice(["none", "snappy", "zstd"]), "use_dictionary": draw.random() < 0.5}
        folder_as_parquet(folder, SET, draw.randint(1, 3), row_group_size=draw.randint(1, 20), **options)
    else:
        folder_as_tars(folder, SET, draw.randint(1, 3), "w:gz" if seed % 2 else "w")
    expected = {
        split: [(file.parent.name, file.read_bytes()) for file in sorted((folder / split).glob("*/*"), key=str)]
        for split in ("train", "val")
    }
    assert contents(read(SET, detecting=False)) == contents(read(SET, detecting=False)) == expected


@once
def folder_and_its_runs():
    base = (*PHOTOS, f"data.root={photo_folder('folder')}")
    return train("sampler=balanced", base=base, name="one"), train(*TWO_RANKS, base=base, name="two")


@pytest.mark.parametrize("pack", [folder_as_tars, folder_as_parquet])
def test_shards_train_as_their_folder_with_samplers_workers_ranks_and_resume(pack):
    one_rank, two_ranks = folder_and_its_runs()
    pack(Path("folder"), SET)
    base = (*PHOTOS, "data.root=set", "sampler=balanced", "data.workers=1")
    train("trainer.stop_after_steps=1", base=base)
    assert_same_run(run := train(base=base), one_rank)
    assert cli("eval", run.path, "--json").json["metrics"].items() <= run.summary["best"]["metrics"].items()
    assert_same_run(train(*TWO_RANKS, "data.root=set", base=PHOTOS, name="ranks"), two_ranks)


def test_labels_in_json_and_lists_of_them():
    image = picture("a.jpg").read_bytes()
    labels = [{"labels": ["cat", "dog"], "kind": "x"}, {"labels": [], "kind": "y"}]
    write_tar(
        "a.tar",
        [m for i, one in enumerate(labels) for m in [(f"{i}.jpg", image), (f"{i}.json", json.dumps(one).encode())]],
    )
    assert read("a.tar", detecting=False).splits["train"].labels() == [[0, 1], []]
    assert read("a.tar", "data=webdataset", "data.label_column=kind", detecting=False).splits["train"].classes == [
        "x",
        "y",
    ]


def test_parquet_with_objects_is_for_detection():
    objects = {"bbox": [[1.0, 2.0, 10.0, 12.0]], "category": ["cat"]}
    table = pa.table({"image": [{"bytes": picture("a.jpg").read_bytes(), "path": None}], "objects": [objects]})
    parquet.write_table(table, "train.parquet")
    assert list(boxes_of(read("train.parquet"))["train"].values()) == [[("cat", 1, 2, 10, 12)]]


@pytest.mark.parametrize("keep", [0.3, 0.6])
def test_a_file_that_is_cut_short_is_named(keep):
    folder = photo_folder("folder")
    folder_as_tars(folder, Path("tars"), 1)
    folder_as_tars(folder, Path("packed"), 1, "w:gz")
    folder_as_parquet(folder, SET, 1)
    shutil.make_archive("zips/train", "zip", folder)
    for root in ("tars", "packed", "set", "zips"):
        file = next(Path(root).rglob("train*"))
        file.write_bytes(file.read_bytes()[: int(keep * file.stat().st_size) // 512 * 512])
        assert file.name in refusal(root)


@pytest.mark.parametrize("name", ["../out.jpg", "a/../../out.jpg", "C:/out.jpg", "..\\out.jpg"])
def test_no_member_lands_outside(name):
    with zipfile.ZipFile("a.zip", "w") as archive:
        archive.writestr(name, "x")
    write_tar("a.tar", [(name, b"x")])
    for root in ("a.zip", "a.tar"):
        assert "outside its folder" in refusal(root)
    assert not list(Path().rglob("*out.jpg"))


def test_links_and_absolute_names_stay_inside():
    Path("target").mkdir()
    with tarfile.open("a.tar", "w") as tar:
        link = tarfile.TarInfo("a")
        link.type, link.linkname = tarfile.SYMTYPE, str(Path("target").absolute())
        tar.addfile(link)
        for name in ("a/0.jpg", "/b/0.jpg"):
            member = tar.gettarinfo(picture("p.jpg"))
            member.name = name
            with open("p.jpg", "rb") as content:
                tar.addfile(member, content)
    assert read("a.tar", detecting=False).splits["train"].classes == ["a", "b"] and not list(Path("target").iterdir())


def test_expansion_has_a_limit(monkeypatch):
    monkeypatch.setattr("runner.formats.archives.FREE_BYTES", 2**20)
    with zipfile.ZipFile("a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a/0.jpg", bytes(2**21))
    write_tar("a.tgz", [("0.jpg", bytes(2**21)), ("0.cls", b"0")], "w:gz")
    for root in ("a.zip", "a.tgz"):
        with pytest.raises(UserError, match="over 100 times its size"):
            read(root, detecting=False)
    assert not [file for file in Path("cache").rglob("unpacked/**/*") if file.is_file() and file.stat().st_size]


def test_hugging_faces_metadata_in_each_split():
    for seed, name in enumerate(["train/a.jpg", "train/b.jpg", "validation/a.jpg"]):
        picture(SET / name, seed=seed)
    write_files(
        {
            "set/train/metadata.csv": "file_name,label\na.jpg,cat\nb.jpg,dog\n",
            "set/validation/metadata.csv": "file_name,label\na.jpg,dog\n",
        }
    )
    found = contents(read(SET, detecting=False))
    assert found["val"] == [("dog", (SET / "validation/a.jpg").read_bytes())] and len(found["train"]) == 2


def test_samples_may_state_their_own_split_and_names_may_repeat():
    image, splits = picture("a.jpg").read_bytes(), ["train", "train", "train", "test"]
    members = [
        one for i, s in enumerate(splits) for one in [(f"{s}/{i}.jpg", image), (f"{s}/{i}.cls", b"%d" % (i % 3))]
    ]
    write_tar("tar/all.tar", members)
    Path("tar/classnames.txt").write_text("crane\ncat\ncrane\n")
    parquet.write_table(pa.table({"image": [image] * 4, "label": [0, 1, 2, 0], "split": splits}), "all.parquet")
    for root in ("all.parquet", "tar"):
        found = read(root, detecting=False).splits
        assert {name: len(split) for name, split in found.items()} == {"train": 3, "test": 1}
    assert found["train"].classes == ["crane (0)", "cat", "crane (2)"]


def test_parquet_sets_are_neither_mixed_nor_taken_for_whole():
    folder_as_parquet(folder := photo_folder("folder"), SET / "small", 1)
    folder_as_parquet(folder, SET / "large", 2)
    assert "holds several sets" in refusal(SET)
    Path("set/large/data/train-00001-of-00002.parquet").unlink()
    assert "only 1 of the 2 train files" in said(read("set/large", detecting=False))


@pytest.mark.parametrize("folders", [("train_images", "test_images"), ("images_001", "HAM_images_part_2")])
def test_kaggles_folders_of_images_are_no_classes(folders):
    for seed, name in enumerate([f"{folders[0]}/a.jpg", f"{folders[0]}/b.jpg", f"{folders[1]}/c.jpg"]):
        picture(SET / name, seed=seed)
    write_files({"set/train.csv": "image_id,label\na,cat\nb,dog\n"})
    assert read(SET, detecting=False).splits["train"].classes == ["cat", "dog"]


def test_a_zips_links_are_left_out_and_two_zips_are_named():
    SET.mkdir()
    with zipfile.ZipFile("set/train.zip", "w") as archive:
        link = zipfile.ZipInfo("a/link.jpg")
        link.external_attr = 0o120777 << 16
        archive.writestr(link, "0.jpg")
        for name in ("a/0.jpg", "b/0.jpg"):
            archive.write(picture("p.jpg"), name)
    assert len(read(SET, detecting=False).splits["train"]) == 2
    shutil.copy("set/train.zip", "set/test.zip")
    assert "but test.zip, train.zip. Unpack them" in refusal(SET)


def test_a_tar_of_large_labelme_files_is_no_shard():
    shapes = [{"label": "cat", "shape_type": "rectangle", "points": [[1, 2], [11, 14]]}]
    label = json.dumps({"shapes": shapes, "imageData": "A" * 2**21}).encode()
    write_tar("a.tar", [("a.jpg", picture("a.jpg").read_bytes()), ("a.json", label)])
    assert boxes_of(read("a.tar")) == {"train": {"a.jpg": [("cat", 1, 2, 10, 12)]}}


def parquet_of(features=None, **columns):
    images = [picture(f"{row}.jpg", seed=row).read_bytes() for row in range(len(next(iter(columns.values()))))]
    metadata = {"huggingface": json.dumps({"info": {"features": features or {}}})}
    parquet.write_table(pa.table({"image": images, **columns}, metadata=metadata), "all.parquet")
    return "all.parquet"


def sizes(root):
    return {name: len(split) for name, split in read(root, detecting=False).splits.items()}


def test_held_out_rows_are_never_trained_on():
    assert sizes(parquet_of(label=[0, 1, 0], split=["train", "train", "dev"])) == {"train": 2, "val": 1}
    named = {"split": {"names": ["train", "validation", "test"]}}
    assert sizes(parquet_of(named, label=[0, 1, 0, 1], split=[0, 0, 1, 2])) == {"train": 2, "val": 1, "test": 1}
    with pytest.raises(UserError, match="has 'later', but must hold train"):
        sizes(parquet_of(label=[0, 1, 0], split=["train", "train", "later"]))
    for name in ("shard-0", "shard-1", "eval-0"):
        write_tar(SET / f"{name}.tar", [("a.jpg", Path("0.jpg").read_bytes()), ("a.cls", name[-1].encode())])
    assert sizes(SET) == {"train": 2, "test": 1}


@pytest.mark.parametrize(
    ("vectors", "labels"),
    [([[1.0, 0.0, 1.0], [0.0, 0.0, 0.0]], [[0, 2], []]), ([[False, False, True], [True, False, False]], [2, 0])],
)
def test_a_vector_has_a_mark_for_each_class(vectors, labels):
    split = read(parquet_of(labels=vectors), detecting=False).splits["train"]
    assert split.classes == ["0", "1", "2"] and list(split.labels()) == labels


def test_an_objects_class_is_one_of_the_names_and_may_be_chosen():
    features = {"objects": {"feature": {"category": {"names": ["cat", "dog"]}, "colour": {"names": ["red", "tan"]}}}}
    root = parquet_of(features, objects=[{"bbox": [[1, 2, 9, 9]] * 2, "category": [1, 2], "colour": [1, 0]}])
    with pytest.raises(UserError, match="row 1 has the class 2, but the names go from 0 to 1"):
        read(root)
    (objects,) = boxes_of(read(root, "data=box_table", "data.label_column=colour"))["train"].values()
    assert [one[0] for one in objects] == ["tan", "red"]
    assert "name no class" in said(read(parquet_of(objects=[{"bbox": [[1, 2, 9, 9]], "kind": [3]}])))


def test_two_versions_of_parquet_files_are_not_merged():
    folder_as_parquet(photo_folder("folder"), SET, 2)
    shutil.copy("set/data/train-00000-of-00002.parquet", "set/data/train-00000-of-00001.parquet")
    assert "two versions of its train files" in refusal(SET)

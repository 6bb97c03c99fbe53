"""Labels as tools really write them are read, and what is no class or no known format is refused by name."""

import json
import os
import shutil
import zipfile
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image
from pyarrow import parquet

from benchmarks import label_sets
from benchmarks.label_sets import generated
from runner.data.assembly import Splitting, assemble
from runner.errors import RunError, UserError
from runner.formats.recognition import formats_at
from support import TINY_DETECTOR, assert_same_weights, cli, refused, train
from support.data import PHOTOS, photo_folder, picture, write_files
from support.formats import as_format_1
from support.labels import boxes_of, labels_of, read, refusal, said, write_tar

SET = Path("set")


def made(files, images=("a.jpg", "b.jpg", "c.jpg")):
    write_files({SET / name: text for name, text in files.items()})
    for seed, name in enumerate(images):
        picture(SET / name, size=(100, 50), seed=seed)
    return SET


def mask(path, suffix="png"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.pad(np.full((14, 16), 255, np.uint8), ((8, 8), (12, 12)))).save(f"{path}.{suffix}")


@pytest.mark.parametrize(
    ("name", "splits", "classes"),
    [
        ("six-tables", {"train": (6, 6), "val": (6, 6), "test": (6, 6)}, ["cat"]),
        ("labelimg", {"train": (8, 8)}, ["cat", "dog"]),
        ("yolo-decomposed-names.zip", {"train": (10, 10)}, ["a"]),
        ("yolo-moved-path", {"train": (10, 10)}, ["a"]),
        ("label-studio-choices", {"train": (24, 32)}, ["Cat", "Dog"]),
        ("open-images-groups", {"train": (10, 20)}, ["/m/01yrx", "/m/0bt9lr"]),
        ("dotted-shard-keys", {"train": (24, 24)}, ["0", "1"]),
        ("val-in-a-list", {"train": (10, 10), "val": (4, 4)}, ["n01", "n02"]),
        ("masks-beside-photos", {"train": (20, 20)}, ["crack", "free"]),
    ],
)
def test_the_label_cases(real_data, name, splits, classes):
    source = read(real_data / "label-cases" / name, detecting=name.startswith(("six", "labelimg", "yolo", "open")))
    assert {split: (own["images"], own["annotations"]) for split, own in source.counts.items()} == splits
    assert source.splits["train"].classes == classes
    assert name != "open-images-groups" or source.splits["train"].annotations.crowd.sum() == 5


@pytest.mark.parametrize(
    ("name", "cause"), [("names-gbk.zip", "by hand"), ("yolo-cp949.zip", "by hand"), ("no-shared-class", "No class")]
)
def test_the_label_cases_that_are_refused(real_data, name, cause):
    assert cause in refused("check", f"data.root={real_data / 'label-cases' / name}", "logger=none")


@pytest.mark.parametrize(
    "files",
    [
        {"labels.txt": "a.jpg big dog\nb.jpg cat\nc.jpg cat\n"},
        {"labels.txt": "file label\na.jpg big dog\nb.jpg cat\nc.jpg cat\n"},
        {"list.txt": "a.jpg\tbig dog\nb.jpg\tcat\nc.jpg\tcat\n"},
        {"ann/labels.csv": "a.jpg,train,big dog\nb.jpg,train,cat\nc.jpg,train,cat\n"},
        {"x.csv": "id,choice,image\n1,big dog,/data/upload/a.jpg\n2,cat,/data/upload/b.jpg\n3,cat,/data/upload/c.jpg"},
        {"x.csv": "file,big dog,cat\na.jpg,1E+00,0E+00\nb.jpg,0.000e+00,1.000e+00\nc.jpg,0,1.0000"},
    ],
)
def test_tables_in_other_shapes(files):
    assert labels_of(read(made(files, ["images/a.jpg", "images/b.jpg", "images/c.jpg"]), detecting=False)) == [
        "big dog",
        "cat",
        "cat",
    ]


@pytest.mark.parametrize(
    ("cells", "labels"),
    [
        ([["cat", "dog"], ["dog"], []], [["cat", "dog"], ["dog"], []]),
        ([[1, 0, 1], [0, 1, 0], [0, 0, 0]], [["0", "2"], ["1"], []]),
        ([{"choices": ["cat", "dog"]}, "cat", "dog"], [["cat", "dog"], ["cat"], ["dog"]]),
        ([3, 10, 3.0], ["3", "10", "3"]),
    ],
)
def test_labels_in_json_lines(cells, labels):
    lines = (json.dumps({"file_name": f"{name}.jpg", "label": cell}) for name, cell in zip("abc", cells, strict=True))
    assert labels_of(read(made({"metadata.jsonl": "\n".join(lines)}), detecting=False)) == labels


def test_a_named_column_has_no_other_role():
    made({"labels.csv": "file,photo,label\na.jpg,p1,cat\nb.jpg,p1,cat\nc.jpg,p2,dog\n"})
    source = read(SET, "data=csv", "data.group_column=photo", detecting=False)
    assert source.splits["train"].groups.tolist() == ["p1", "p1", "p2"]


def test_a_table_with_no_usual_label_column_says_how_to_name_it():
    made({"labels.csv": "image,breed,age\na.jpg,pug,3\nb.jpg,collie,4\n"}, ["images/a.jpg", "images/b.jpg"])
    with pytest.raises(UserError, match=r"data=csv.*data\.label_column"):
        read(SET, detecting=False)


@pytest.mark.parametrize("twin", ["dog.", "\uff44\uff4f\uff47", "'dog'", "dog?", "do\u00adg"])
def test_a_mistyped_class_is_named(twin):
    with pytest.raises(UserError, match="line 4"):
        read(made({"labels.csv": f"file,label\na.jpg,dog\nb.jpg,cat\nc.jpg,{twin}"}), detecting=False)
    folders = photo_folder("folders", [("", 1)], dict.fromkeys(["dog", twin], (9, 9, 9)))
    assert repr(twin) in said(read(folders, detecting=False))


def test_signs_tell_classes_apart():
    source = read(made({"labels.csv": "file,label\na.jpg,A+\nb.jpg,A-\nc.jpg,A"}), detecting=False)
    assert labels_of(source) == ["A+", "A-", "A"]


@pytest.mark.parametrize(
    ("values", "separator"),
    [
        ([str(n / 2) for n in range(1, 25)], ","),
        ([str(n / 2).replace(".", ",").removesuffix(",0") for n in range(1, 25)], ";"),
        ([f"{n / 2} kg" for n in range(1, 25)], ","),
        ([str(1000 + 37 * n) for n in range(24)], ","),
    ],
)
def test_measurements_are_no_classes_unless_the_user_says_so(values, separator):
    rows = "".join(f"{n}.jpg{separator}{value}\n" for n, value in enumerate(values))
    made({"labels.csv": f"file{separator}label\n{rows}"}, [f"{n}.jpg" for n in range(24)])
    with pytest.raises(UserError, match="measurements"):
        read(SET, detecting=False)
    assert len(read(SET, "data.labels=single", detecting=False).splits["train"].classes) == 24


def test_measurements_in_shards_are_no_classes():
    parquet.write_table(pa.table({"image": [picture("a.jpg").read_bytes()] * 2, "label": [0.5, 1.0]}), "a.parquet")
    with pytest.raises(UserError, match="measurements"):
        read("a.parquet", detecting=False)


@pytest.mark.parametrize(
    ("photograph", "of_it"),
    [
        ("images/{}.jpg", "masks/{}"),
        ("train/images/{}.jpg", "train/labels/{}"),
        ("photos/{}.jpg", "ground_truth/{}_mask"),
        ("JPEGImages/{}.jpg", "outlines/{}"),
        ("train/{}.jpg", "train/{}_mask"),
        ("training/images/2{}_training.jpg", "training/1st_manual/2{}_manual1"),
        ("train/leftImg8bit/ulm_00{}_19_leftImg8bit.png", "train/gtFine/ulm_00{}_19_gtFine_labelIds"),
    ],
)
def test_a_folder_of_masks_is_no_class(photograph, of_it):
    for number in range(4):
        picture(SET / photograph.format(number), seed=number)
        mask(SET / of_it.format(number))
    assert "segmentation" in refusal(SET)


def test_splits_with_folders_of_masks_beside_them_are_no_classes():
    for split in ("train", "val"):
        picture(SET / f"{split}/{split}.png")
        mask(SET / f"{split}annot/{split}")
    assert "segmentation" in refused("data.root=set", "logger=none")


def test_a_foreign_file_is_named_beside_class_folders_and_beside_stray_labels():
    write_files({photo_folder("folders") / "annotations.xml": "<annotations><meta></meta></annotations>"})
    assert "CVAT" in said(read("folders", detecting=False))
    with pytest.raises(UserError, match="Keras"):
        read(made({"a.txt": "9 .5 .5 .2 .2", "classes.txt": "cat", "_annotations.txt": "b.jpg 1,2,30,40,0"}))


def test_a_column_of_masks_is_no_class():
    with pytest.raises(UserError, match="segmentation"):
        read(made({"labels.csv": "image,mask\na.jpg,a.png\nb.jpg,b.png\n"}), detecting=False)


@pytest.mark.parametrize("of_it", ["{}/{}", "{}/{}_mask", "{}/masks/{}"])
def test_masks_in_class_folders_are_left_out(of_it):
    photo_folder(SET, [("", 2)])
    for file in list(SET.glob("*/*.jpg")):
        mask(SET / of_it.format(file.parent.name, file.stem))
    split = read(SET, detecting=False).splits["train"]
    assert Counter(Path(split.name(index)).suffix for index in range(len(split))) == {".jpg": 6}


def test_faces_with_and_without_masks_are_classes():
    photo_folder(SET, [("", 3)], {"mask": (200, 200, 250), "face": (220, 180, 160)})
    picture("set/face/0.png")
    assert Counter(labels_of(read(SET, detecting=False))) == {"mask": 3, "face": 4}


@pytest.mark.parametrize(
    ("name", "content", "kind"),
    [
        (
            "annotations.xml",
            '<annotations><version>1.1</version><image name="a.jpg"><box/></image></annotations>',
            "CVAT",
        ),
        ("train.json", '[{"image": "a.jpg", "annotations": [{"label": "a", "coordinates": {"x": 1}}]}]', "CreateML"),
        ("via.json", '{"a.jpg12": {"filename": "a.jpg", "regions": [{"shape_attributes": {"x": 1}}]}}', "VIA"),
        ("via.csv", "filename,file_size,region_id,region_shape_attributes\na.jpg,1,0,{}\n", "VIA"),
        ("project.json", '[{"id": 1, "annotations": [{"result": [{"from_name": "label"}]}]}]', "Label Studio"),
        ("min.json", '[{"image": "a.jpg", "label": [{"x": 1, "rectanglelabels": ["cat"]}]}]', "Label Studio"),
        ("project.csv", 'image,label\na.jpg,"[{""x"": 1, ""original_width"": 100}]"\n', "Label Studio"),
        ("images/a.json", '{"flags": {"cat": true, "dog": false}, "shapes": [], "imageData": null}', "LabelMe's flags"),
        ("_annotations.txt", "a.jpg 1,2,30,40,0 5,6,30,40,1\nb.jpg 1,2,30,40,0\n", "Keras YOLO"),
        ("boxes.csv", "a.jpg,1,2,30,40,cat\nb.jpg,1,2,30,40,dog\n", "no header"),
        (
            "labels/a.txt",
            "Car 0.00 0 -1.58 587.01 173.33 614.12 200.12 1.65 1.67 3.64 -0.65 1.71 46.70 -1.59\n",
            "KITTI",
        ),
    ],
)
@pytest.mark.parametrize("detecting", [True, False])
def test_a_format_that_is_not_read_is_named(name, content, kind, detecting):
    with pytest.raises(UserError, match=f"{name} is .*{kind}"):
        read(made({name: content}, ["images/a.jpg", "images/b.jpg"]), detecting=detecting)


def test_a_fault_of_class_folders_is_not_put_down_to_a_file_beside_them():
    photo_folder(SET, [("train", 1), ("val", 1), ("valid", 1)])
    with pytest.raises(UserError, match="both val/ and valid/"):
        read(made({"notes.xlsx": "x", "sizes.csv": "a,b\n1,2\n"}, []), detecting=False)


def test_a_broken_line_of_json_is_named():
    with pytest.raises(UserError, match="line 1 is not valid JSON"):
        read(made({"metadata.jsonl": '{"file_name": "a.jpg", "label": "cat",}'}), detecting=False)


def test_a_table_of_boxes_may_end_its_lines_in_carriage_returns():
    made({"a.csv": "\ufeffxmin,ymin,xmax,ymax,file,label\r1,2,30,40,a.jpg,cat\r"}, ["a.jpg"])
    assert boxes_of(read(SET)) == {"train": {"a.jpg": [("cat", 1, 2, 29, 38)]}}


def test_a_foreign_file_beside_a_known_one_is_no_obstacle():
    files = {"labels/a.txt": "0 .5 .5 .2 .2", "train.json": '[{"annotations": [{"coordinates": {}}]}]'}
    assert read(made(files, ["images/a.jpg"])).format == "yolo"


@pytest.mark.parametrize(
    "files",
    [
        {"a.txt": "0 .5 .5 .2 .2\n1 .5 .5 .2 .2\n0 0.5 0.50 0.2 0.2\n"},
        {"a.csv": "file,label,xmin,ymin,xmax,ymax\n" + "".join(f"a.jpg,{n},40,20,60,30\n" for n in "010")},
    ],
)
def test_an_object_that_is_written_twice_is_one(files):
    made(files, ["a.jpg"])
    assert boxes_of(read(SET))["train"]["a.jpg"] == [("0", 40, 20, 20, 10), ("1", 40, 20, 20, 10)]
    option = f"data={read(SET).format}"
    assert len(boxes_of(read(SET, option, "data.drop_repeats=false"))["train"]["a.jpg"]) == 3


@pytest.mark.parametrize("column", ["IsGroupOf", "iscrowd"])
def test_a_table_marks_crowds(column):
    made({"a.csv": f"file,label,xmin,ymin,xmax,ymax,{column}\na.jpg,cat,1,2,30,40,0\na.jpg,cat,5,6,30,40,1"})
    assert read(SET).splits["train"].annotations.crowd.tolist() == [False, True]


def test_a_yamls_path_is_followed_as_far_as_it_exists():
    files = {
        "data.yaml": "path: C:\\old\\data\ntrain: train/images\nnames: [a]",
        "data/train/labels/a.txt": "0 .5 .5 .2 .2",
    }
    assert boxes_of(read(made(files, ["data/train/images/a.jpg"]))) == {"train": {"a.jpg": [("a", 40, 20, 20, 10)]}}


def test_a_yaml_of_nested_aliases_is_refused():
    levels = "".join(f"l{n}: &l{n} [{', '.join([f'*l{n - 1}'] * 9)}]\n" for n in range(1, 12))
    with pytest.raises(UserError, match="aliases"):
        read(made({"data.yaml": f"l0: &l0 [a]\n{levels}train: .\nnames: [a]\nnc: *l11\n"}))


def test_a_damaged_parquet_file_counts_only_where_it_is_all():
    write_files({photo_folder(SET) / "meta.parquet": "cut", "alone/train.parquet": "cut"})
    assert [entry.file for entry in formats_at(SET)] == ["image_folder"]
    assert "train.parquet is not a whole" in refused("data.root=alone")


def test_keys_of_shards_may_have_dots():
    image = picture("a.jpg").read_bytes()
    write_tar("a.tar", [m for n in "012" for m in [(f"a_jpg.rf.{n}.jpg", image), (f"a_jpg.rf.{n}.cls", n.encode())]])
    assert labels_of(read("a.tar", detecting=False)) == ["0", "1", "2"]


def test_validation_labels_may_be_in_a_list():
    images = [
        "train/n1/images/a.jpg",
        "train/n2/images/b.jpg",
        "val/images/c.jpg",
        "val/images/d.jpg",
        "test/images/e.jpg",
    ]
    source = read(
        made({"val/val_annotations.txt": "c.jpg\tn2\t0\t3\t20\t22\nd.jpg\tn1\t0\t3\t20\t22\n"}, images), detecting=False
    )
    assert list(source.splits) == ["train", "val"] and labels_of(source, "val") == ["n2", "n1"]


def test_a_validation_split_with_no_class_of_training_is_refused():
    header = "file,label,xmin,ymin,xmax,ymax\n"
    made({"train.csv": f"{header}a.jpg,plastic,1,2,30,40", "val.csv": f"{header}b.jpg,MP,1,2,30,40"})
    with pytest.raises(UserError, match="No class of the val split"):
        assemble(read(SET), Splitting(0.1, None)).raise_errors()


def roboflow_copies():
    for number in range(60):
        picture(SET / f"{'ab'[number // 30]}/p{number // 3}_jpg.rf.{number:032x}.jpg", seed=number)


def photographs_in(split):
    return {Path(split.name(index)).name.partition(".rf.")[0] for index in range(len(split))}


def test_roboflows_copies_stay_on_one_side():
    roboflow_copies()
    source, held = read(SET, detecting=False), []
    for options in [{"folds": 5, "fold": fold} for fold in range(5)] + [{}]:
        splits = assemble(source, Splitting(0.2, None, group_copies=True, **options)).splits
        held.append(photographs_in(splits["val"]))
        assert len(held[-1]) == 4 and not held[-1] & photographs_in(splits["train"])
    assert len(set().union(*held[:5])) == 20


def test_a_stored_run_keeps_the_split_that_parts_roboflows_copies():
    roboflow_copies()
    command = (*PHOTOS, "data.root=set", "trainer.max_steps=2")
    new = train(base=command, name="new").meta["data"]
    old = train("data.group_copies=false", "trainer.stop_after_steps=1", base=command).meta["data"]
    as_format_1("outputs/run", revision=1)
    cli("resume", "outputs/run")
    assert train("init_from=outputs/run", base=command, name="next").meta["data"] == old != new


def test_a_run_that_knew_its_classes_by_number_goes_on_once_they_have_names():
    made({f"{name}.txt": "0 .5 .5 .2 .2\n1 .3 .3 .2 .2" for name in "abc"})
    command = (
        *(line for line in TINY_DETECTOR if not line.startswith(("data=", "data.train_", "data.val_"))),
        "data=yolo",
    )
    command += ("data.root=set", "data.batch_size=1", "data.image_size=32", "data.tile=none", "trainer.max_steps=2")
    unbroken = train(base=command, name="unbroken")
    train("trainer.stop_after_steps=1", base=command)
    Path("set/classes.txt").write_text("cat\ndog\n")
    assert_same_weights(train(base=command).weights, unbroken.weights)
    assert "already" in train(base=command).text and cli("eval", "outputs/run", "--json").json["metrics"]


def test_outputs_that_are_written_into_the_data_do_not_change_it():
    label_sets.table(SET, generated(50))
    photo_folder("folders", [("", 3)])
    for root in ("set", "folders"):
        run = train(f"data.root={root}", "trainer.max_steps=1", base=PHOTOS, name=root)
        cli("eval", run.path, "--out", f"{root}/report")
        cli("predict", run.path, root, "--out", f"{root}/guesses.csv")
        assert (
            train(f"data.root={root}", "trainer.max_steps=1", base=PHOTOS, name=f"{root}2").meta["data"]
            == run.meta["data"]
        )


def copies():
    return [folder for folder in Path("cache/vision-runner/unpacked").iterdir() if folder.is_dir()]


def test_an_archive_has_one_whole_copy():
    archive = shutil.make_archive("set", "zip", photo_folder("folder"))
    store = read(archive, detecting=False).splits["train"].store
    written = store.file(1).stat().st_ino, store.file(1).stat().st_mtime_ns
    os.utime(archive, (1, 1))
    os.chmod(archive, 0o600)
    read(archive, detecting=False)
    assert len(copies()) == 1 and written == (store.file(1).stat().st_ino, store.file(1).stat().st_mtime_ns)
    store.file(0).unlink()
    assert len(read(archive, detecting=False).splits["train"]) == 12 and len(copies()) == 1
    with zipfile.ZipFile(archive, "a") as opened:
        opened.write(picture("new.jpg"), "train/red/new.jpg")
    assert len(read(archive, detecting=False).splits["train"]) == 13 and len(copies()) == 1


def test_a_cache_that_cannot_be_written_is_named():
    archive = shutil.make_archive("set", "zip", photo_folder("folder"))
    Path("cache").write_text("a file is in the way")
    with pytest.raises(RunError, match="XDG_CACHE_HOME"):
        read(archive, detecting=False)


def test_a_zip_whose_names_are_in_an_unstated_encoding_is_refused():
    with zipfile.ZipFile("set.zip", "w") as archive:
        archive.write(picture("a.jpg"), "XXXX/a.jpg")
    Path("set.zip").write_bytes(Path("set.zip").read_bytes().replace(b"XXXX/", "小狗/".encode("gbk")))
    with pytest.raises(UserError, match="by hand"):
        read("set.zip", detecting=False)

import base64
import json
import random
import shutil
from pathlib import Path

import pytest
import torch

from runner.errors import UserError
from support import TINY, TINY_DETECTOR, cli, refused, train
from support.data import photo_folder, picture, write_coco, write_files
from support.formats import as_format_1
from support.labels import WRITERS, boxes_of, expected_of, random_set, read, refusal, said, write_voc, write_yolo

SET = Path("set")
DETECTOR = tuple(line for line in TINY_DETECTOR if not line.startswith(("data=", "data.train_", "data.val_")))
SAVINGS = [
    lambda text: text.encode(),
    lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    lambda text: text.rstrip("\n").encode(),
    lambda text: ("\n" + text.replace("\n", " \n\n")).encode(),
]


def made(files, *images):
    write_files({f"set/{name}": text for name, text in files.items()})
    for seed, name in enumerate(images or ["images/a.jpg"]):
        picture(SET / name, size=(100, 50), seed=seed)
    return SET


def only(source):
    return next(iter(boxes_of(source)["train"].values()))


@pytest.mark.parametrize("write", WRITERS)
@pytest.mark.parametrize("seed", range(5))
def test_any_set_however_it_was_saved(write, seed):
    draw = random.Random(seed)
    write(SET, images := random_set(draw))
    for file in SET.rglob("*"):
        if file.suffix in (".txt", ".yaml", ".xml", ".json", ".jsonl", ".csv"):
            file.write_bytes(SAVINGS[seed](file.read_text(encoding="utf-8")))
    write_files({"set/.DS_Store": "x", "set/__MACOSX/._a.txt": "\0", "set/README.txt": "Exported on a Tuesday"})
    root = shutil.make_archive("packed", "zip", ".", "set") if seed % 2 else SET
    assert boxes_of(read(root)) == boxes_of(read(root)) == expected_of(images)


def test_a_label_that_changes_is_read_anew():
    root = made({"labels/a.txt": "0 0.5 0.5 0.2 0.2"})
    assert only(read(root)) == [("0", 40, 20, 20, 10)]
    Path("set/labels/a.txt").write_text("0 0.5 0.5 0.4 0.2")
    assert only(read(root)) == [("0", 30, 20, 40, 10)]


def test_the_root_alone_chooses_the_task_and_a_run_resumes():
    write_yolo(SET, random_set(random.Random(0)))
    base = (*DETECTOR, "data.root=set", "data.image_size=32", "trainer.max_steps=2")
    train("trainer.stop_after_steps=1", base=base)
    run = train(base=base)
    assert "data=yolo" in run.text and run.meta["resumes"] and not run.meta["changes"]
    assert cli("check", *DETECTOR, "data.root=set", "--json").json["format"] == "yolo"
    metrics = cli("eval", run.path, "data=yolo", "data.root=set", "--json").json["metrics"]
    assert "val/bbox_AP" in metrics and metrics.items() <= run.summary["best"]["metrics"].items()
    photos = cli("check", f"data.root={photo_folder('photos')}", "data.image_size=16", "data.batch_size=4", "--json")
    assert photos.json["format"] == "image_folder"


def test_a_run_on_the_digits_that_ignored_its_root_continues():
    root = f"data.root={photo_folder('photos')}"
    train("data=digits", root, "trainer.freeze_bn=none", "trainer.stop_after_steps=2")
    as_format_1("outputs/run", revision=1)
    assert cli(*TINY, root, "name=run") and train(root).meta["data"]["classes"] == 10


def test_doubt_names_the_candidates_and_the_other_task_its_command():
    images = random_set(random.Random(0))
    write_yolo(SET, images)
    assert "experiment=detect data.root=" in refusal(SET)
    assert "experiment=probe data.root=" in refusal(photo_folder("photos"), detecting=True)
    write_voc(SET / "voc", images)
    with pytest.raises(UserError, match=r"(?s)data=yolo.*data=voc"):
        read(SET)
    assert boxes_of(read(SET, "data=yolo")) == expected_of(images)
    write_coco(SET / "annotations.json", images=SET / "coco")
    assert read(SET).format == "coco"


def test_a_table_of_boxes_is_no_table_of_classes():
    made({"a.csv": "filename,width,height,class,xmin,ymin,xmax,ymax\na.jpg,100,50,cat,1,2,30,40\n"})
    assert "data=box_table" in said(read(SET, "data=csv", detecting=False))
    with open("set/a.csv", "a") as table:
        table.write("a.jpg,100,50,cat,5,6,30,40\n")
    assert "data=box_table" in refusal(SET, "data=csv")


YAML = "train: images\nnames: [cat, no]\n"


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"labels/a.txt": "0 .5 .5 .1 .1\n2 .5 .5 .1 .1"}, r"a.txt, line 2: it has the class 2.*0 to 1"),
        ({"labels/a.txt": "0 50 25 10 10"}, "line 1: it has 50, but YOLO's values are fractions"),
        ({"labels/a.txt": "0 .5 .5 .1"}, "line 1: it has 3 value"),
        ({"labels/a.txt": "0 .5 .5 .1 nan"}, "line 1: a coordinate is 'nan'"),
        ({"labels/a.txt": "bird .5 .5 .1 .1"}, "line 1: it starts with 'bird'"),
        ({"labels/b.txt": "0 .5 .5 .1 .1"}, "No image of .* has a label file"),
        ({"data.yaml": YAML + "nc: 3"}, "3 classes, but names 2"),
        ({"data.yaml": "train: gone\nnames: [a]"}, "train is 'gone'"),
        ({"data.yaml": "train: images\nnames: {1: a}"}, "numbered from 0"),
        ({"data.yaml": "train: images\nnames: [a"}, "not valid YAML"),
        ({"data.yaml": YAML + "kpt_shape: [2, 3]\nflip_idx: [0, 0]"}, "flip_idx must pair"),
    ],
)
def test_yolo_that_contradicts_itself(files, message):
    with pytest.raises(UserError, match=message):
        read(made({"data.yaml": YAML} | files))


def test_the_label_of_an_unlisted_image_is_not_said_to_lack_it():
    labels = dict.fromkeys(["a.txt", "unlisted.txt", "alone.txt"], "0 .5 .5 .1 .1")
    lists = {"train.txt": "a.jpg", "train2.txt": "unlisted.jpg"}
    message = said(read(made(labels | lists, "a.jpg", "unlisted.jpg")))
    assert "(train.txt): unlisted.jpg" in message and "alone.txt" in message and "unlisted.txt" not in message


def test_yolo_repairs_are_said_and_a_download_is_never_run():
    files = {"data.yaml": f"{YAML}val: images\ntest: gone\ndownload: open('ran', 'w')", "labels/c.txt": "0 .5 .5 .1 .1"}
    source = read(made(files | {"labels/a.txt": "1 0,5 0,5 0,2 0,2 0.9"}, "images/a.jpg", "images/b.jpg"))
    assert boxes_of(source) == {"train": {"a.jpg": [("no", 40, 20, 20, 10)], "b.jpg": []}}
    for words in ("same as train", "named but not there", "have no image", "data.unlabelled", "sixth value"):
        assert words in said(source)
    assert not list(Path().rglob("ran"))


@pytest.mark.parametrize("val", ["./images/", "../set/images", "/home/someone/set/images"])
def test_one_folder_for_training_and_validation_may_be_spelled_in_two_ways(val):
    source = read(made({"data.yaml": f"{YAML}val: {val}", "labels/a.txt": LINE}, "images/a.jpg"))
    assert list(source.splits) == ["train"] and "same as train" in said(source)


def test_roboflows_paths_stay_inside_the_set():
    picture("train/images/other.jpg")
    files = {"data.yaml": "train: ../train/images\nnames: [a]", "train/labels/a.txt": "0 .5 .5 .2 .2"}
    assert list(boxes_of(read(made(files, "train/images/a.jpg")))["train"]) == ["a.jpg"]


def test_label_studios_export_and_polygons_and_rotated_boxes():
    files = {"classes.txt": "cat\ndog\n", "notes.json": '{"categories": [{"id": 0, "name": "cat"}], "info": {}}'}
    source = read(made(files | {"labels/a.txt": "1 .1 .2 .5 .2 .3 .8"}), "model=maskrcnn_resnet18")
    assert only(source) == [("dog", 10, 10, 40, 30)] and "rotated" not in said(source)
    assert source.splits["train"].annotations.segmentation(0) == [[10, 10, 50, 10, 30, 40]]
    source = read(made({"labels/a.txt": "0 .3 .2 .5 .4 .3 .6 .1 .4"}))
    assert only(source) == [("cat", 10, 10, 40, 20)] and "upright hulls" in said(source)


@pytest.mark.parametrize(("twins", "outcomes"), [("flip_idx: [1, 0]", {(10, 40), (60, 90)}), ("", {(10, 40)})])
def test_a_pose_is_flipped_only_by_its_flip_idx(twins, outcomes):
    from runner.data.datasets import View
    from runner.data.preprocessing import Sizes

    files = {"data.yaml": f"{YAML}kpt_shape: [2, 3]\n{twins}", "labels/a.txt": "0 .5 .5 1 1 .1 .2 2 .4 .2 1"}
    source = read(made(files), "model=keypointrcnn_resnet18", "data.flip=true")
    assert ("never flipped" in said(source)) == (not twins)
    assert "never flipped" not in said(read(SET, "model=keypointrcnn_resnet18", "data.flip=false"))
    split = source.splits["train"]
    dataset = split.dataset(
        View(split.preprocessing(Sizes(50, max_size=100)), training=True, augment="basic", flip=True)
    )
    torch.manual_seed(0)
    assert {tuple(dataset[0][1]["keypoints"][0, :, 0].round().tolist()) for _ in range(20)} == outcomes


def voc(*objects, start=""):
    return {"Annotations/a.xml": f"{start}<annotation><filename>old.jpg</filename>{''.join(objects)}</annotation>"}


def thing(corners=(1, 2, 31, 42), more="", name="cat"):
    box = "".join(
        f"<{tag}>{value}</{tag}>" for tag, value in zip(("xmin", "ymin", "xmax", "ymax"), corners, strict=True)
    )
    return f"<object><name>{name}</name>{more}<bndbox>{box}</bndbox></object>"


def test_voc_difficult_objects_parts_and_rotation():
    part = "<part><name>head</name><bndbox><xmin>7</xmin></bndbox></part>"
    turned = "<attributes><attribute><name>rotation</name><value>90</value></attribute></attributes>"
    objects = thing(more=part), thing((31, 42, 1, 2), "<difficult>1</difficult>"), thing((40, 20, 60, 30), turned)
    source = read(made(voc(*objects)))
    assert only(source) == [("cat", 1, 2, 30, 40), ("cat", 1, 2, 30, 40), ("cat", 45, 15, 10, 20)]
    assert source.splits["train"].annotations.crowd.tolist() == [False, True, False]
    assert "swapped" in said(source) and "upright hulls" in said(source)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (voc(thing(name="&a;"), start='<!DOCTYPE annotation [<!ENTITY a "cat">]>'), "entities, which are never"),
        (voc(thing(name="R&D")), "a.xml is not valid XML.*line 1"),
        (voc(thing(), thing((1, 2, "", 4))), "a.xml, object 2: <xmax> is missing"),
        (voc(thing(), thing(name="Cat")), "object 2: the label 'Cat' differs only in case"),
        ({"a.json": '{"shapes": [{"label": "a", "points": [], "shape_type": "cuboid"}]}'}, "shape_type 'cuboid'"),
        (voc(thing(name=" ")), "object 1 has no <name>"),
        ({"a.json": '{"shapes": [{"label": "a", "points": [1, 2]}]}'}, "a.json, shape 1 has no list of points"),
        ({"a.csv": "file,label,x1,y1,x2,y2\na.jpg,cat,1,2,three,4"}, "line 2: a coordinate is 'three'"),
        ({"a.csv": 'file,label,x1,y1,x2,y2\na.jpg,cat,"1,024",2,"1,500",4'}, "line 2: 1,024 could be 1024 or 1.024"),
        ({"a.csv": "file,label,x,y,w,h\na.jpg,cat,.5,.5,.4,.4"}, "x and y could be a box's centre"),
        ({"a.csv": "file,label,x1,y1,x2,y2\na.jpg,,1,2,3,4"}, "line 2: a box has no label"),
        ({"metadata.jsonl": '{"file_name": "a.jpg", "objects": {"bbox": [[1, 2, 3, 4]], "category": []}}'}, "differ"),
    ],
)
def test_other_formats_are_refused_with_the_place(files, message):
    with pytest.raises(UserError, match=message):
        read(made(files))


def test_labelme_shapes_groups_and_an_embedded_image():
    shapes = [
        {"label": "ball", "shape_type": "circle", "points": [[20, 20], [23, 24]]},
        {"label": "cat", "group_id": 1, "points": [[1, 1], [5, 1], [3, 4]]},
        {"label": "cat", "group_id": 1, "shape_type": "rectangle", "points": [[10, 10], [12, 14]]},
        {"label": "__ignore__", "points": [[1, 1], [5, 1], [3, 4]]},
        {"label": "nose", "shape_type": "point", "points": [[3, 3]]},
    ]
    content = base64.b64encode(picture("elsewhere.jpg").read_bytes()).decode()
    write_files({"set/a.json": json.dumps({"shapes": shapes, "imagePath": "gone.jpg", "imageData": content})})
    source = read(SET) and read(SET)
    assert only(source) == [("ball", 15, 15, 10, 10), ("cat", 1, 1, 11, 13)] and "no area" in said(source)
    shutil.rmtree("cache/vision-runner/indexes/embedded")
    assert read(SET).splits["train"].pixels(0).shape == (3, 30, 40)


@pytest.mark.parametrize(
    "table",
    [
        "image;label;x;y;w;h\na.jpg;cat;10,0;10;20;20",
        "label_name,bbox_x,bbox_y,bbox_width,bbox_height,image_name,image_width,image_height\ncat,10,10,20,20,a.jpg,100,50",
        'image_id,bbox,class\na,"[10, 10, 20, 20]",cat',
        "image,class,x_center,y_center,box_width,box_height,width,height\na.jpg,cat,20,20,20,20,100,50",
        "image,class,x1,y1,x2,y2,x3,y3,x4,y4\na.jpg,cat,20,10,30,20,20,30,10,20",
        "path\tclass\tx_center\ty_center\twidth\theight\nC:\\old\\a.jpg\tcat\t0.2\t0.4\t0.2\t0.4",
    ],
)
def test_tables_spell_a_box_in_many_ways(table):
    assert only(read(made({"a.csv": table}))) == [("cat", 10, 10, 20, 20)]


@pytest.mark.parametrize("classes", [("test_negative", "test_positive"), ("car", "train")])
def test_class_folders_win_over_what_lies_beside_them(classes):
    made(voc(thing()) | {"meta.csv": "filename,category\na.jpg,x\n"}, f"{classes[0]}/a.jpg", f"{classes[1]}/b.jpg")
    assert read(SET, detecting=False).splits["train"].classes == list(classes)


def test_with_no_recipe_two_tasks_are_both_offered():
    made(voc(thing()), "cat/a.jpg", "dog/b.jpg")
    message = refused("data.root=set")
    assert "experiment=probe" in message and "experiment=detect" in message and "Pascal VOC" in message


def test_a_copy_of_a_set_never_reads_the_original():
    made({"data.yaml": f"train: {SET.absolute()}/images\nnames: [a, b]", "labels/a.txt": "0 .5 .5 .2 .2"})
    Path(shutil.copytree(SET, "copy"), "labels/a.txt").write_text("1 .5 .5 .2 .2")
    assert only(source := read("copy"))[0][0] == "b" and "lead out of the set" in said(source)


BOX, LINE, XML = "cat,1,2,30,40", "0 .5 .5 .2 .2", voc(thing())["Annotations/a.xml"]


@pytest.mark.parametrize(
    "files",
    [
        {"annotations/a.xml": XML, "annotations/b.xml": XML},
        {"a.csv": f"file,label,x1,y1,x2,y2\ntrain/a.jpg,{BOX}\ntest/b.jpg,{BOX}"},
        {"a.csv": f"file,label,x1,y1,x2,y2,set\na.jpg,{BOX},train\nb.jpg,{BOX},test"},
        {f"{split}.csv": f"file,label,x1,y1,x2,y2\na.jpg,{BOX}\nb.jpg,{BOX}" for split in ("train", "test")},
        {"train/a.xml": XML, "train/b.xml": XML, "test/b.xml": XML},
    ],
)
def test_a_test_image_is_never_trained_on(files):
    found = boxes_of(read(made(files, "train/a.jpg", "test/b.jpg")))
    assert {split: list(images) for split, images in found.items()} == {"train": ["a.jpg"], "test": ["b.jpg"]}


def test_lists_give_the_splits_without_a_yaml_and_keep_their_folders():
    files = {"x/a.txt": LINE, "y/a.txt": LINE, "train.txt": "data/y/a.jpg", "val.txt": "data/x/a.jpg"}
    source = read(made(files, "x/a.jpg", "y/a.jpg"))
    assert [source.splits[name].name(0) for name in ("train", "val")] == ["y/a.jpg", "x/a.jpg"]
    shutil.rmtree(SET)
    files = {f"Annotations/{f}/a.xml": XML for f in "xy"} | {
        "ImageSets/Main/train.txt": "y/a",
        "ImageSets/Main/val.txt": "x/a",
    }
    source = read(made(files, "JPEGImages/x/a.jpg", "JPEGImages/y/a.jpg"))
    assert [source.splits[name].name(0) for name in ("train", "val")] == ["JPEGImages/y/a.jpg", "JPEGImages/x/a.jpg"]


def test_classes_that_are_numbers_never_collapse_into_one():
    table = "image,xmin,ymin,xmax,ymax,{}\na.jpg,1,2,30,40,0\na.jpg,5,6,30,40,1"
    assert read(made({"a.csv": table.format("cls")})).splits["train"].classes == ["0", "1"]
    with pytest.raises(UserError, match="kind could be the label"):
        read(made({"a.csv": table.format("kind")}))
    assert "name no class" in said(read(made({"a.csv": table.format("score")})))


@pytest.mark.parametrize(("angle", "unit"), [("90", "degrees"), ("-1.5707963", "radians")])
def test_a_table_turns_a_box_about_its_centre(angle, unit):
    source = read(made({"a.csv": f"image,class,cx,cy,w,h,angle\na.jpg,cat,50,25,40,10,{angle}"}))
    assert only(source) == [("cat", 45, 5, 10, 40)] and f"angles in {unit}" in said(source)
    source = read(made({"a.csv": f"image,class,xmin,ymin,w,h,angle\na.jpg,cat,50,25,40,10,{angle}"}))
    assert only(source) == [("cat", 50, 25, 40, 10)] and "cannot be used" in said(source)


@pytest.mark.parametrize(
    "files",
    [
        {"train.csv": f"file,label,x1,y1,x2,y2\na.jpg,{BOX}", "val.csv": f"file,label,x1,y1,x2,y2\nb.jpg,{BOX}"},
        {"a.csv": f"file,label,x1,y1,x2,y2,is_valid\na.jpg,{BOX},False\nb.jpg,{BOX},True"},
    ],
)
def test_a_table_takes_its_validation_images_from_the_training_folder(files):
    found = boxes_of(read(made(files, "train_images/a.jpg", "train_images/b.jpg")))
    assert {split: list(images) for split, images in found.items()} == {"train": ["a.jpg"], "val": ["b.jpg"]}


@pytest.mark.parametrize("names", ["ID, passport, receipt", "decoy, target, tree"])
def test_every_column_of_roboflows_table_is_a_class(names):
    made(
        {"_classes.csv": f"filename, {names}\na.jpg, 1, 0, 0\nb.jpg, 0, 1, 0\nc.jpg, 0, 0, 1"},
        "a.jpg",
        "b.jpg",
        "c.jpg",
    )
    split = read(SET, detecting=False).splits["train"]
    assert [split.classes[label] for label in split.labels()] == names.split(", ")


@pytest.mark.parametrize("also", [{}, {"one/a.xml": XML}])
def test_a_label_whose_image_is_lost_takes_no_namesake(also):
    source = read(made({"two/a.xml": XML, "two/b.xml": XML} | also, "one/a.jpg", "two/b.jpg"))
    split = source.splits["train"]
    assert list(map(split.name, range(len(split)))) == ["one/a.jpg"] * len(also) + ["two/b.jpg"]
    assert "have no image, and are left out: two/a.xml" in said(source)


def test_an_image_that_arrives_outside_the_root_is_noticed():
    shapes = [{"label": "cat", "shape_type": "rectangle", "points": [[1, 2], [11, 14]]}]
    made({f"ann/{n}.json": json.dumps({"shapes": shapes, "imagePath": f"../img/{n}.jpg"}) for n in "ab"}, "img/a.jpg")
    assert len(read("set/ann").splits["train"]) == 1
    picture("set/img/b.jpg")
    assert len(read("set/ann").splits["train"]) == 2


def test_a_yaml_that_is_at_home_may_lead_to_another_set():
    write_files({"other/valid/labels/c.txt": LINE, "set/valid/labels/b.txt": LINE})
    picture("other/valid/images/c.jpg")
    files = {"data.yaml": "train: train/images\nval: ../other/valid/images\nnames: [a]", "train/labels/a.txt": LINE}
    source = read(made(files, "train/images/a.jpg", "valid/images/b.jpg"))
    assert list(boxes_of(source)["val"]) == ["c.jpg"] and "are followed" in said(source)


def test_a_missing_split_never_shrinks_to_the_folder_of_all():
    files = {"data.yaml": "train: images/train\nval: images/val\ntest: ../test/images\nnames: [a]"}
    source = read(made(files | {"labels/train/a.txt": LINE}, "images/train/a.jpg", "images/val/b.jpg"))
    assert list(source.splits) == ["train", "val"] and "named but not there" in said(source)


def test_a_yaml_with_no_paths_still_gives_names_and_poses():
    files = {"data.yaml": "names: [cat]\nkpt_shape: [2, 2]", "labels/a.txt": f"{LINE} .1 .1 .9 .9"}
    assert only(read(made(files))) == [("cat", 40, 20, 20, 10)]

"""A column that names patients or videos is found, and its groups stay on one side of a split."""

import json
from pathlib import Path

import pyarrow as pa
import pytest
import yaml
from pyarrow import parquet

from runner.data.assembly import Splitting, assemble
from runner.errors import UserError
from support import SavedRun, cli, refused, train
from support.data import PHOTOS, photo_folder, picture, write_files
from support.formats import as_format_1
from support.labels import read, refusal, write_tar

SET = Path("set")
PATIENTS = [f"p{number // 2}" for number in range(12)]
BOX = [1, 2, 10, 12]


def images(count=12):
    return [picture(SET / f"{number:02}.jpg", seed=number) for number in range(count)]


def table(**columns):
    files = images(len(next(iter(columns.values()))))
    columns = {"file": [file.name for file in files], "label": ["cat", "dog"] * (len(files) // 2)} | columns
    rows = [list(columns), *zip(*columns.values(), strict=True)]
    write_files({SET / "labels.csv": "\n".join(",".join(map(str, row)) for row in rows)})


def groups(*overrides, detecting=False, split="train"):
    found = read(SET, *overrides, detecting=detecting).splits[split].groups
    return None if found is None else found.tolist()


@pytest.mark.parametrize(
    "header",
    ["patient_id", "PatientID", "Patient No.", "subject", "ID_patient", "StudyInstanceUID", "source_video", "scene"],
)
def test_the_column_is_found_however_it_is_spelled(header):
    table(**{header: PATIENTS})
    assert groups() == groups(f"data.group_column='{header}'") == PATIENTS
    assert groups("data.group_column=none") is groups("data.group_column=null") is None


@pytest.mark.parametrize(
    "column",
    [
        {"patient_age": PATIENTS},
        {"animal": PATIENTS},
        {"scene": ["indoor", "outdoor"] * 6},
        {"group": [0, 1] * 6},
        {"patient_id": range(12)},
        {"video": ["one.mp4"] * 12},
    ],
)
def test_other_columns_make_no_groups(column):
    table(**column)
    assert groups() is None


def test_a_class_column_is_no_group():
    images(4)
    write_files({SET / "labels.csv": "file,video,still\n00.jpg,1,0\n01.jpg,1,0\n02.jpg,0,1\n03.jpg,0,1"})
    assert groups() is None


def test_the_widest_groups_win():
    table(lesion_id=[number // 2 for number in range(12)], patient_id=list("aaaabbbbcccc"))
    assert groups() == list("aaaabbbbcccc")


def test_images_with_no_value_stand_alone_unless_the_column_is_named():
    table(patient=["a", "a", "b", "b", "", "", "unknown", "unknown"])
    found = groups()
    assert found[:4] == ["a", "a", "b", "b"] and len(set(found)) == 6 and not read(SET, detecting=False).implied
    assert "04.jpg" in refusal(SET, "data.group_column=patient")


def doubts(detecting=False):
    return [problem.message for problem in read(SET, detecting=detecting).problems if problem.level == "warning"]


@pytest.mark.parametrize(
    ("first", "second", "is_doubted"),
    [
        ("P-7", "p-7", True),
        ("007", "7", True),
        ("7", "P007", True),
        ("P7", "C7", False),
        ("a b", "a\u00a0b", True),
        ("107", "17", False),
        ("1 23", "12 3", False),
    ],
)
def test_two_spellings_of_one_patient_are_doubted(first, second, is_doubted):
    table(patient_id=[first, second, *PATIENTS[2:]])
    assert [repr(second) in message for message in doubts()] == [True] * is_doubted


@pytest.mark.parametrize("header", ["Patient ID (anonymised)", "patient_nbr", "Patienten-ID", "Accession Number"])
def test_a_less_usual_header_is_asked_about(header):
    table(**{header: PATIENTS, "patient_notes": PATIENTS})
    assert [f"data.group_column='{header}'" in message for message in doubts()] == [True]
    assert groups(f"data.group_column='{header}'") == PATIENTS


def test_merged_cells_are_doubted():
    table(patient_id=["p1", "", "", "p2", "", ""])
    assert ["4 of the 6" in message for message in doubts()] == [True]


def test_a_table_beside_class_folders_is_asked_about_and_gives_the_groups():
    files = sorted(photo_folder(SET).glob("train/*/*")) + sorted(SET.absolute().glob("val/*/*"))
    rows = [f"{file.relative_to(SET.absolute()).as_posix()};p{number // 2}" for number, file in enumerate(files)]
    write_files({SET / "metadata.csv": "\n".join(["file;patient_id", *reversed(rows)])})
    assert ["data.group_column='patient_id'" in message for message in doubts()] == [True]
    assert groups("data.group_column=patient_id") == PATIENTS and groups("data.group_column=none") is None


def test_new_images_of_trained_patients_leave_the_score():
    table(patient_id=PATIENTS)
    run = train("data.root=set", "trainer.max_steps=1", "data.folds=3", base=PHOTOS)
    rows = [f"{picture(f'later/{n}.jpg', seed=100 + n).name},{['cat', 'dog'][n % 2]},p{n // 2}" for n in range(20)]
    write_files({"later/labels.csv": "\n".join(["file,label,PatientID", *rows])})
    assert cli("eval", run.path, "data.root=later", "--json").json["images"] == 20 - run.meta["data"]["images"]["train"]


def test_a_slip_in_one_row_of_an_image_is_doubted_but_a_column_about_objects_is_not():
    as_box_table(list(zip(images(), PATIENTS, strict=True)))
    assert not doubts(detecting=True)
    write_files({SET / "boxes.csv": (SET / "boxes.csv").read_text().replace(",p0,", ",p9,", 1)})
    (message,) = doubts(detecting=True)
    assert "00.jpg" in message and "video" in message


def test_a_validation_table_that_lacks_the_column_is_doubted():
    table(patient=PATIENTS)
    Path("set/labels.csv").rename("set/train.csv")
    write_files({SET / "val.csv": f"file,label\n{picture(SET / 'new.jpg').name},cat"})
    assert groups() == PATIENTS and groups(split="val")[0] not in PATIENTS
    assert ["1 of the 1 val" in message for message in doubts()] == [True]


def as_box_table(files):
    rows = [f"{file.name},{kind},1,2,30,{20 + n},{patient},{n}" for file, patient in files for n, kind in ENTITIES]
    write_files({SET / "boxes.csv": "\n".join(["file,species,xmin,ymin,xmax,ymax,video,subject_id", *rows])})


def as_box_lines(files):
    objects = {"bbox": [BOX], "category": ["cat"]}
    lines = (json.dumps({"file_name": file.name, "video": patient, "objects": objects}) for file, patient in files)
    write_files({SET / "metadata.jsonl": "\n".join(lines)})


def as_coco(files):
    records = [{"id": n, "file_name": file.name, "video": patient} for n, (file, patient) in enumerate(files)]
    objects = [{"image_id": record["id"], "category_id": 1, "bbox": BOX} for record in records]
    document = {"images": records[::-1], "annotations": objects, "categories": [{"id": 1, "name": "cat"}]}
    write_files({SET / "labels.json": json.dumps(document)})


def as_parquet(files, **labels):
    columns = {"image": [file.read_bytes() for file, _ in files], "video": [patient for _, patient in files]}
    parquet.write_table(pa.table(columns | (labels or {"label": [0, 1] * 6})), SET / "all.parquet")


def as_box_parquet(files):
    as_parquet(files, objects=[{"bbox": [BOX], "category": ["cat"]}] * 12)


def as_tar(files):
    members = []
    for number, (file, patient) in enumerate(files):
        members += [(file.name, file.read_bytes()), (f"{file.stem}.cls", b"%d" % (number % 2))]
        members.append((f"{file.stem}.json", json.dumps({"video": patient}).encode()))
    write_tar(SET / "all.tar", members)


ENTITIES = [(1, "cat"), (2, "dog")]  # Their subject_id differs within an image, so it groups no images.


@pytest.mark.parametrize("write", [as_box_table, as_box_lines, as_coco, as_box_parquet, as_parquet, as_tar])
def test_every_format_with_columns_gives_groups(write):
    write(list(zip(images(), PATIENTS, strict=True)))
    detecting = write not in (as_parquet, as_tar)
    assert groups(detecting=detecting) == groups("data.group_column=video", detecting=detecting) == PATIENTS
    assert read(SET, detecting=detecting).implied["data.group_column"][0] == "video"
    assert "data.group_column=nurse" in refusal(SET, "data.group_column=nurse", detecting=detecting)


def test_a_run_validates_on_unseen_patients_and_saves_the_column():
    table(patient_id=[f"p{number // 4}" for number in range(40)])
    run = train("data.root=set", "trainer.max_steps=1", base=PHOTOS)
    assert yaml.safe_load((run.path / "config.yaml").read_text())["data"]["group_column"] == "patient_id"
    cli("eval", run.path, "--out", "scores")
    scored = [int(line[:2]) for line in Path("scores/predictions.csv").read_text("utf-8-sig").splitlines()[1:]]
    assert scored and len(scored) == 4 * len({number // 4 for number in scored})
    assert "already" in train("data.root=set", "trainer.max_steps=1", base=PHOTOS).text
    other = photo_folder("other", [("train", 1), ("val", 1)], {"cat": (9, 9, 9), "dog": (99, 9, 9)})
    assert "val/top1" in cli("eval", run.path, f"data.root={other}", "--json").json["metrics"]


def test_init_from_takes_the_column_of_its_run_and_scores_no_patient_that_the_weights_know():
    table(site=[f"s{number // 4}" for number in range(40)])
    base = (*PHOTOS, "data.root=set", "trainer.max_steps=1")
    first = train("data.group_column=site", "data.near_copies=false", base=base, name="first")
    assert train(f"init_from={first.path}", base=base).meta["data"] == first.meta["data"]
    assert "nothing was trained" in train(f"init_from={first.path}", base=base).text
    mixed = train("data.group_column=none", base=base, name="mixed")
    assert "none is left to score" in refused(*base, f"init_from={mixed.path}", "data.group_column=site")


@pytest.mark.parametrize(
    ("patients", "folds", "words"),
    [(PATIENTS, 7, "6 group"), (["a", "b"] * 6, None, "No class has images in two groups")],
)
def test_too_few_groups_are_refused(patients, folds, words):
    table(patient_id=patients)
    with pytest.raises(UserError, match=f"{words}.*data.group_column=none"):
        assemble(read(SET, detecting=False), Splitting(0.2, None, folds=folds, near_copies=True))


def test_a_named_column_is_refused_where_there_is_no_table():
    assert "data.group_column=patient" in refusal(photo_folder(SET), "data.group_column=patient")


def test_a_stored_run_keeps_the_split_that_parts_its_patients():
    table(patient_id=[f"p{number // 10}" for number in range(40)])
    as_then = ("data.group_column=null", "data.split_by=path", "data.labels=single", "trainer.max_steps=2")
    before = train("data.root=set", *as_then, "trainer.stop_after_steps=1", base=PHOTOS).meta["data"]
    as_format_1("outputs/run")
    cli("resume", "outputs/run")
    assert SavedRun(Path("outputs/run")).meta["data"] == before and before["images"]["val"] < 10

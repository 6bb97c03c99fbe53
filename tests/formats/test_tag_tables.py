import json
import random
from pathlib import Path

import pytest

from runner import components
from runner.errors import UserError
from support import cli
from support.data import PHOTOS, picture
from support.formats import as_format_1
from support.labels import labels_of

pytestmark = pytest.mark.quick

TAGS = [["helmet", "person", "vest"], ["person"], ["helmet", "vest"], ["vest"], ["helmet"]]


def read(*lines, labels=None, column=None):
    for index in range(len(lines)):
        Path(f"{index}.jpg").touch()
    Path("labels.csv").write_text("\n".join(lines))
    found = labels_of(components.label_table("labels.csv", None, None, column, None, False, None, labels))
    return [own if isinstance(own, str) else sorted(own) for own in found]


def listed(cells, header="label", **options):
    return read(f"file,{header}", *(f'{index}.jpg,"{cell}"' for index, cell in enumerate(cells)), **options)


@pytest.mark.parametrize(
    "write", ["|".join, " | ".join, ";".join, ", ".join, str, lambda tags: json.dumps(tags).replace('"', '""')]
)
def test_lists_of_tags(write):
    assert listed(map(write, TAGS)) == TAGS


def test_spaces_could_be_either_unless_the_table_or_the_user_says():
    cells = list(map(" ".join, TAGS))
    with pytest.raises(
        UserError, match=r"'helmet person vest' could be one class.*data.labels=single.*data.labels=multi"
    ):
        listed(cells)
    assert listed(cells, labels="single") == cells
    assert listed(cells, labels="multi") == listed(cells, "tags") == TAGS


@pytest.mark.parametrize(
    "names",
    [
        ["golden retriever", "labrador retriever", "pug"],
        ["hot dog", "dog", "cat", "not hot dog", "fish", "tree", "car"],
        ["tench, Tinca tinca", "goldfish, Carassius auratus"],
        ["class 1", "class 2", "class 3"],
        ["Apple, red", "Apple, green", "Pepper, red", "Pepper, green"],
        ["good", "very good", "bad", "very bad"],
        ["['cat']", "['dog']"],
    ],
)
def test_names_with_spaces_and_commas_stay_one_class(names):
    assert listed(names) == listed(names, labels="single") == names


def test_a_doubtful_column_is_read_as_before_with_both_readings_named():
    assert listed(["golden retriever", "tabby cat", "pug"], "tags") == ["golden retriever", "tabby cat", "pug"]
    listed(["good", "very good", "bad", "very bad"])
    (problem,) = components.label_table("labels.csv", None, None, None, None, False, None, None).problems
    assert "data.labels=multi" in problem.message and "read as one class" in problem.message


def test_a_table_is_read_alike_once_its_kind_is_recorded():
    lines = ("file,label", '0.jpg,"cat,dog"', "1.jpg,cat", "2.jpg,dog", "2.jpg,cat")
    assert read(*lines) == read(*lines, labels="multi") == [["cat", "dog"], ["cat"], ["cat", "dog"]]


def test_no_class_column_is_lost_for_its_name_or_its_gaps():
    header = "file,covid,orchid,scaffold,patientId,kfold"
    assert read(header, "0.jpg,1,0,0,0,1", "1.jpg,0,1,0,1,0", "2.jpg,0,0,1,1,0") == ["covid", "orchid", "scaffold"]
    with pytest.raises(UserError, match="line 3: c is maybe"):
        read("file,a,b,c", "0.jpg,1,0,0", "1.jpg,0,1,maybe", "2.jpg,0,0,1", "3.jpg,1,0,0")
    with pytest.raises(UserError, match="line 3: c is na"):
        read("file,a,b,c", "0.jpg,1,0,0", "1.jpg,0,1,NA", "2.jpg,0,0,1")


def test_an_image_may_have_no_tag_or_a_row_for_each():
    assert listed(["a|b", "", "nan", "b|b"]) == [["a", "b"], [], [], ["b"]]
    lines = ("file,label", "0.jpg,golden retriever", "1.jpg,ball", "0.jpg,ball")
    assert read(*lines, labels="multi") == [["ball", "golden retriever"], ["ball"]]
    with pytest.raises(UserError, match=r"data\.labels=multi"):
        read(*lines)
    with pytest.raises(UserError, match=r"line 3.*no label"):
        listed(["a|b", "#REF!"])
    with pytest.raises(UserError, match="differs only in case"):
        listed(["cat|dog", "Cat"])


@pytest.mark.parametrize("seed", range(30))
def test_one_hot_tables_as_people_save_them(seed):
    draw = random.Random(seed)
    classes = draw.sample(["cat", "big dog", "Élan", "7"], draw.randint(2, 4))
    tags = [sorted(draw.sample(classes, draw.randint(0, 2))) for _ in range(6)] + [sorted(classes)]
    yes, no = draw.choice([("1", "0"), ("1.0", "0.0"), ("TRUE", "FALSE"), ("x", ""), (" 1", " 0")])
    separator, order = draw.choice(",;\t"), draw.sample(range(7), 7)
    rows = [["", "patient_id", "filename", *classes, "age"]]
    rows += [
        [str(i), str(i % 2), f"{i}.jpg", *(yes if c in tags[i] else no for c in classes), str(30 + i)] for i in order
    ]
    assert read(*map(separator.join, rows)) == tags


def test_one_hot_with_one_mark_a_row_is_single_label_and_doubt_is_refused():
    assert read("file,cat,dog", "0.jpg,1,0", "1.jpg,0,1") == ["cat", "dog"]
    assert read("file,cat,dog,blurred", "0.jpg,1,0,1", "1.jpg,0,1,0", column="cat,dog") == ["cat", "dog"]
    for mark, said in [("-1", "is -1"), ("", "is empty")]:
        with pytest.raises(UserError, match=f"line 3: dog {said}"):
            read("file,cat,dog", "0.jpg,1,0", f"1.jpg,1,{mark}")


def test_a_run_of_the_first_version_keeps_its_class_for_each_combination():
    for index in range(8):
        picture(f"set/{index}.jpg", seed=index)
    Path("set/labels.csv").write_text(
        "file,label\n" + "".join(f"{i}.jpg,{'a|b' if i % 2 else 'a'}\n" for i in range(8))
    )
    base = (*PHOTOS, "data=csv", "data.root=set", "name=run")
    as_then = ("data.labels=single", "data.split_by=path", "data.flip=true", "data.min_crop_area=0.35")
    cli(*base, *as_then, "trainer.freeze_bn=none", "trainer.stop_after_steps=1")
    as_format_1("outputs/run")
    assert "val/top1" in cli(*base).text


def test_a_published_table(real_data):
    name = "csv-multilabel-datumaro"
    expected = json.loads((real_data / "label-formats/expected.json").read_text())[name]
    base = (*PHOTOS, "data=csv", f"data.root={real_data / 'label-formats' / name}")
    report = cli("check", *base, "data.drop_leaks=false", "--json").json  # Its six images are copies of one file.
    assert report["classes"] == expected["classes"]
    assert report["splits"]["train"] == {"images": 6, "annotations": expected["splits"]["train"]["labels"]}

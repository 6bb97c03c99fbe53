import csv
import io
import random
import unicodedata
from pathlib import Path

import pytest

from runner.errors import UserError
from runner.formats.tables.label_rows import LabelRows
from runner.formats.tables.label_table import label_table
from runner.text import finite_number
from support import train
from support.data import PHOTOS, picture

pytestmark = pytest.mark.quick

ROWS = [(f"images/été {i}.jpg", ["chat, gris", "3", "café"][i % 3], "train" if i < 6 else "val") for i in range(9)]


@pytest.fixture(autouse=True)
def _images():
    for index, (name, _, _) in enumerate(ROWS):
        picture(Path("set", name), seed=index)


def read(content, name="labels.csv", **options):
    Path("set", name).write_bytes(content if isinstance(content, bytes) else content.encode())
    options = {
        "images": None,
        "file_column": None,
        "label_column": None,
        "split_column": None,
        "skip_unreadable": False,
    } | options
    splits = label_table("set", **options).splits
    return sorted(
        (split.name(i), split.classes[label], name)
        for name, split in splits.items()
        for i, label in enumerate(split.targets)
    )


def resaved(draw):
    spell = draw.choice(
        [
            str,
            lambda n: n.replace("/", "\\"),
            lambda n: f"C:\\Users\\me\\{n}",
            lambda n: n[7:],
            str.upper,
            lambda n: f"{n}\0",
            lambda n: n[:-4],
            lambda n: f"./{n}",
        ]
    )
    header = draw.choice(
        [["file", "label", "split"], [" File Name ", "CLASS", "Subset"], ["image_path", "Category ", "set"]]
    )
    rows = [
        [spell(file), label.replace("3", draw.choice(["3", "3.0", "3\0"])), draw.choice([split, split.title()])]
        for file, label, split in ROWS
    ]
    draw.shuffle(rows)
    columns = draw.sample(range(4), 4)
    table = [[[*row, "note"][column] for column in columns] + [""] * draw.randint(0, 2) for row in [header, *rows]]
    table.insert(draw.randrange(len(table)), draw.choice([[], ["", "", ""]]))
    text = io.StringIO()
    writer = csv.writer(
        text,
        delimiter=draw.choice(",;\t|"),
        lineterminator=draw.choice(["\n", "\r\n", "\r"]),
        quoting=draw.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    )
    writer.writerows(draw.choice([[], [["Labels, as of spring"], []], [["sep=;"]]]) + table)
    return text.getvalue().encode(draw.choice(["utf-8", "utf-8-sig", "utf-16", "cp1252"]))


def test_every_way_of_saving_reads_the_same():
    for seed in range(200):
        assert read(resaved(random.Random(seed))) == ROWS, seed


def test_damage_is_refused_or_read_but_never_crashes():
    for seed in range(300):
        draw = random.Random(seed)
        content = bytearray(resaved(draw))
        content[draw.randrange(len(content))] = draw.choice(b'",;\n\0\xff')
        try:
            assert {row[0] for row in read(bytes(content))} <= {row[0] for row in ROWS}
        except UserError as error:
            assert "set" in str(error)


def test_two_columns_need_no_header():
    assert read("a,été 0.jpg\nb,été 1.jpg\n") == [(ROWS[0][0], "a", "train"), (ROWS[1][0], "b", "train")]


def test_named_columns_and_a_table_for_each_split():
    Path("set/val.csv").write_text("shot,x,breed\nété 1,0,b\n")
    assert read("shot,x,breed\nété 0,0,a\n", "train.csv", file_column="shot", label_column="breed") == [
        (ROWS[0][0], "a", "train"),
        (ROWS[1][0], "b", "val"),
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("file,label\nété 0.jpg,a\nnone.jpg,a", "line 3: there is no image 'none.jpg'"),
        ("file,label\nété 0.jpg,", "line 2: été 0.jpg has no label"),
        ("file,label\nété 0.jpg,#N/A", "has no label"),
        ("file,label\nété 0.jpg,a\nimages/été 0.jpg,b", "one label and one split"),
        ("file,label\nété 0.jpg,cat\nété 1.jpg,Cat", "differs only in case"),
        ("file,label\nété 0.jpg,chat, gris", "more cells than the header"),
        ('file,label\nété 0.jpg,"a\nété 1.jpg,b', "quote"),
        ("file,label,split\nété 0.jpg,a,trian", "'trian'"),
        ("file,label,class\nété 0.jpg,a,b", "data.label_column"),
        ("one,two,three\n1,2,3", "data.file_column"),
        ("file,split\nété 0.jpg,train\nété 1.jpg,train", "data.label_column"),
        ("file,label\n", "no rows"),
        ("", "is empty"),
    ],
)
def test_refusals_name_the_cause(text, message):
    with pytest.raises(UserError) as refusal:
        read(text)
    assert message in str(refusal.value)


def test_a_namesake_in_another_folder_is_never_taken():
    picture("set/cats/1.jpg")
    picture("set/dogs/1.jpg")
    picture("set/dogs/2.jpg")
    with pytest.raises(UserError, match="no image"):
        read("file,label\ncats/2.jpg,cat")
    with pytest.raises(UserError, match="could be any of"):
        read("file,label\n1.jpg,cat")


def test_a_table_trains():
    read(resaved(random.Random(0)))
    assert train("data=csv", "data.root=set/labels.csv", base=PHOTOS).checkpoint()["classes"] == [
        "café",
        "chat, gris",
        "3",
    ]


def test_a_missing_folder_is_not_made_up_by_its_sibling():
    picture("set/batch_1/x.jpg")
    with pytest.raises(UserError, match="no image"):
        read("file,label\nbatch_2/x.jpg,cat")


def test_tables_named_for_splits_among_other_words_and_an_unlabelled_test_table():
    Path("set/val_labels.csv").write_text("file,label\nété 1,b\n")
    Path("set/test.csv").write_text("id\nété 2\n")
    Path("set/submission.csv").write_text("id,label\nété 2,a\n")
    assert read("file,label\nété 0,a\n", "train.csv") == [(ROWS[0][0], "a", "train"), (ROWS[1][0], "b", "val")]
    unused, unlabelled = label_table("set", None, None, None, None, False).problems
    assert "submission.csv" in unused.message and "test.csv" in unlabelled.message


def test_columns_that_may_or_may_not_be_the_split():
    def splits(column, *values):
        return [
            row[2] for row in read(f"file,label,{column}\n" + "".join(f"été {i},a,{v}\n" for i, v in enumerate(values)))
        ]

    assert splits("is_valid", False, True, False) == ["train", "val", "train"]
    assert splits("dataset", "web", "phone") == ["train", "train"]
    with pytest.raises(UserError, match="true for most rows"):
        splits("is_valid", 1, 1, 0)
    with pytest.raises(UserError, match="'phone'"):
        splits("dataset", "train", "phone")


def test_a_reader_of_another_kind_of_label_gets_each_splits_images_and_cells():
    def weights(text):
        Path("set/weights.csv").write_text(text, encoding="utf-8")
        splits = LabelRows.at("set", {"label": "kg"}).splits(images=None, skip_unreadable=False)
        return {
            split: {
                name: finite_number(row.cell, row.place, "the weight")
                for name, row in zip(part.store.names, part.rows, strict=True)
            }
            for split, part in splits.items()
        }

    found = weights("Weights\nfile;kg;set\nété 1;2,5;train\nété 2;1E+01;valid\nété 0;-0.25;train\n")
    assert found == {"train": {ROWS[0][0]: -0.25, ROWS[1][0]: 2.5}, "val": {ROWS[2][0]: 10}}
    for rows in ("été 0,1\nété 1,heavy", "été 0,1\nété 0,2", "été 0,1\nlost,2"):
        with pytest.raises(UserError, match=r"weights\.csv, line 3"):
            weights(f"file,kg\n{rows}")


def test_names_written_by_macos_find_their_files():
    text = "file,label,split\n" + "".join(f'{file},"{label}",{split}\n' for file, label, split in ROWS)
    assert read(unicodedata.normalize("NFD", text)) == ROWS

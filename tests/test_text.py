import random
from pathlib import Path

import pytest

from runner.text import read_text

pytestmark = pytest.mark.quick

WESTERN = ["cat", "café", "Bär", "Ñ", "œuf", "€5", "“x”", "°C", "±"]
OTHER = ["猫", "кошка", "बिल्ली", "🐱", "łódź"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
def test_text_comes_back_as_it_was_saved_however_odd_it_looks(encoding):
    draw, file = random.Random(0), Path("file")
    for _ in range(150):
        word = draw.choice(WESTERN + OTHER * (encoding != "cp1252"))
        mask = "".join(chr(draw.randrange(48, 112)) for _ in range(300))
        line = draw.choice([f"{draw.getrandbits(64):x}.png,{word}\0\0\r\n", f"# {word}\n", f'{{"{word}":"{mask}"}}'])
        text = line * draw.choice([1, 2, 50])
        file.write_bytes(text.encode(encoding))
        assert read_text(file, 2**20) == text


@pytest.mark.parametrize("content", [b"", b"\xef\xbb\xbf", b"\xff\xfe"])
def test_an_empty_file_is_empty_text_and_nothing_is_logged(content, caplog):
    Path("file").write_bytes(content)
    assert read_text(Path("file"), 100) == "" and not caplog.records

"""Which files are the user's own code, and which edits change it."""

import ast
import importlib
import sys
from pathlib import Path

import pytest

from runner.storage import syntax
from runner.storage.own_code import forget_edited_modules, own_code
from support.data import write_files
from support.projects import own_modules  # noqa: F401

pytestmark = [pytest.mark.quick, pytest.mark.usefixtures("own_modules")]
PROJECT = {
    "lab/__init__.py": "from .layers import *\n",
    "lab/layers/__init__.py": "__all__ = ['conv']\n",
    "lab/layers/conv.py": "from ..maths import gain\n",
    "lab/layers/unused.py": "",
    "lab/maths.py": "import json, numpy, torch, runner, installed, targeted\ngain = 1\n",
    "lab/net.py": (
        "import importlib\n"
        "open('ran', 'w')\n"
        "def make():\n"
        "    import late\n"
        "    from plain.inner import deep\n"
        "    importlib.import_module('by_name')\n"
        "if __name__ == '__main__':\n"
        "    import plots\n"
    ),
    **dict.fromkeys(["late.py", "plain/inner/deep.py", "by_name.py", "plots.py", "unrelated.py"], "import lab\n"),
    "env/site-packages/installed.py": "",
    "vendor/targeted/__init__.py": "",
    "vendor/targeted-1.dist-info/RECORD": "targeted/__init__.py,,\n",
}


def in_project(root):
    write_files({f"{root}/{name}": text for name, text in PROJECT.items()})
    sys.path[:0] = [str(Path(root, folder).absolute()) for folder in (".", "env/site-packages", "vendor")]
    return own_code(["lab.net.make", "torch.optim.SGD"]).digests


def test_every_import_is_followed_and_nothing_is_run():
    assert set(in_project("here")) == {
        *("lab", "lab.layers", "lab.layers.conv", "lab.maths", "lab.net"),
        *("late", "plain", "plain.inner", "plain.inner.deep", "by_name"),
    }
    assert not Path("ran").exists() and "lab" not in sys.modules


def test_neither_the_place_nor_other_imports_matter():
    before = in_project("here")
    for name in ("unrelated", "lab.layers.unused", "lab.net"):
        importlib.import_module(name)
    assert own_code(["lab.net.make"]).digests == before == in_project("elsewhere")


PLAIN = "def f(x, y=2):\n    return [x + 1, 'a']\nclass C:\n    pass\n"


@pytest.mark.parametrize(
    ("source", "is_same"),
    [
        ('"""Doc."""\n# note\ndef f(\n  x, y = 2,\n):\n  "Doc."\n  return [(x+1), u"a"]  # why\nclass C: "Doc."', True),
        (PLAIN.replace("\n", "\r\n") + "if __name__ == '__main__':\n    f(1)\n", True),
        (PLAIN.replace("+ 1", "+ 1.0"), False),
        (PLAIN.replace("+", "-"), False),
        (PLAIN.replace("'a'", "'a '"), False),
        (PLAIN.replace("x, y=2", "x, *, y=2"), False),
        (PLAIN.replace("class C:\n    pass", "    class C:\n        pass"), False),
    ],
)
def test_only_an_edit_of_the_meaning_is_a_change(source, is_same):
    assert (syntax.digest_of(syntax.parse(source)) == syntax.digest_of(syntax.parse(PLAIN))) == is_same


def test_a_field_that_a_later_python_adds_is_no_change(monkeypatch):
    tree = syntax.parse(PLAIN)
    before = syntax.digest_of(tree)
    monkeypatch.setattr(ast.FunctionDef, "_fields", ("later", *ast.FunctionDef._fields))
    tree.body[0].later = []
    assert syntax.digest_of(tree) == before


def test_the_digest_is_that_of_the_code_which_the_process_runs():
    write_files({"outer.py": "from inner import VALUE\n", "inner.py": "VALUE = 1\n"})
    sys.path.insert(0, str(Path.cwd()))
    before = own_code(["outer.VALUE"])
    importlib.import_module("outer")
    write_files({"inner.py": "VALUE = 22\n"})
    assert own_code(["outer.VALUE"]) == before
    forget_edited_modules()
    assert importlib.import_module("outer").VALUE == 22 and own_code(["outer.VALUE"]) != before


SCRIPT = """
import helper
WIDTH = 4
def widen(x): return helper.scale(x) * WIDTH
class Net:
    depth = 2
    def forward(self, seed): return widen(seed)
seed = 0
"""


@pytest.mark.parametrize(
    ("old", "new", "changed"),
    [
        ("seed = 0", "seed = 1", set()),
        ("WIDTH = 4", "WIDTH = 5", {"__main__.WIDTH"}),
        ("* WIDTH", "+ WIDTH", {"__main__.widen"}),
        ("depth = 2", "depth = 3", {"__main__.Net"}),
    ],
)
def test_of_a_script_only_what_the_target_uses_counts(old, new, changed, monkeypatch):
    def digests(name, source):
        write_files({name: source, "helper.py": ""})
        main = type(sys)("__main__")
        exec(compile(source, str(Path(name).absolute()), "exec"), vars(main))
        monkeypatch.setitem(sys.modules, "__main__", main)
        return own_code(["__main__.Net"]).digests

    sys.path.insert(0, str(Path.cwd()))
    before, after = digests("one.py", SCRIPT), digests("two.py", SCRIPT.replace(old, new))
    assert "helper" in before and {name for name in before if before[name] != after[name]} == changed

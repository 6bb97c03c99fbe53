"""A kind of label is one package, so that adding one changes no other code."""

import ast

import pytest

from support import ROOT

pytestmark = pytest.mark.quick

SOURCE = ROOT / "runner"
KINDS = {"class", "tags", "objects"}
PACKAGES = {file.parent.name for file in SOURCE.glob("tasks/*/split.py")}


def branches_on_kind(source, names):
    """Returns the lines that compare something with one of the names, or `label_kind` with anything but None."""
    lines = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Compare):
            parts = list(ast.walk(node))
            has_name = any(isinstance(part, ast.Constant) and part.value in names for part in parts)
            has_kind = any(isinstance(part, ast.Attribute) and part.attr == "label_kind" for part in parts)
            if has_name or (has_kind and not isinstance(node.ops[0], ast.Is | ast.IsNot)):
                lines.add(node.lineno)
    return sorted(lines)


def test_no_module_outside_tasks_branches_on_the_kind():
    assert branches_on_kind("a = b.label_kind == c\nd = 'objects' in e\nf = g.label_kind is None", KINDS) == [1, 2]
    assert {"classification", "multilabel", "detection"} <= PACKAGES
    found = []
    for file in SOURCE.rglob("*.py"):
        name = file.relative_to(SOURCE).as_posix()
        if not name.startswith(("tasks/", "storage/upgrade/")):  # Files of an older format name their kind.
            # Label files have fields that happen to be named like the kinds.
            names = PACKAGES if name.startswith("formats/") else KINDS | PACKAGES
            found += [f"{name}:{line}" for line in branches_on_kind(file.read_text(), names)]
    assert found == []

"""The reference of the Python interface lists exactly the public names, with their arguments and defaults."""

import inspect

import pytest

import runner
from support.docs import spans_in, tables


def listed(title):
    return sorted(
        name for header, rows in tables() if header[0] == f"`{title}`" for row in rows for name in spans_in(row[0])
    )


def spelled(name, member):
    """Returns a function as `name(arguments)`, without annotations or `self`, and anything else as its name."""
    if not inspect.isfunction(member):
        return name
    parameters = inspect.signature(member).parameters.values()
    bare = [one.replace(annotation=one.empty) for one in parameters if one.name != "self"]
    return name + str(inspect.Signature(bare)).replace("'", '"')


def test_the_package():
    assert listed("runner.") == sorted(spelled(name, getattr(runner, name)) for name in runner.__all__)


@pytest.mark.parametrize("kind", [runner.Run, runner.Verdict])
def test_the_results(kind):
    members = inspect.getmembers_static(kind("unopened"))
    assert listed(kind.__name__) == sorted(spelled(name, member) for name, member in members if name[0] != "_")

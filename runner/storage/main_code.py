"""Digests the code behind a target that a script or a notebook defines itself.

The rest of such a program starts runs and looks at them, so only what the target refers to counts.
"""

import ast
import inspect
import sys
import textwrap
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from runner.storage import syntax


def definitions_in_main(name: str) -> tuple[dict[str, str], list[str]]:
    """Returns the digests of the definitions and constants that `name` reaches, and the names that they import."""
    known = vars(sys.modules["__main__"])
    digests: dict[str, str] = {}
    imports: list[str] = []
    waiting, seen = [name], set()
    while waiting:
        if (name := waiting.pop()) in seen or name not in known:
            continue
        seen.add(name)
        value = known[name]
        if inspect.ismodule(value):
            imports.append(value.__name__)
        elif _is_constant(value):
            digests[f"__main__.{name}"] = syntax.digest_of(syntax.parse(f"constant = {value!r}"))
        elif getattr(value, "__module__", None) == "__main__":
            statements = list(_statements_of(value))
            tree = ast.Module(statements, [])
            digests[f"__main__.{name}"] = syntax.digest_of(tree)
            imports += syntax.imports_in(tree, "")
            waiting += [one for statement in statements for one in _globals_of(statement)]
        elif home := getattr(value, "__module__", None):
            imports.append(home)
    return digests, imports


def _is_constant(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_constant, value))
    return type(value) in (bool, int, float, str)


def _statements_of(value: Any) -> Iterator[ast.stmt]:
    """A notebook keeps the source of functions but not of classes, so a class is put together from its members."""
    if inspect.isclass(value):
        yield ast.Expr(ast.Tuple([ast.Name(base.__name__, ast.Load()) for base in value.__bases__], ast.Load()))
        for name, member in vars(value).items():
            if not _is_constant(member):
                yield from _statements_of(member.fget if isinstance(member, property) else member)
            elif not name.startswith("__"):
                yield from syntax.parse(f"constant = {(name, member)!r}").body
    elif inspect.isfunction(function := inspect.unwrap(value)):
        with suppress(OSError, SyntaxError):  # The plain interpreter keeps no source.
            yield from syntax.parse(textwrap.dedent(inspect.getsource(function))).body


def _globals_of(statement: ast.stmt) -> set[str]:
    nodes = list(ast.walk(statement))
    names = [node for node in nodes if isinstance(node, ast.Name)]
    local = {node.arg for node in nodes if isinstance(node, ast.arg)}
    local |= {node.id for node in names if isinstance(node.ctx, ast.Store)}
    return {node.id for node in names} - local

"""Digests what Python source means, apart from its layout, and finds what it imports. Nothing in it is run."""

import ast
import hashlib
import warnings
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import resolve_name

_NEVER_TRUE_ON_IMPORT = ("__name__ == '__main__'", "TYPE_CHECKING", "typing.TYPE_CHECKING")


def parse(source: str | bytes) -> ast.Module:
    """Returns the syntax tree, without the docstrings and the blocks that an import never runs."""
    with warnings.catch_warnings(action="ignore"):
        return _Pruner().visit(ast.parse(source))


def digest_of(tree: ast.AST) -> str:
    """Unlike a hash of `ast.dump`, this ignores the empty fields that each version of Python adds."""
    hashed = hashlib.sha256()
    waiting: list[object] = [tree]
    while waiting:
        item = waiting.pop()
        if isinstance(item, ast.AST):
            fields = {
                name: value
                for name, value in sorted(ast.iter_fields(item))
                if value is not None and value != [] and name != "kind"
            }
            word = f"{type(item).__name__}({','.join(fields)})"
            waiting += fields.values()
        elif isinstance(item, list):
            word = f"[{len(item)}]"
            waiting += item
        else:
            word = ascii(item)
        hashed.update(f"{word}\n".encode())
    return hashed.hexdigest()[:16]


def imports_in(tree: ast.AST, package: str) -> Iterator[str]:
    """Yields the full name of everything that the code imports, also within functions.

    `from a import b` gives `a.b`, whether or not b is a module.
    """
    for node in ast.walk(tree):
        for name in _imported_by(node):
            with suppress(ImportError):  # A relative import that leaves its package imports nothing.
                yield resolve_name(name, package)


def exported_by(tree: ast.Module) -> list[str]:
    """Returns the names in `__all__`, which are the submodules that `from package import *` loads."""
    return [
        node.value
        for statement in tree.body
        if isinstance(statement, ast.Assign) and ast.unparse(statement.targets[0]) == "__all__"
        for node in ast.walk(statement.value)
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    ]


def _imported_by(node: ast.AST) -> list[str]:
    match node:
        case ast.Import(names=names):
            return [alias.name for alias in names]
        case ast.ImportFrom(module=module, names=names, level=level):
            prefix = "." * level + (f"{module}." if module else "")
            return [prefix + alias.name for alias in names]
        case ast.Call(
            func=ast.Name(id="import_module" | "__import__") | ast.Attribute(attr="import_module"),
            args=[ast.Constant(value=str(name)), *_],
        ):
            return [name]
    return []


class _Pruner(ast.NodeTransformer):
    def visit_Expr(self, node: ast.Expr) -> ast.AST | None:
        return None if isinstance(node.value, ast.Constant) else self.generic_visit(node)

    def visit_Pass(self, node: ast.Pass) -> None:
        """A docstring can take the place of `pass`."""

    def visit_If(self, node: ast.If) -> ast.AST | list[ast.stmt]:
        self.generic_visit(node)
        return node.orelse if ast.unparse(node.test) in _NEVER_TRUE_ON_IMPORT else node

    def visit_JoinedStr(self, node: ast.JoinedStr) -> ast.AST:
        """Some versions of Python put empty pieces into an f-string."""
        node.values = [part for part in node.values if not isinstance(part, ast.Constant) or part.value]
        return self.generic_visit(node)

"""Finds the user's own modules behind a config's targets, by reading their imports. It imports nothing."""

import hashlib
import os
import sys
import sysconfig
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from importlib import invalidate_caches
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

from runner.storage import syntax
from runner.storage.main_code import definitions_in_main

# These count as libraries also when they are run from a checkout.
_LIBRARIES = ("runner", "torch", "torchvision")


@dataclass(frozen=True)
class OwnCode:
    digests: dict[str, str]  # by the module's name
    folders: list[str]  # where the modules lie, if they alter sys.path and so may be missed before they have run


@dataclass(frozen=True)
class _Module:
    digest: str
    imports: list[str] = field(default_factory=list)
    exports: list[str] = field(default_factory=list)
    alters_path: bool = False


_as_imported: dict[str, tuple[ModuleSpec, _Module]] = {}


def own_code(targets: Iterable[str], folders: Sequence[str] = ()) -> OwnCode:
    """Digests the modules that the targets can reach. `folders` are searched after sys.path."""
    invalidate_caches()
    waiting: list[str] = []
    digests: dict[str, str] = {}
    for target in targets:
        if target.startswith("__main__."):
            definitions, imports = definitions_in_main(target.split(".")[1])
            digests |= definitions
            waiting += imports
        else:
            waiting.append(target)
    modules: dict[str, _Module] = {}
    specs: dict[str, ModuleSpec | None] = {}
    while waiting:
        name, package = "", None
        for part in waiting.pop().split("."):  # Importing a.b runs a's __init__.py too.
            if part == "*":
                waiting += [f"{name}.{export}" for export in modules[name].exports if export != "*"]
                break
            name = f"{name}.{part}" if name else part
            if name not in specs:
                specs[name] = _find_within(package, part) if package else _find_top(name, folders)
            if (package := specs[name]) is None:
                break
            if name not in modules:
                modules[name] = _in_use(name, package)
                waiting += modules[name].imports
    digests |= {name: module.digest for name, module in modules.items()}
    alters_path = any(module.alters_path for module in modules.values())
    homes = {str(_home_of(spec)) for name, spec in specs.items() if alters_path and spec and "." not in name}
    return OwnCode(dict(sorted(digests.items())), sorted(homes))


def forget_edited_modules() -> None:
    """Makes a long-lived process, such as a notebook's, import the code anew that was edited since its last run."""
    imports = {name: {_top(one) for one in module.imports} for name, (_, module) in _as_imported.items()}
    outdated = {
        _top(name) for name, (spec, module) in _as_imported.items() if _read(name, spec).digest != module.digest
    }
    while importers := {_top(name) for name in imports if imports[name] & outdated} - outdated:
        outdated |= importers
    for modules in (sys.modules, _as_imported):
        for name in [name for name in modules if _top(name) in outdated]:
            del modules[name]


def _top(name: str) -> str:
    return name.partition(".")[0]


def _in_use(name: str, spec: ModuleSpec) -> _Module:
    """An edit does not reach a module that is imported already, so a sweep's later jobs keep its earlier digest."""
    if name not in sys.modules or name not in _as_imported or _as_imported[name][0].origin != spec.origin:
        _as_imported[name] = spec, _read(name, spec)
    return _as_imported[name][1]


def _read(name: str, spec: ModuleSpec) -> _Module:
    source = b""  # A package may have no __init__.py.
    with suppress(OSError):
        source = Path(spec.origin).read_bytes() if spec.origin else b""
    return _parsed(source, name if spec.submodule_search_locations is not None else name.rpartition(".")[0])


@lru_cache(maxsize=4096)  # Each job of a sweep reads all of the user's code again.
def _parsed(source: bytes, package: str) -> _Module:
    try:
        tree = syntax.parse(source)
    except (SyntaxError, ValueError, RecursionError):  # It is compiled, or cannot be imported as it is.
        return _Module(hashlib.sha256(source).hexdigest()[:16])
    imports = list(syntax.imports_in(tree, package))
    return _Module(syntax.digest_of(tree), imports, syntax.exported_by(tree), b"sys.path" in source)


def _find_top(name: str, folders: Sequence[str]) -> ModuleSpec | None:
    """Returns None for a library. It asks the finders, since `importlib.util.find_spec` answers from sys.modules."""
    if name in (*_LIBRARIES, "__main__") or not name.isidentifier():
        return None
    found = (finder.find_spec(name, None) for finder in sys.meta_path if hasattr(finder, "find_spec"))
    spec = next(filter(None, found), None) or PathFinder.find_spec(name, list(folders))
    if spec is None or not (spec.has_location or spec.submodule_search_locations):
        return None
    return None if _is_installed(name, _home_of(spec)) else spec


def _find_within(package: ModuleSpec, name: str) -> ModuleSpec | None:
    folders = list(package.submodule_search_locations or ())
    return PathFinder.find_spec(name, folders) if name.isidentifier() else None


def _home_of(spec: ModuleSpec) -> Path:
    """Returns the folder from which a top-level module or package is imported."""
    return Path(next(iter(spec.submodule_search_locations or ()), spec.origin or "")).parent


def _is_installed(name: str, home: Path) -> bool:
    """An editable install is not: its files lie in the user's project."""
    if home.name in ("site-packages", "dist-packages"):
        return True
    if name in sys.stdlib_module_names:
        return any(home.is_relative_to(prefix) for prefix in (sys.base_prefix, sysconfig.get_path("stdlib")))
    # `pip install --target` can put a library into any folder.
    listed = (line for file in home.glob("*.dist-info/RECORD") for line in file.read_bytes().splitlines())
    return any(line.startswith((os.fsencode(f"{name}/"), os.fsencode(f"{name}."))) for line in listed)

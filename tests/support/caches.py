"""Keeps the results of work that the libraries would repeat for every run or export of the tests."""

import functools
import os
import pickle
from dataclasses import replace
from pathlib import Path

import torch.onnx
from hydra._internal import config_loader_impl
from hydra._internal.defaults_list import Overrides

from support.forking import COLD

_CHECKOUT = Path(__file__).resolve().parents[2]


def cache_onnx_operators():
    """Has torch's exporter list its operators once in a process. That takes over half a second each time."""
    export = torch.onnx.export

    @functools.wraps(export)
    def first_export(*arguments, **options):
        from torch.onnx._internal._lazy_import import onnxscript_apis

        onnxscript_apis.get_torchlib_ops = functools.cache(onnxscript_apis.get_torchlib_ops)
        torch.onnx.export = export
        return export(*arguments, **options)

    torch.onnx.export = first_export


def cache_merged_configs():
    """Has Hydra merge each choice of config files once in a process, which takes about a sixth off a small run.

    Hydra still parses every override and applies every value. The key holds the content of the test's own config
    files, so an edit takes effect.
    """
    loader = config_loader_impl.ConfigLoaderImpl
    list_defaults, merge = config_loader_impl.create_defaults_list, loader._compose_config_from_defaults_list
    lists, merged = {}, {}

    def cached_list(repo, config_name, overrides_list, **options):
        if COLD in os.environ:
            return list_defaults(repo, config_name, overrides_list, **options)
        values = Overrides(repo, overrides_list).config_overrides
        choices = [one.input_line for one in overrides_list if not any(one is value for value in values)]
        key = repr((config_name, choices, options, list(map(_content_of, repo.get_sources()))))
        if key not in lists:
            lists[key] = list_defaults(repo, config_name, overrides_list, **options)
            merged[id(lists[key].defaults)] = None
        return replace(lists[key], config_overrides=values)

    def cached_merge(self, defaults, repo):
        if id(defaults) not in merged:
            return merge(self, defaults, repo)
        if merged[id(defaults)] is None:
            merged[id(defaults)] = pickle.dumps(merge(self, defaults, repo))
        return pickle.loads(merged[id(defaults)])

    config_loader_impl.create_defaults_list, loader._compose_config_from_defaults_list = cached_list, cached_merge


def _content_of(source):
    if source.scheme() == "structured":
        return _names_in(source.store.repo)
    folder = Path(source.path)
    if source.scheme() == "pkg" or folder.is_relative_to(_CHECKOUT):
        return source.full_path()
    files = sorted(file for file in folder.rglob("*.y*ml") if file.is_file())
    return source.scheme(), [(str(file.relative_to(folder)), hash(file.read_bytes())) for file in files]


def _names_in(tree):
    return {name: _names_in(value) if isinstance(value, dict) else None for name, value in tree.items()}

"""Keeps the results of work that the libraries would repeat for every run or export of the tests."""

import functools
import os
import pickle
from dataclasses import replace

import torch.onnx
from hydra._internal import config_loader_impl
from hydra._internal.defaults_list import Overrides

from runner.config.source import BUILTIN, HeldSource
from support.forking import COLD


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

    Hydra still parses every override and applies every value. A config that may hold a test's own files is left to it.
    """
    loader = config_loader_impl.ConfigLoaderImpl
    list_defaults, merge = config_loader_impl.create_defaults_list, loader._compose_config_from_defaults_list
    lists, merged = {}, {}

    def cached_list(repo, config_name, overrides_list, **options):
        sources = [source for source in repo.get_sources() if isinstance(source, HeldSource)]
        if COLD in os.environ or sources[0].files.own or {source.provider for source in sources[1:]} != {BUILTIN}:
            return list_defaults(repo, config_name, overrides_list, **options)
        values = Overrides(repo, overrides_list).config_overrides
        choices = [one.input_line for one in overrides_list if not any(one is value for value in values)]
        schemas = _names_in(repo.get_schema_source().store.repo)
        key = repr((config_name, choices, options, [source.path for source in sources], schemas))
        if key not in lists:
            lists[key] = list_defaults(repo, config_name, overrides_list, **options)
            merged[id(lists[key].defaults)] = None
        names = (default.config_path for default in lists[key].defaults)
        sources[0].files.builtin.update(name for name in names if any(source.is_config(name) for source in sources))
        return replace(lists[key], config_overrides=values)

    def cached_merge(self, defaults, repo):
        if id(defaults) not in merged:
            return merge(self, defaults, repo)
        if merged[id(defaults)] is None:
            merged[id(defaults)] = pickle.dumps(merge(self, defaults, repo))
        return pickle.loads(merged[id(defaults)])

    config_loader_impl.create_defaults_list, loader._compose_config_from_defaults_list = cached_list, cached_merge


def _names_in(tree):
    return {name: _names_in(value) if isinstance(value, dict) else None for name, value in tree.items()}

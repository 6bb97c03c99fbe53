"""Saves work that the libraries would repeat for every run or export of the tests."""

import copy
import functools
import os
import pickle
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace

import torch.onnx
from hydra._internal import config_loader_impl
from hydra._internal.defaults_list import Overrides
from omegaconf.base import Metadata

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


def copy_configs_quickly():
    """Hydra copies each job's config four times, and Python's general way to copy a node's metadata is most of that."""

    def copied(metadata, memo):
        twin = object.__new__(type(metadata))
        resolved = copy.deepcopy(metadata.resolver_cache, memo) if metadata.resolver_cache else defaultdict(dict)
        vars(twin).update(vars(metadata), flags=dict(metadata.flags), resolver_cache=resolved)
        return twin

    Metadata.__deepcopy__ = copied


def cache_merged_configs():
    """Has Hydra merge each choice of config files once in a process, which takes about a sixth off a small run.

    Hydra still parses every override and applies every value. Each file is read again, so an edit takes effect.
    """
    loader = config_loader_impl.ConfigLoaderImpl
    list_defaults, merge = config_loader_impl.create_defaults_list, loader._compose_config_from_defaults_list
    lists, merged = {}, {}

    def cached_list(repo, config_name, overrides_list, **options):
        if COLD in os.environ:
            return list_defaults(repo, config_name, overrides_list, **options)
        values = Overrides(repo, overrides_list).config_overrides
        choices = [one.input_line for one in overrides_list if not any(one is value for value in values)]
        known = lists.setdefault(
            repr((config_name, choices, options, _names_in(repo.get_schema_source().store.repo))), []
        )
        found = next((one for one, contents in known if _still_hold(repo, contents)), None)
        if found is None:
            found = list_defaults(repo, config_name, overrides_list, **options)
            known.insert(0, (found, {one.config_path: _content_of(repo, one.config_path) for one in found.defaults}))
            merged[id(found.defaults)] = None
        return replace(found, config_overrides=values)

    def cached_merge(self, defaults, repo):
        if id(defaults) not in merged:
            return merge(self, defaults, repo)
        if merged[id(defaults)] is None:
            merged[id(defaults)] = pickle.dumps(merge(self, defaults, repo))
        return pickle.loads(merged[id(defaults)])

    config_loader_impl.create_defaults_list, loader._compose_config_from_defaults_list = cached_list, cached_merge


def _our_sources(repo):
    return [source for source in repo.get_sources() if source.scheme() == "runner"]


def _content_of(repo, name):
    file = next((source.read(name) for source in _our_sources(repo) if source.is_config(name)), None)
    return file and (file.package, repr(file.content))


def _still_hold(repo, contents):
    """Reading notes a file as used by the command, which is undone if the files turn out to be others."""
    files = _our_sources(repo)[0].files
    before = dict(files.own), set(files.builtin)
    with suppress(Exception):  # Hydra then meets the broken file itself.
        if all(_content_of(repo, name) == content for name, content in contents.items()):
            return True
    files.own, files.builtin = before
    return False


def _names_in(tree):
    return {name: _names_in(value) if isinstance(value, dict) else None for name, value in tree.items()}

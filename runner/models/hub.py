"""Bounds the wait for a server of weights that does not answer."""

import logging
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from unittest.mock import patch

import torch

from runner.errors import using_cache

log = logging.getLogger(__name__)

SECONDS = 15


@contextmanager
def asking_the_hub() -> Iterator[None]:
    """Hugging Face's client would retry for minutes, in silence. If its server is silent, only its cache is used."""
    from huggingface_hub import constants

    offline = constants.HF_HUB_OFFLINE or not _answers(constants.ENDPOINT)
    variable = "HF_HUB_CACHE" if "HF_HUB_CACHE" in os.environ else "HF_HOME"
    with patch.object(constants, "HF_HUB_OFFLINE", offline), using_cache(constants.HF_HUB_CACHE, variable):
        yield


@cache
def _answers(endpoint: str) -> bool:
    from huggingface_hub import get_session

    try:
        get_session().head(endpoint, timeout=SECONDS)
    except Exception:  # The errors are those of whichever HTTP library it uses.
        log.warning(f"{endpoint} does not answer, so only what was downloaded before can be used.")
        return False
    return True


@contextmanager
def asking_torchvision() -> Iterator[None]:
    """Gives torchvision's downloads a time limit, which they lack."""
    before = socket.getdefaulttimeout()
    socket.setdefaulttimeout(SECONDS)
    try:
        with using_cache(torch.hub.get_dir(), "TORCH_HOME"):
            yield
    finally:
        socket.setdefaulttimeout(before)

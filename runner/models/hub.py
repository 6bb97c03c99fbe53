"""Bounds the wait for a server of weights that does not answer."""

import logging
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from unittest.mock import patch

log = logging.getLogger(__name__)

SECONDS = 15


@contextmanager
def asking_the_hub() -> Iterator[None]:
    """Hugging Face's client would retry for minutes, in silence. If its server is silent, only its cache is used."""
    from huggingface_hub import constants

    if constants.HF_HUB_OFFLINE or _answers(constants.ENDPOINT):
        yield
        return
    with patch.object(constants, "HF_HUB_OFFLINE", True):
        yield


@cache
def _answers(endpoint: str) -> bool:
    from huggingface_hub import get_session

    try:
        get_session().head(endpoint, timeout=SECONDS)
    except Exception:  # the errors are those of whichever HTTP library it uses
        log.warning(f"{endpoint} does not answer, so only what was downloaded before can be used.")
        return False
    return True


@contextmanager
def asking_torchvision() -> Iterator[None]:
    """Its downloads show their progress, but have no time limit."""
    before = socket.getdefaulttimeout()
    socket.setdefaulttimeout(SECONDS)
    try:
        yield
    finally:
        socket.setdefaulttimeout(before)

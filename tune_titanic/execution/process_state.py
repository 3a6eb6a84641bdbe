"""Undoing the changes that libraries make to the global state of the user's process."""

import faulthandler
import logging
import os
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path

from tune_titanic.execution.environment import preserve_environment

_RAY_VARIABLES = ("PYTHONBREAKPOINT", "RAY_CLIENT_MODE")
_RAY_LOGGERS = ("ray", "ray.dashboard.modules.dashboard_sdk")


@contextmanager
def preserve_process_state() -> Iterator[None]:
    """Import Ray and silence its loggers, then undo what its import and `ray.init` set, and nothing else."""
    had_faulthandler = faulthandler.is_enabled()
    with preserve_environment(_RAY_VARIABLES):
        if "ray" not in sys.modules:
            _import_ray()
        try:
            with set_log_level(_RAY_LOGGERS, logging.CRITICAL):
                yield
        finally:
            if not had_faulthandler:
                faulthandler.disable()


def _import_ray() -> None:
    logger = logging.getLogger("ray")
    level, excepthook, record_factory = logger.level, sys.excepthook, logging.getLogRecordFactory()
    ray = import_module("ray")
    logger.setLevel(level or logger.level)
    sys.excepthook = excepthook
    logging.setLogRecordFactory(record_factory)
    if (vendor_directory := os.fspath(Path(ray.__path__[0], "thirdparty_files"))) in sys.path:
        for name in ("psutil", "colorama"):  # Ray's later imports find them in `sys.modules`
            import_module(name)
        sys.path.remove(vendor_directory)


@contextmanager
def set_log_level(names: tuple[str, ...], level: int) -> Iterator[None]:
    original_levels = {logger: logger.level for logger in map(logging.getLogger, names)}
    for logger in original_levels:
        logger.setLevel(level)
    try:
        yield
    finally:
        for logger, original_level in original_levels.items():
            logger.setLevel(original_level)


@contextmanager
def preserve_random_state() -> Iterator[None]:
    """Only for short blocks: it also rewinds the draws that other threads make in the meantime."""
    state = random.getstate()
    try:
        yield
    finally:
        random.setstate(state)

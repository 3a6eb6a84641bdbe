"""Temporary changes to environment variables and attributes, which hold most of Ray's and Tune's settings."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

SINGLE_THREAD_VARIABLES = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


@contextmanager
def override_environment(variables: dict[str, str]) -> Iterator[None]:
    with preserve_environment(variables):
        os.environ.update(variables)
        yield


@contextmanager
def preserve_environment(names: Iterable[str]) -> Iterator[None]:
    original_values = {name: os.environ.get(name) for name in names}
    try:
        yield
    finally:
        for name, value in original_values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextmanager
def replace_attribute(owner: object, name: str, value: object) -> Iterator[None]:
    original_value = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original_value)

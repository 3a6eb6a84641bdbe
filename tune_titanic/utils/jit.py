"""Numba decorators for the kernels, with an on-disk cache so that each machine compiles them once."""

import hashlib
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
from llvmlite import binding
from numba import config
from numba.extending import register_jitable
from platformdirs import user_cache_path

_SOURCE_PATTERNS = (
    "utils/jit.py",
    "utils/numba_cache.py",
    "learners/mlp/kernel/*.py",
    "learners/mlp/backend.py",
    "learners/mlp/spec.py",
    "learners/trees/traversal.py",
)
"""Glob patterns, relative to the package, of every source file that the compiled code depends on."""
_LOAD_LOCK = threading.Lock()
"""Loading temporarily replaces a global setting of Numba, so a concurrent thread would miss the cache."""


def _get_jit_options() -> dict[str, Any]:
    """Return Numba's options. The kernel allocates nothing, so the private `_nrt` option turns off reference counts."""
    with suppress(ImportError, AttributeError):
        from numba.core.options import DefaultOptions

        if DefaultOptions._nrt:
            return {"error_model": "numpy", "_nrt": False}
    return {"error_model": "numpy"}


jit_helper = register_jitable(**_get_jit_options())
"""Decorates a function that only the kernel calls."""
jit_inline = register_jitable(**_get_jit_options(), forceinline=True)


@cache
def get_cache_directory() -> Path:
    """Return a directory named by a hash of the sources, versions and CPU. Numba itself tracks only one source file."""
    sources = [path for pattern in _SOURCE_PATTERNS for path in sorted(Path(__file__).parents[1].glob(pattern))]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources))
    digest.update(f"{numba.__version__} {sys.version} {config.CPU_NAME} {get_cpu_features()}".encode())
    return Path(config.CACHE_DIR or _get_user_cache_directory()) / f"kernel-{digest.hexdigest()[:16]}"


def _get_user_cache_directory() -> Path:
    """Return an unwritable path if the user has no home, since others could inject code into a shared directory."""
    with suppress(RuntimeError, KeyError, OSError):
        if (path := user_cache_path("tune-titanic")).is_absolute():
            return path
    return Path(os.devnull)


def get_cpu_features() -> str:
    """Return the CPU features that Numba compiles for, as in `+avx2,-avx512f`."""
    return str(binding.get_host_cpu_features().flatten() if config.CPU_FEATURES is None else config.CPU_FEATURES)


class EntryPoint:
    """A compiled function. Where the cache cannot be used, each process compiles it for itself."""

    def __init__(self, function: Callable[..., Any], signature: Any) -> None:
        self._function, self._signature = function, signature
        self._compiled: Callable[..., Any] | None = None

    @property
    def is_cached(self) -> bool:
        with suppress(OSError):
            return any(get_cache_directory().glob(f"*.{self._function.__name__}-*.nbc"))
        return False

    def load_function(self) -> Callable[..., Any]:
        with _LOAD_LOCK:
            if self._compiled is None:
                options = _get_jit_options() | {"nogil": True}
                try:
                    from tune_titanic.utils.numba_cache import load_or_compile

                    self._compiled = load_or_compile(self._function, self._signature, options, get_cache_directory())
                except Exception:  # an unwritable directory, or a Numba whose private interfaces differ
                    self._compiled = numba.njit([self._signature], **options)(self._function)
            return self._compiled

    def __call__(self, *arguments: Any) -> Any:
        return (self._compiled or self.load_function())(*arguments)


def define_entry_point(*argument_types: Any) -> Callable[[Callable[..., Any]], EntryPoint]:
    return lambda function: EntryPoint(function, argument_types)

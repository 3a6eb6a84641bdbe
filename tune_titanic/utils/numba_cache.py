"""All use of Numba's private cache interfaces. If this module raises, the kernel compiles without a cache."""

import fcntl
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numba
from numba.core import caching, config


class CacheLocator(caching._CacheLocator):
    """Stores compiled code in `directory`, independent of the path where the package is installed or shipped."""

    directory: Path

    def __init__(self, source: str) -> None:
        self._py_file = source

    def get_cache_path(self) -> str:
        return str(self.directory)

    def get_source_stamp(self) -> str:
        return self.directory.name

    def get_disambiguator(self) -> str:
        return "entry"

    @classmethod
    def from_function(cls, py_func: object, py_file: str) -> "CacheLocator":
        return cls(py_file)


@contextmanager
def _select_locator() -> Iterator[None]:
    """Make Numba use `CacheLocator` in the block. Numba 0.61 has no `CACHE_LOCATOR_CLASSES` setting."""
    value: object = f"{__name__}.{CacheLocator.__name__}"
    owner, name = config, "CACHE_LOCATOR_CLASSES"
    if not hasattr(owner, name):
        owner, name, value = caching.CacheImpl, "_locator_classes", [CacheLocator]
    original_value = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original_value)


def load_or_compile(function: Callable[..., Any], signature: Any, options: dict[str, Any], directory: Path) -> Any:
    """Return the dispatcher of `function` for `signature`, cached in `directory`.

    One process compiles under a file lock; the others wait and load the result. Loading writes nothing.
    """
    CacheLocator.directory = directory
    with _select_locator():
        dispatcher = numba.njit(cache=True, **options)(function)
    if dispatcher.stats.cache_path != str(directory):
        raise RuntimeError("Numba has ignored the locator, and its own cache could hold outdated code.")

    if not _load_cached_overload(dispatcher, signature):
        directory.mkdir(parents=True, exist_ok=True)
        with (directory / "compile.lock").open("wb") as lock_file:
            with suppress(OSError):  # Without flock, each process compiles, and Numba writes its files atomically.
                fcntl.flock(lock_file, fcntl.LOCK_EX)
            if not _load_cached_overload(dispatcher, signature):
                dispatcher._cache.flush()  # discard the entries that could not be loaded
                dispatcher.compile(signature)
    dispatcher.disable_compile()
    return dispatcher


def _load_cached_overload(dispatcher: Any, signature: Any) -> bool:
    """Load `signature` directly and return whether it was cached. Numba's loader first imports SciPy, for 0.4 s."""
    load_overload = dispatcher._cache._load_overload
    try:
        overload = load_overload(signature, dispatcher.targetctx)
    except Exception:  # a corrupt pickle can raise any exception
        return False
    if overload:
        dispatcher.add_overload(overload)
    return bool(overload)

"""Serialising a user's learner or metric, so that workers and later processes can run it."""

import sys
import sysconfig
import threading
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from tune_titanic.exceptions import UserError

_REGISTRY_LOCK = threading.Lock()
"""cloudpickle's registry of modules to pickle by value is global."""


class UserCode:
    """A pickle that stays bytes, also in transit, until `value` is read."""

    def __init__(self, data: bytes) -> None:
        self.data = data

    @classmethod
    def from_object(cls, value: object, description: str) -> "UserCode":
        try:
            return cls(pickle_by_value(value))
        except Exception as error:
            raise UserError(f"{description} cannot be sent to workers, since it cannot be pickled: {error}") from error

    @cached_property
    def value(self) -> Any:
        return cloudpickle.loads(self.data)

    def __reduce__(self) -> tuple[Any, ...]:
        return UserCode, (self.data,)


def pickle_by_value(value: object) -> bytes:
    """Pickle `value` with the code of all modules that are not installed, such as a file beside a script."""
    with _REGISTRY_LOCK:
        registered = cloudpickle.list_registry_pickle_by_value()
        modules = [module for name, module in list(sys.modules.items()) if name not in registered]
        modules = list({module.__name__: module for module in filter(_is_local_module, modules)}.values())
        for module in modules:
            cloudpickle.register_pickle_by_value(module)
        try:
            return cloudpickle.dumps(value)
        finally:
            for module in modules:
                cloudpickle.unregister_pickle_by_value(module)


def _is_local_module(module: object) -> bool:
    attributes = vars(module) if type(module) is ModuleType else {}
    path, name = attributes.get("__file__") or "", attributes.get("__name__", "")
    if not path.endswith(".py") or name.partition(".")[0] in ("tune_titanic", "__main__") or name not in sys.modules:
        return False
    is_installed = "site-packages" in path or "dist-packages" in path or path.startswith(sysconfig.get_path("stdlib"))
    return not is_installed and Path(path).is_absolute()


def require_trust(source: object, trust_code: bool) -> None:
    if not trust_code:
        raise UserError(
            f"{source} holds a user's code, which runs when it is opened. If you trust its author, pass "
            "`trust_code=True`."
        )

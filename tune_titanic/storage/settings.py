"""The contents of `run.json`: a run's configuration, and the settings that were resolved from it."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, ConfigDict, TypeAdapter

from tune_titanic.config import OPTIONS, get_scalar_type
from tune_titanic.metrics.user_metric import StoredMetric

EnsembleMethod = Literal["log-odds", "greedy"]

_SCALAR_ADAPTERS: dict[type, TypeAdapter[Any]] = {scalar: TypeAdapter(scalar) for scalar in (bool, int, float, str)}


def _validate_stored_config(config: dict[str, Any]) -> dict[str, Any]:
    for name, value in config.items():
        if name not in OPTIONS or not OPTIONS[name].is_stored:
            raise ValueError(f"{name!r} is not a stored option of a search")
        if isinstance(value, list) != OPTIONS[name].is_repeatable:
            raise ValueError(f"the option {name!r} cannot be {value!r}")
        for scalar in value if isinstance(value, list) else [value]:
            _SCALAR_ADAPTERS[get_scalar_type(name)].validate_python(scalar)
    return config


@dataclass(frozen=True)
class Settings:
    __pydantic_config__ = ConfigDict(extra="forbid")

    seed: int
    space: str
    task: str
    cutoff: float | None
    weights: EnsembleMethod
    metric: str | None
    threshold: float | None
    """`metric` and `threshold` are None unless the user set them."""
    cpus: int | None
    gpus: int | None
    command: str
    """`config` as a shell command, for display only."""
    versions: dict[str, str]
    user_metric: StoredMetric | None = None
    user_learners: tuple[str, ...] = ()
    config: Annotated[dict[str, Any], AfterValidator(_validate_stored_config)] = field(default_factory=dict)
    """The fields of `SearchConfig` that the search was given or inherited. Files and objects are stored by name."""

    @property
    def has_user_code(self) -> bool:
        return bool(self.user_metric or self.user_learners)

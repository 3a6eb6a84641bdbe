"""The options that select a search's Ray instance and resources."""

from dataclasses import dataclass

from tune_titanic.execution.ray_lock import RAY_LOCK


@dataclass(frozen=True)
class WorkerOptions:
    address: str | None = None
    cpus: int | None = None
    gpus: int | None = None
    ray_dashboard: bool = False
    tensorboard: bool = False

    def __post_init__(self) -> None:
        RAY_LOCK.check_not_forked()  # before the table is prepared, whose thread pools can also deadlock after a fork

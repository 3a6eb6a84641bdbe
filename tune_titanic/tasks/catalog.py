"""The tasks and their metrics, by name."""

from tune_titanic.tasks.classification import Classification
from tune_titanic.tasks.regression import Regression
from tune_titanic.tasks.task import Task

TASKS: dict[str, type[Task]] = {task.name: task for task in (Classification, Regression)}
METRICS = Classification.metrics | Regression.metrics

"""From a table to a well-tuned neural ensemble. The public names are imported lazily."""

import logging
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tune_titanic import testing as testing
    from tune_titanic.api.loading import load, load_torch
    from tune_titanic.api.run import Run
    from tune_titanic.api.searching import resume, search
    from tune_titanic.ensemble.model import Ensemble
    from tune_titanic.estimators import TuneTitanicClassifier, TuneTitanicRegressor
    from tune_titanic.exceptions import DataWarning, UserError
    from tune_titanic.learners.interface import Learner, TrainingData
    from tune_titanic.learners.mlp.fcdnn import FCDNN
    from tune_titanic.learners.sklearn import SklearnLearner
    from tune_titanic.learners.torch import TorchLearner
    from tune_titanic.metrics.user_metric import Metric

__version__ = "0.3.0"
__all__ = [
    "FCDNN",
    "DataWarning",
    "Ensemble",
    "Learner",
    "Metric",
    "Run",
    "SklearnLearner",
    "TorchLearner",
    "TrainingData",
    "TuneTitanicClassifier",
    "TuneTitanicRegressor",
    "UserError",
    "load",
    "load_torch",
    "resume",
    "search",
]
_MODULES_BY_EXPORT = {
    "FCDNN": "learners.mlp.fcdnn",
    "Ensemble": "ensemble.model",
    "Run": "api.run",
    "Learner": "learners.interface",
    "Metric": "metrics.user_metric",
    "SklearnLearner": "learners.sklearn",
    "TorchLearner": "learners.torch",
    "TrainingData": "learners.interface",
    "TuneTitanicClassifier": "estimators",
    "TuneTitanicRegressor": "estimators",
    "DataWarning": "exceptions",
    "UserError": "exceptions",
    "load": "api.loading",
    "load_torch": "api.loading",
    "resume": "api.searching",
    "search": "api.searching",
}

logging.getLogger(__name__).addHandler(logging.NullHandler())


def __dir__() -> list[str]:
    return [*__all__, "testing", *(name for name in globals() if name.startswith("__"))]


def __getattr__(name: str) -> Any:
    if name == "testing":
        return import_module(f"{__name__}.testing")
    if name not in _MODULES_BY_EXPORT:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES_BY_EXPORT[name]}"), name)

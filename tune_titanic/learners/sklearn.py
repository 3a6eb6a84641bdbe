"""A scikit-learn estimator as a learner."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import softmax
from sklearn.base import clone, is_classifier, is_regressor
from sklearn.pipeline import Pipeline

from tune_titanic.exceptions import UserError, make_unknown_name_error
from tune_titanic.learners.interface import Learner, TrainingData


class SklearnLearner(Learner):
    """Searches the parameters of a scikit-learn classifier, regressor or pipeline.

    ```python
    svm = tune_titanic.SklearnLearner(SVC(), {"C": FloatDistribution(0.1, 100, log=True)}, name="svm")
    ```

    A classifier without `predict_proba` is calibrated from its `decision_function`.

    Args:
        estimator: Is cloned for each split. An unset `random_state` follows the search's seed.
        space: By the names that `estimator.set_params` takes.
        name: Default: the estimator's class name in lower case.
    """

    def __init__(self, estimator: Any, space: Mapping[str, Any] | None = None, name: str | None = None) -> None:
        super().__init__(space, name or type(estimator).__name__.lower())
        self.estimator = clone(estimator)
        known = self.estimator.get_params()
        for parameter in self.space:
            if parameter not in known and parameter.partition("__")[0] not in self.space.keys() & known:
                raise make_unknown_name_error(f"parameter of {type(estimator).__name__} called", parameter, known)

    def fit(self, data: TrainingData, params: dict[str, Any]) -> Any:
        estimator = clone(clone(self.estimator).set_params(**params))
        if is_classifier(estimator) if data.class_count is None else is_regressor(estimator):
            task = "regression" if data.class_count is None else "classification"
            raise UserError(f"The learner {self.name!r} cannot fit a {task}. Use another estimator, or set `task`.")
        seeds = [
            name for name, value in estimator.get_params().items() if name.endswith("random_state") and value is None
        ]
        estimator.set_params(**dict.fromkeys(seeds, data.seed))
        prefix = f"{estimator.steps[-1][0]}__" if isinstance(estimator, Pipeline) else ""
        weights = {} if data.sample_weight is None else {f"{prefix}sample_weight": data.sample_weight}
        if data.class_count is None:
            return estimator.fit(data.x, data.y, **weights), None
        present, y = np.unique(data.y, return_inverse=True)
        return estimator.fit(data.x, y, **weights), np.eye(data.class_count)[present]

    def predict(self, model: Any, x: NDArray[np.float32]) -> NDArray[np.floating]:
        estimator, class_indicators = model
        if class_indicators is None:
            return estimator.predict(x)
        if hasattr(estimator, "predict_proba"):
            return estimator.predict_proba(x) @ class_indicators
        if not hasattr(estimator, "decision_function"):
            return class_indicators[estimator.predict(x)]
        scores = estimator.decision_function(x)
        return softmax(np.outer(scores, [-1, 1]) if scores.ndim == 1 else scores, axis=1) @ class_indicators

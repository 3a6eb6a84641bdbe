"""`check_learner` accepts the built-in learners and correct ones, and names the fault in others."""

import numpy as np
import pytest
import torch
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution
from ray import tune
from sklearn.linear_model import LogisticRegression, Ridge, SGDRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from torch import nn

from tune_titanic import Learner, SklearnLearner, TorchLearner, UserError
from tune_titanic.learners.distributions import compile_user_space
from tune_titanic.learners.torch_training import _ModuleBatch
from tune_titanic.testing import check_learner


def build_module(input_count, output_count, width=8, middle=nn.Identity):
    return nn.Sequential(nn.Linear(input_count, width), middle(width), nn.ReLU(), nn.Linear(width, output_count))


class BranchOnValue(nn.Module):
    """`torch.vmap` cannot batch this module."""

    def __init__(self, width):
        super().__init__()
        self.unused = nn.Linear(width, 1)

    def forward(self, x):
        return x if x.isfinite().all() else 0 * x


class IncrementalSgd(Learner):
    is_reproducible = True

    def fit_incrementally(self, data, params):
        model = SGDRegressor(random_state=data.seed, eta0=0.05)
        for _ in range(params["epochs"]):
            yield model.partial_fit(data.x, data.y)

    def predict(self, model, x):
        return model.predict(x)


def make_torch_learner(middle):
    return TorchLearner(build_module, {"middle": middle, "epochs": 15, "learning_rate": 0.03, "batch_size": 32})


@pytest.mark.parametrize(
    "learner",
    [
        "nets",
        "boosting",
        "forest",
        SklearnLearner(SVC(), {"C": FloatDistribution(0.1, 10, log=True), "class_weight": [None, "balanced"]}),
        SklearnLearner(make_pipeline(StandardScaler(), Ridge()), {"ridge__alpha": tune.loguniform(0.1, 10)}),
        *map(make_torch_learner, (nn.Identity, nn.BatchNorm1d, lambda width: nn.Dropout(0.1), BranchOnValue)),
    ],
    ids=str,
)
def test_learner_conforms(learner):
    assert check_learner(learner) is None


def build_tied_module():
    module = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
    module[2].weight = module[0].weight
    return module


@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.Sequential(nn.Linear(4, 6), nn.GLU(), nn.Linear(3, 2, bias=False)),
        lambda: nn.Sequential(nn.Linear(4, 6), nn.GLU(dim=1), nn.LayerNorm(3), nn.Linear(3, 2)),
        lambda: nn.Sequential(nn.Linear(4, 4), activation := nn.Tanh(), nn.Linear(4, 2), activation),
        build_tied_module,
    ],
    ids=["plain", "vmap", "repeated layer", "tied weights"],
)
def test_batched_gradients_match_those_of_separate_modules(build):
    torch.manual_seed(0)
    modules, x = [build() for _ in range(3)], torch.randn(3, 5, 4)
    expected = [
        nn.utils.parameters_to_vector(torch.autograd.grad(module(rows).square().sum(), list(module.parameters())))
        for module, rows in zip(modules, x, strict=True)
    ]
    actual = _ModuleBatch(modules).compute_gradient(x, lambda outputs: outputs.square().sum())
    torch.testing.assert_close(actual, torch.stack(expected))


def test_incremental_learner_conforms():
    assert check_learner(IncrementalSgd({"epochs": IntDistribution(5, 9)}), ["regression"]) is None


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"predict": lambda self, model, x: model[0].predict(x)}, "must return the shape"),
        ({"predict": lambda self, model, x: np.full((len(x), 2), 0.5)}, "does not beat a constant"),
        ({"predict": lambda self, model, x: 2 * model[0].predict_proba(x)}, "sum to 1"),
        ({"predict": lambda self, model, x: model[0].predict_proba(x - x.mean(axis=0))}, "predicts differently"),
        ({"fit": lambda self, data, params: 1 / 0}, "ZeroDivisionError"),
    ],
)
def test_faulty_learner_is_rejected(overrides, message):
    with pytest.raises(AssertionError, match=message):
        check_learner(type("Faulty", (SklearnLearner,), overrides)(LogisticRegression()))


@pytest.mark.parametrize(
    ("distribution", "expected"),
    [
        (FloatDistribution(1, 10, log=True), {"low": 1, "high": 10, "log": True, "integer": False}),
        (IntDistribution(2, 8, step=2), {"low": 2, "high": 8, "step": 2, "integer": True}),
        (CategoricalDistribution(["a", None]), {"choices": ["a", "None"]}),
        (tune.uniform(0, 1), {"low": 0, "high": 1, "integer": False}),
        (tune.randint(1, 5), {"low": 1, "high": 4, "integer": True}),
        (tune.lograndint(1, 65), {"low": 1, "high": 64, "log": True, "integer": True}),
        (tune.quniform(0, 1, 0.25), {"low": 0, "high": 1, "step": 0.25, "integer": False}),
        (tune.choice([(8,), (8, 4)]), {"choices": ["(8,)", "(8, 4)"]}),
        (tune.grid_search([nn.ReLU, nn.Tanh]), {"choices": ["ReLU", "Tanh"]}),
        ({"low": 1, "high": 3}, {"low": 1, "high": 3, "integer": True}),
    ],
)
def test_distribution_is_converted(distribution, expected):
    assert compile_user_space({"value": distribution})[0] == {"value": expected}


def test_mistakes_in_a_learner_are_named():
    with pytest.raises(UserError, match="Did you mean 'alpha'"):
        SklearnLearner(Ridge(), {"alpah": 1})
    with pytest.raises(UserError, match="built-in"):
        SklearnLearner(Ridge(), name="nets")
    with pytest.raises(UserError, match="uniform or log-uniform"):
        compile_user_space({"value": tune.randn(0, 1)})

"""The conformance suite for learners."""

import json
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import optuna

from tune_titanic.datasets.dataset import Dataset
from tune_titanic.datasets.preparation import prepare_dataset
from tune_titanic.datasets.selection import select_columns
from tune_titanic.io.reader import read_table
from tune_titanic.learners.base import TrialSpec, get_planner_class
from tune_titanic.learners.interface import Learner
from tune_titanic.schema.options import ColumnOptions, Validation
from tune_titanic.tuning.optuna_calls import StepAlignedTrial, create_memory_study
from tune_titanic.tuning.spaces.files import parse_space, read_space
from tune_titanic.tuning.spaces.learner_selection import pickle_learners, select_learners

_ROW_COUNT, _SAMPLE_COUNT = 300, 3
_MAX_LOSS_RATIO = 0.9


def check_learner(learner: Learner | str, tasks: Sequence[str] = ("classification", "regression")) -> None:
    """Raise an `AssertionError` that names the fault unless `learner` works in a search. Ray is not needed.

    A few sampled configurations are trained on small generated tables, after the learner has been pickled. They must
    predict in the right shape, beat a constant, predict each row independently of the others, and predict the same
    after being saved and loaded. A learner that declares itself reproducible must be.

    Args:
        learner: A `Learner`, or a built-in learner's name.
        tasks: The tasks to check. A scikit-learn classifier or regressor is checked on its own task only.
    """
    if (estimator := getattr(learner, "estimator", None)) is not None:
        from sklearn.base import is_classifier

        tasks = [task for task in tasks if (task == "classification") == is_classifier(estimator)]
    for task in tasks:
        for class_count in (2, 3) if task == "classification" else (None,):
            dataset = replace(_create_dataset(class_count), user_learners=pickle_learners([learner]))
            _check_on_dataset(learner, dataset)


def _create_dataset(class_count: int | None) -> Dataset:
    rng = np.random.default_rng(0)
    x, region = rng.normal(size=(_ROW_COUNT, 2)), rng.choice(["north", "south", "east"], _ROW_COUNT)
    y = 10 + 2 * x[:, 0] + (region == "north") + rng.normal(0, 0.5, _ROW_COUNT)
    y = np.digitize(y, np.quantile(y, np.arange(1, class_count) / class_count)) if class_count else y
    table = read_table({"a": x[:, 0], "b": np.where(x[:, 1] > 1, np.nan, x[:, 1]), "region": region, "y": y})
    return prepare_dataset(
        select_columns(table, None, ColumnOptions(target="y"), "titanic"), Validation(folds=3)
    ).dataset


def _check_on_dataset(learner: Learner | str, dataset: Dataset) -> None:
    space = parse_space(select_learners(read_space("tabular"), [learner]), "tabular").filter_for_task(dataset.task)
    study, task, losses = create_memory_study(optuna.samplers.RandomSampler(0)), dataset.task, []
    for seed in range(_SAMPLE_COUNT):
        name, sampled = space.sample_configuration(StepAlignedTrial(study.ask()))
        planner = get_planner_class(name)(dataset, np.inf)
        spec = TrialSpec(name, planner.adapt_params_to_data(sampled), seed)
        context = f"The learner {name!r}, in a {task.name} with {spec.hyperparameters},"
        try:
            losses.append(_check_trial(dataset, spec, isinstance(learner, str) or learner.is_reproducible, context))
        except AssertionError:
            raise
        except Exception as error:
            raise AssertionError(f"{context} raised {type(error).__name__}: {error}") from error
    baseline = task.compute_loss(task.predict_baseline(dataset.labels), dataset.labels)
    if not min(losses) < _MAX_LOSS_RATIO * baseline:
        raise AssertionError(f"{context} does not beat a constant: {task.loss_label} {min(losses)} against {baseline}.")


def _check_trial(dataset: Dataset, spec: TrialSpec, is_reproducible: bool, context: str) -> float:
    """Return the trial's validation loss."""
    planner_class, results = get_planner_class(spec.learner), []
    for _ in range(1 + is_reproducible):
        training, _ = planner_class.start_training(dataset, spec, "cpu")
        for progress in (1 / 3, 1):
            training.train_until(progress)
        results.append(training.finish_training())
    trained, split = results[0], dataset.plan.fixed[0]
    architecture = json.loads(trained.model.architecture.model_dump_json())
    loaded = planner_class.load_model(architecture, trained.model.parameters, dataset.x.shape[-1], dataset.task)
    model, x = loaded.select_replicas(np.array([0])), dataset.x[split.view, split.validation]
    expected = trained.validation[split.validation]
    for fault, actual, reference in (
        ("predicts differently after `save` and `load`", model.predict(x), expected),
        ("predicts a row differently alone than among others", model.predict(x[:1]), expected[:1]),
        ("declares `is_reproducible`, but differs for one seed", results[-1].validation, trained.validation),
    ):
        if not np.allclose(actual, reference, rtol=1e-3, atol=1e-3):
            raise AssertionError(f"{context} {fault}.")
    return trained.loss
